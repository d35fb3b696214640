"""Small checkpoints on disk, of architectures that are built otherwise than Llama."""

import torch
from lab import DENSE, SMALL
from transformers import AutoConfig, AutoModelForCausalLM

from sweeper.models.byte_tokenizer import byte_tokenizer

HEADLESS = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 260}
EXPERTS = {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4}
UNUSUAL = {
    # Its layers differ in the width of their heads, and the last two borrow their keys and values.
    "gemma4_text": DENSE
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
    | {"global_head_dim": 16, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 4},
    "llama4_text": DENSE | EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 32},
    "phimoe": SMALL | EXPERTS,
    "rwkv": HEADLESS,
    "mamba": HEADLESS | {"state_size": 4},
    "deepseek_v3": SMALL
    | {"intermediate_size": 48, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    "bert": SMALL | {"intermediate_size": 48},
    "gpt_neox": SMALL | {"intermediate_size": 48},  # causal, though its config has is_decoder=false
    "gemma3_text": DENSE,
    "llama": DENSE,
}


def build_model(name, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **UNUSUAL[name], **changes))


def checkpoint_of(lab, name, **changes):
    return f"model={save(build_model(name, **changes), lab.path / name)}"


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
