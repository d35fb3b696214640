loss: true
optimizer: true
lora: fused
casts: true
