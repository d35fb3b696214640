"""Teach a latent diffusion model new pictures with LoRA. Its autoencoder and its text encoder are frozen."""

import argparse

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer, CLIPTextModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="inputs/diffusion")
    parser.add_argument("--data", default="inputs/images.pt")
    parser.add_argument("--output", default="trained/diffusion")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def load(options):
    torch.manual_seed(0)
    unet = UNet2DConditionModel.from_pretrained(options.model, subfolder="unet")
    autoencoder = AutoencoderKL.from_pretrained(options.model, subfolder="vae")
    text_encoder = CLIPTextModel.from_pretrained(options.model, subfolder="text_encoder")
    for model in (unet, autoencoder, text_encoder):
        model.requires_grad_(False).to(DEVICE, torch.bfloat16 if options.bf16 else torch.float32)
    unet.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    adapters = [weight for weight in unet.parameters() if weight.requires_grad]
    for weight in adapters:
        weight.data = weight.data.float()
    return unet.train(), autoencoder, text_encoder, adapters


def train(unet, autoencoder, text_encoder, optimizer, options):
    tokenizer = AutoTokenizer.from_pretrained(options.model, subfolder="tokenizer")
    noising = DDPMScheduler()
    loader = DataLoader(TensorDataset(*torch.load(options.data)), options.batch, shuffle=True, drop_last=True)
    for epoch in range(options.epochs):
        for pixels, labels in loader:
            captions = [f"a picture of thing {label}" for label in labels.tolist()]
            ids = tokenizer(captions, padding="max_length", max_length=77, return_tensors="pt").input_ids
            with torch.autocast(DEVICE, torch.bfloat16, enabled=options.bf16):
                with torch.no_grad():
                    encoded = autoencoder.encode(pixels.to(DEVICE) / 127.5 - 1)
                    latents = encoded.latent_dist.sample() * autoencoder.config.scaling_factor
                    text = text_encoder(ids.to(DEVICE))[0]
                noise = torch.randn_like(latents)
                times = torch.randint(noising.config.num_train_timesteps, (len(latents),), device=DEVICE)
                predicted = unet(noising.add_noise(latents, noise, times), times, text).sample
            loss = F.mse_loss(predicted.float(), noise.float())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    unet.save_lora_adapter(options.output)


if __name__ == "__main__":
    options = parse()
    *models, adapters = load(options)
    train(*models, torch.optim.AdamW(adapters, lr=1e-4), options)
