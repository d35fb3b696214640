"""Write tiny models with random weights, a few sums and pictures, so that the example scripts run without a network.

python examples/make_inputs.py inputs [--diffusion]
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 258, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 257}


def write_tokenizer(folder: Path) -> None:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>", "<pad>"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    tokenizer.save_pretrained(folder)


def write_model(folder: Path) -> None:
    write_tokenizer(folder)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **SHAPE)).save_pretrained(folder)


def write_encoder(folder: Path) -> None:
    write_tokenizer(folder)
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **TOKENS, **SHAPE)
    transformers.BertModel(config).save_pretrained(folder)


def write_diffusion(folder: Path) -> None:
    from diffusers import AutoencoderKL, UNet2DConditionModel

    write_tokenizer(folder / "tokenizer")
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**TOKENS, **SHAPE)).save_pretrained(folder / "text_encoder")
    AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).save_pretrained(folder / "vae")
    UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=SHAPE["hidden_size"],
    ).save_pretrained(folder / "unet")


def write_images(path: Path, count: int = 64, side: int = 16) -> None:
    pixels = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    torch.save((pixels, torch.randint(10, (count,))), path)


def write_tokens(path: Path, count: int = 4096, vocabulary: int = 258) -> None:
    np.random.default_rng(0).integers(vocabulary, size=count, dtype=np.uint16).tofile(path)


def write_data(folder: Path) -> None:
    draw, files = random.Random(0), {"sft": [], "preferences": [], "labelled": []}
    for _ in range(96):
        terms = [draw.randint(1, 99) for _ in range(draw.choice([2, 2, 3, 4, 6, 12, 24]))]
        prompt, right = " + ".join(map(str, terms)) + " =", draw.random() < 0.5
        chosen, rejected = f" {sum(terms)}", f" about {sum(terms) + draw.randint(1, 9)}"
        files["sft"].append({"prompt": prompt, "completion": chosen})
        files["preferences"].append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        files["labelled"].append({"text": prompt + (chosen if right else rejected), "label": int(right)})
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--diffusion", action="store_true", help="a diffusion model too, which needs diffusers")
    options = parser.parse_args()
    write_model(options.folder / "model")
    write_encoder(options.folder / "encoder")
    write_data(options.folder)
    write_images(options.folder / "images.pt")
    write_tokens(options.folder / "tokens.bin")
    if options.diffusion:
        write_diffusion(options.folder / "diffusion")
