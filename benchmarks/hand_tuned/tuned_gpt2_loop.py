"""examples/gpt2_loop.py with torch's attention, compiled into CUDA graphs, and a fused optimizer."""

from functools import partial

import gpt2_loop as example
import torch

example.Block.attend = staticmethod(partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True))
options = example.parse()
torch.manual_seed(0)
model = example.GPT(options).to(example.DEVICE)
model.compile(mode="reduce-overhead")
example.train(model, torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True), options)
