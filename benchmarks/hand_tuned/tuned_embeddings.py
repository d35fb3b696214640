"""examples/embeddings.py padded to a few shapes, compiled into CUDA graphs, with a fused optimizer."""

import embeddings as example
import torch

options = example.parse()
encoder, tokenizer = example.load(options)
encoder.compile(mode="reduce-overhead", dynamic=True)
optimizer = torch.optim.AdamW(encoder.parameters(), lr=5e-5, fused=True)
example.train(encoder, tokenizer, optimizer, options, pad_to_multiple_of=32)
