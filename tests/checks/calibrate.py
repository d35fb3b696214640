"""How often each rule catches a planted fault, and how often it rejects an honest setup.

    .venv/bin/python tests/checks/calibrate.py HuggingFaceTB/SmolLM2-135M
    .venv/bin/python tests/checks/calibrate.py llama qwen2 moe gemma qwen3.5 --seeds 10

A model is a Hub id or folder of the Llama kind, or one of the tests' tiny shapes.
"""

import argparse
import gc
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from calibration import CASES, run_cases
from lab import SHAPES, Lab

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="+")
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
options = parser.parse_args()
warnings.simplefilter("ignore")


class QuickBf16(TorchDispatchMode):
    """bf16 matmuls as hardware does them: summed in fp32, and rounded once. With only AVX2, it is 6 to 25x as fast."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "bmm") and args[0].dtype is torch.bfloat16:
            return operator(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def print_table(by_case):
    print("| case | runs | sweeper rejects | plain rule rejects | worst fp32 tensor | bf16 error / yardstick's |")
    print("|---|---|---|---|---|---|")
    for (faulty, name), outcomes in sorted(by_case.items(), key=lambda item: not item[0][0]):
        checks = ", ".join(sorted({outcome.ours for outcome in outcomes if outcome.ours}))
        ours, plain = sum(bool(each.ours) for each in outcomes), sum(each.plain_rejects for each in outcomes)
        # The least that a fault showed, and the most that an honest setup did.
        extreme = min if faulty else max
        change = extreme((each.fp32_change for each in outcomes if each.fp32_change is not None), default=None)
        ratio = extreme(outcome.rounding_ratio for outcome in outcomes)
        cells = [f"{'fault' if faulty else 'honest'}: {name.replace('_', ' ')}", len(outcomes)]
        cells += [f"{ours} ({checks})" if checks else 0, plain, "-" if change is None else f"{change:.1e}"]
        print("|", " | ".join(map(str, [*cells, f"{ratio:.2f}"])), "|", flush=True)
    for faulty, title in ((True, "Faults caught"), (False, "Honest setups rejected")):
        runs = [outcome for (kind, _), outcomes in by_case.items() if kind == faulty for outcome in outcomes]
        ours, plain = sum(bool(run.ours) for run in runs), sum(run.plain_rejects for run in runs)
        print(f"{title}: {ours} of {len(runs)}; by the plain rule, {plain}", flush=True)


by_case = defaultdict(list)
for seed in range(options.seeds):
    for model in options.models:
        emulates = model not in SHAPES and options.device == "cpu"
        with tempfile.TemporaryDirectory() as home, QuickBf16() if emulates else nullcontext():
            model_type = SHAPES[model]["model_type"] if model in SHAPES else "llama"
            # Full fine-tuning of a pretrained model is too slow for a CPU.
            names = [name for name in options.cases if model in SHAPES or "adapter=full" not in CASES[name].overrides]
            overrides = f"model={model}", f"seed={seed}", f"device={options.device}"
            for outcome in run_cases(Lab(Path(home)), model_type, *overrides, names=names):
                by_case[outcome.faulty, outcome.name].append(outcome)
                if outcome.faulty != bool(outcome.ours):
                    print(f"{model}, seed {seed}: {outcome}", file=sys.stderr)
    print(f"\nSeeds 0 to {seed}:\n")
    print_table(by_case)
gc.unfreeze()  # the cells froze it, and Triton reports what is left as leaked
