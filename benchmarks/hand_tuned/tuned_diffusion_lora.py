"""examples/diffusion_lora.py in channels-last, with each model compiled into CUDA graphs, and a fused optimizer."""

import diffusion_lora as example
import torch

options = example.parse()
torch.backends.cudnn.benchmark = True
unet, autoencoder, text_encoder, adapters = example.load(options)
for model in (unet, autoencoder.encoder, text_encoder):
    model.to(memory_format=torch.channels_last).compile(mode="reduce-overhead")
example.train(unet, autoencoder, text_encoder, torch.optim.AdamW(adapters, lr=1e-4, fused=True), options)
