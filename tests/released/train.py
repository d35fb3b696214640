"""The script for which bd6c8cf wrote the folder beside it."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


set_seed(0)
shape = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=2000, pad_token_id=0, **shape))
model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM"))
rows = [torch.randint(1, 2000, (300 if index % 4 == 0 else 20,)) for index in range(64)]
settings = {"max_steps": 3, "optim": "sgd", "learning_rate": 1.0, "use_cpu": True, "remove_unused_columns": False}
Trainer(model, TrainingArguments("trained", report_to="none", save_strategy="no", **settings), padded, rows).train()
model.save_pretrained("trained")
