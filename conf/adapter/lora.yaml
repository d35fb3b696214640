kind: lora
