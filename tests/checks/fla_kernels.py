"""fla's real kernels in a tiny Qwen3.5, on a CPU through Triton's interpreter, against transformers' own in fp32.

    .venv/bin/pip install --no-deps --target DIR fla-core einops
    PYTHONPATH=DIR .venv/bin/python tests/checks/fla_kernels.py

fla-core 0.4.2 also needs triton==3.6.0 and numpy==2.2.6 in DIR.

It shows that sweeper calls them rightly. Of the code that a GPU would run, it shows nothing.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # read as kernels are defined
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import numpy as np
import torch
from triton.runtime.autotuner import Autotuner

# Without a GPU there is nothing to tune on, no device to enter_cwd and no processors to count.
tuner = Autotuner.__init__
Autotuner.__init__ = lambda own, fn, names, configs, _, *a, **k: tuner(own, fn, names, configs[:1], [], *a, **k)
torch.cpu.device = lambda _: nullcontext()
import fla  # noqa: E402
from fla.ops.common import chunk_delta_h  # noqa: E402
from lab import Lab  # noqa: E402

from sweeper.cell.check import checked_step  # noqa: E402
from sweeper.config import Check  # noqa: E402
from sweeper.runtime.process import exit_now  # noqa: E402

MODEL = "model=qwen3.5", "model.shape.linear_key_head_dim=16", "model.shape.linear_value_head_dim=16"

for module in [module for name, module in sys.modules.items() if name.startswith("fla.")]:
    if "get_multiprocessor_count" in vars(module):
        module.get_multiprocessor_count = lambda *_: 2


class Index(int):
    """The interpreter's loops count in plain integers, where a kernel expects tensors."""

    def to(self, _):
        return self


chunk_delta_h.range = lambda *ends: list(map(Index, range(*ends)))

with tempfile.TemporaryDirectory() as home:
    lab = Lab(Path(home))
    plain, steps = lab.build(*MODEL, "data.max_length=200", "batching=packed")
    expected = checked_step(plain, steps.check[:3]).gradients
    for batching in ("padded", "packed"):
        training, _ = lab.build(*MODEL, f"batching={batching}", "kernels=fla", "checkpointing=none")
        found = checked_step(training, steps.check[:3]).gradients
        worst = max(np.linalg.norm(found[name] - true) / np.linalg.norm(true) for name, true in expected.items())
        errors = {"the worst gradient": worst, **training.applied.checks.errors}
        print(f"fla {fla.__version__}, {batching}:", ", ".join(f"{what} {error:.0e}" for what, error in errors.items()))
        assert max(errors.values()) < Check.logic_tolerance
exit_now()
