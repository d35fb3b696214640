lora: peft
