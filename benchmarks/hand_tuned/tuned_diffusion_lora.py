"""examples/diffusion_lora.py in channels-last, with each model compiled into CUDA graphs, and a fused optimizer."""

import diffusion_lora as example
import torch

options = example.parse()
torch.backends.cudnn.benchmark = True
unet, autoencoder, text_encoder, adapters = example.load(options)
for model in (unet, autoencoder.encoder, text_encoder):
    model.to(memory_format=torch.channels_last).compile(mode="reduce-overhead")
optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
# Otherwise each model's call would count as a step, and free the outputs of the one before.
torch.compiler.cudagraph_mark_step_begin()
optimizer.register_step_post_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
example.train(unet, autoencoder, text_encoder, optimizer, options)
