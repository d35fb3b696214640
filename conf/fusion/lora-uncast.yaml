lora: uncast
