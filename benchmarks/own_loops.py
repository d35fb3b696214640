"""Time the examples that own their loops, at a real size: python benchmarks/own_loops.py [EXAMPLE...] [--rows ROW...]

script  as it is written
tuned   its copy in hand_tuned/
run     the script under `sweeper run --`
both    the copy under `sweeper run --`
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
ARGUMENTS = {
    "gpt2_loop": "--vocabulary 50304 --context 1024 --width 768 --heads 12 --layers 12 --batch 4 --accumulate 1"
    " --steps 100000",
    "accelerate_loop": "--batch 8 --accumulate 1 --bf16",
    "lightning_images": "--width 64 --depths 3 4 6 3 --batch 128 --workers 4 --epochs 2000 --precision bf16-mixed",
    "diffusion_lora": "--data inputs/pictures.pt --batch 4 --epochs 1000 --bf16",
    "embeddings": "--batch 64 --epochs 100 --bf16",
}
SHORT_RUN, SEARCHING_RUN = 100, 600  # steps


def write_inputs(folder):
    """Random weights in the shapes of Llama 3.2 1B, BERT base and Stable Diffusion 1.5, and made-up data."""
    sys.path.append(str(EXAMPLES))
    import diffusers
    import make_inputs
    import torch
    import transformers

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


def command_of(example, row, overrides):
    script = HERE / f"hand_tuned/tuned_{example}.py" if row in ("tuned", "both") else EXAMPLES / f"{example}.py"
    is_plain = row in ("script", "tuned")
    prefix = [] if is_plain else [sys.executable, "-m", "sweeper", "run", *overrides, "--"]
    steps = SHORT_RUN if is_plain or overrides else SEARCHING_RUN
    return [*prefix, sys.executable, str(HERE / "clock.py"), str(steps), str(script), *ARGUMENTS[example].split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", nargs="*", default=list(ARGUMENTS))
    parser.add_argument("--rows", nargs="*", default=["script", "tuned", "run", "both"])
    parser.add_argument("--home", type=Path, default="outputs/own-loops", help="where the inputs are kept")
    parser.add_argument("--set", nargs="*", default=[], metavar="OVERRIDE", help="for `run`, which is then shorter")
    options = parser.parse_args()
    if not (options.home / "inputs/sft.jsonl").exists():
        write_inputs(options.home / "inputs")
    path = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    for example in options.examples:
        for row in options.rows:
            with tempfile.TemporaryDirectory() as caches:
                env = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": caches}
                command = command_of(example, row, options.set)
                output = subprocess.check_output(command, cwd=options.home, env=env, text=True)
            print(f"{example}, {row}: {output.splitlines()[-1]}")


if __name__ == "__main__":
    main()
