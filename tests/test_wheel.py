"""The wheel, in an environment that holds nothing but its declared dependencies."""

import ast
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from command import ROOT, report_in
from lab import QUICK
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SCRIPT = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, intermediate_size=32, **shape))
rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(64, (32, 12))]
Trainer(model, TrainingArguments("trained", per_device_train_batch_size=2), train_dataset=rows).train()
"""


def imported_packages():
    for path in (ROOT / "sweeper").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_import_is_declared():
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"] + extras}
    installed = metadata.packages_distributions() | {"fla": ["fla-core"]}
    outside = set(imported_packages()) - sys.stdlib_module_names - {"sweeper"}
    assert not {name for name in outside if not declared & set(map(canonicalize_name, installed.get(name, [name])))}


def closure(lines, extras=("",), seen=None):
    """The installed distributions that pip would bring for these requirements."""
    seen = {} if seen is None else seen
    for needed in map(Requirement, lines):
        wanted = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras)
        if wanted and (key := (canonicalize_name(needed.name), *sorted(needed.extras))) not in seen:
            seen[key] = metadata.distribution(needed.name)
            closure(seen[key].requires or [], ("", *needed.extras), seen)
    return seen.values()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Run a command in a new venv, into which the dependencies are linked and pip installs the wheel."""
    home = tmp_path_factory.mktemp("wheel")
    venv.create(home / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home / "venv"}))
    for each in closure(PROJECT["dependencies"]):
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(each.locate_file(name))
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home], cwd=ROOT, check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"PATH": f"{home}/venv/bin{os.pathsep}{env['PATH']}", "HF_HUB_OFFLINE": "1"}
    pip = [sys.executable, "-m", "pip", "--python", home / "venv/bin/python"]
    subprocess.run([*pip, "install", "--no-index", *home.glob("*.whl")], env=env, check=True)
    return lambda *command, cwd: subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.xdist_group("wheel")
def test_it_sweeps(run, tmp_path):
    done = run("sweeper", *QUICK, "hydra.sweep.dir=out", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert report_in(tmp_path / "out").winner
    assert 'pip install ".[wandb]"' in run("sweeper", "tracker=wandb", cwd=tmp_path).stderr
    assert "venv/lib" in run("sweeper", "--info", "searchpath", cwd=tmp_path).stdout


@pytest.mark.xdist_group("wheel")
def test_it_tunes(run, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    quick = [word for word in QUICK if word.startswith("timing.")]
    done = run("sweeper", "tune", *quick, "checkpointing=none", "--", "python", "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row.verdict for row in report_in(tmp_path / "outputs/LATEST").cells if row.competes] == ["equivalent"] * 2
