lora: fused
