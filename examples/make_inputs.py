"""Write a tiny model with random weights and a few sums, so that the example scripts run without a network.

python examples/make_inputs.py inputs
"""

import json
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def write_model(folder: Path) -> None:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>", "<pad>"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>").save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(symbols), bos_token_id=None, eos_token_id=256, pad_token_id=257, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)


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
    write_model(Path(sys.argv[1], "model"))
    write_data(Path(sys.argv[1]))
