"""Running scripts that own their loops, with and without sweeper."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
from tuning import python, run

OWN_LOOP = Path(__file__).with_name("own_loop.py")
EXAMPLES = ["gpt2_loop", "accelerate_loop", "lightning_images", "diffusion_lora", "embeddings"]


def assert_trains_the_same(home, kind, *overrides, out=None, launcher="python", within=1e-4, script=OWN_LOOP):
    """Returns the output of the run under sweeper."""
    status, output = python(home, script, kind, launcher=launcher)
    assert status == 0, output
    plain = torch.load(home / "update.pt")
    (home / "update.pt").unlink()
    status, output = run(home, script, kind, out=out, overrides=overrides, launcher=launcher)
    assert status == 0, output
    assert plain.any()
    assert (torch.load(home / "update.pt") - plain).norm() <= within * plain.norm()
    return output


def take_saved(folder):
    """The names of the files in the folder, and all of their weights. It is then deleted."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    weights = {}
    for path in paths:
        if path.suffix == ".safetensors":
            weights |= {name: weight.clone() for name, weight in safetensors.torch.load_file(path).items()}
        elif path.suffix in (".pt", ".ckpt"):
            saved = torch.load(path, weights_only=False)
            weights |= saved.get("state_dict", saved)
    shutil.rmtree(folder)
    return [path.relative_to(folder) for path in paths], weights
