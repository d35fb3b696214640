"""examples/lightning_images.py in channels-last, compiled into CUDA graphs, with a fused optimizer and pinning."""

import lightning
import lightning_images as example
import torch


class Classifier(example.Classifier):
    def forward(self, pixels):
        return super().forward(pixels.contiguous(memory_format=torch.channels_last))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)


options = example.parse()
lightning.seed_everything(0)
torch.backends.cudnn.benchmark = True
classifier = Classifier(options.width, options.depths).to(memory_format=torch.channels_last)
classifier.compile(mode="reduce-overhead")
example.train(classifier, options, pin_memory=True)
