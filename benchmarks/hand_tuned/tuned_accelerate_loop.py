"""examples/accelerate_loop.py without padding, with compiled layers, Liger's fused loss and a fused optimizer.

Every batch has another length, so it has no CUDA graphs.
"""

import accelerate_loop as example
import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening

apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False)  # the compiler fuses those
options = example.parse()
model, _, data = example.load(options)
for layer in model.get_base_model().model.layers:
    layer.compile(dynamic=True)
loader = DataLoader(data, options.batch, True, collate_fn=DataCollatorWithFlattening(), num_workers=2, pin_memory=True)
example.train(model, torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True), loader, options)
