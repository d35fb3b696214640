loss: true
optimizer: true
lora: fused
