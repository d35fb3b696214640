"""Hold the exported keys against axolotl's and LLaMA-Factory's own schemas, read from their wheels.

.venv/bin/python scripts/check-export-keys.py [axolotl==VERSION llamafactory==VERSION]
"""

import ast
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import fields
from pathlib import Path

from transformers import TrainingArguments

from sweeper.config import DeviceKind, Lengths, Workload
from sweeper.integrations.exports import export
from sweeper.options.attention import Attention, Backend
from sweeper.options.budget import Budget
from sweeper.options.kernels import Kernels, LigerKernel
from sweeper.options.setup import Setup
from sweeper.records.report import Winner

SCHEMAS = {
    "axolotl": ("utils/schemas/", "integrations/liger/args.py"),
    "llamafactory": ("hparams/", "extras/constants.py"),
}
NAMES_A_CHOICE = ("attn_implementation", "flash_attn")


def declared(requirement: str) -> tuple[set[str], set[object]]:
    """The fields of its config classes, and the constants beside them."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "--python-version=3.12", "-d", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True, capture_output=True)
        wheel, parts = zipfile.ZipFile(next(Path(folder).iterdir())), SCHEMAS[requirement.partition("=")[0]]
        names = [name for name in wheel.namelist() if name.endswith(".py") and any(part in name for part in parts)]
        nodes = [node for name in names for node in ast.walk(ast.parse(wheel.read(name)))]
    members = (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body)
    keys = {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    return keys, {node.value for node in nodes if isinstance(node, ast.Constant)}


def winner(backend: Backend) -> Winner:
    setup = Setup(kernels=Kernels(list(LigerKernel)), budget=Budget(8192), attention=Attention(backend))
    unmeasured = dict.fromkeys(("cell", "overrides", "tokens_per_s", "speedup", "peak_memory_gb", "device"))
    return Winner(device_kind=DeviceKind.cuda, lengths=Lengths(9, 99), setup=setup, workload=Workload(), **unmeasured)


failed = False
for requirement in sys.argv[1:] or ["axolotl==0.21.0", "llamafactory==0.9.5"]:
    target, (keys, constants) = requirement.partition("=")[0], declared(requirement)
    if target == "llamafactory":  # its arguments extend transformers'
        keys |= {field.name for field in fields(TrainingArguments)}
    written = [item for backend in Backend for item in export(winner(backend), target).settings.items()]
    unknown = {key for key, value in written if key not in keys or (key in NAMES_A_CHOICE and value not in constants)}
    print(f"{requirement}: {len(dict(written))} keys, unknown: {', '.join(sorted(unknown)) or 'none'}")
    failed |= bool(unknown)
sys.exit(failed)
