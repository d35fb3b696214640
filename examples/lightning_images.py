"""Classify images with a residual network, in Lightning."""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, maps):
        return F.relu(self.path(maps) + self.shortcut(maps))


class Classifier(lightning.LightningModule):
    def __init__(self, width, depths):
        super().__init__()
        widths = [width * 2**stage for stage, depth in enumerate(depths) for _ in range(depth)]
        self.network = nn.Sequential(
            convolution(3, width, 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            *map(Residual, [width, *widths], widths),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], 10),
        )

    def forward(self, pixels):
        return self.network(pixels / 127.5 - 1)

    def training_step(self, batch):
        pixels, labels = batch
        loss = F.cross_entropy(self(pixels), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        pixels, labels = batch
        self.log("accuracy", (self(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="inputs/images.pt")
    parser.add_argument("--output", default="trained/images")
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 1])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--precision", default="32")
    return parser.parse_args()


def train(classifier, options, **loading):
    training, validation = random_split(TensorDataset(*torch.load(options.data)), [0.95, 0.05])
    loading |= {"num_workers": options.workers, "persistent_workers": options.workers > 0}
    trainer = lightning.Trainer(
        default_root_dir=options.output,
        max_epochs=options.epochs,
        precision=options.precision,
        logger=False,
        enable_progress_bar=False,
    )
    batches = DataLoader(training, options.batch, shuffle=True, drop_last=True, **loading)
    trainer.fit(classifier, batches, DataLoader(validation, options.batch))


if __name__ == "__main__":
    options = parse()
    lightning.seed_everything(0)
    train(Classifier(options.width, options.depths), options)
