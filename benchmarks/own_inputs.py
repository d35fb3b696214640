"""Write inputs/ at a real size for the examples that own their loops, unless it is there."""

import json
import math
import random
from pathlib import Path

import diffusers
import make_inputs
import torch
import transformers


def write_inputs(folder):
    """Random weights in the shapes of Llama 3.2 1B, BERT base and Stable Diffusion 1.5, and made-up data."""
    tokens = make_inputs.TOKENS
    llama = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    llama |= tokens | {"vocab_size": 128256, "tie_word_embeddings": True}
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    vae = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae |= {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        models = {
            "model": transformers.LlamaForCausalLM(transformers.LlamaConfig(**llama)).bfloat16(),
            "encoder": transformers.BertModel(transformers.BertConfig(**tokens | {"vocab_size": 30522})),
            "diffusion/text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip, **tokens)),
            "diffusion/vae": diffusers.AutoencoderKL(**vae),
            "diffusion/unet": diffusers.UNet2DConditionModel(cross_attention_dim=768),
        }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    for name in ("model", "encoder", "diffusion/tokenizer"):
        make_inputs.write_tokenizer(folder / name)
    make_inputs.write_images(folder / "images.pt", 16384, 128)
    make_inputs.write_images(folder / "pictures.pt", 256, 512)
    make_inputs.write_tokens(folder / "tokens.bin", 2**22, 50257)
    draw = random.Random(0)

    def text(median):
        return "".join(draw.choices("abcdefgh ", k=min(1024, 4 + int(draw.lognormvariate(math.log(median), 0.7)))))

    rows = (json.dumps({"prompt": text(40), "completion": text(120)}) + "\n" for _ in range(20_000))
    (folder / "sft.jsonl").write_text("".join(rows))


if not Path("inputs/sft.jsonl").exists():
    write_inputs(Path("inputs"))
