loss: true
optimizer: true
lora: fused
triton: true
casts: true
