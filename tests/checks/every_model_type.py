"""Try the options that run on a CPU on a tiny model of every causal LM type in transformers, and print the counts.

Exits with status 1 if any is neither equivalent nor unsupported. docs/models.md has the result.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import redirect_stderr
from functools import partial
from importlib.metadata import version
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
sys.path[:0] = [str(Path(__file__).parents[2]), str(Path(__file__).parents[1] / "support")]
warnings.simplefilter("ignore")

from lab import Lab  # noqa: E402
from model_types import COMPILED, FINE, SETUPS, TYPES, Outcomes, survey  # noqa: E402


def check(setups: list[tuple[str, ...]], model_type: str) -> Outcomes:
    with tempfile.TemporaryDirectory(prefix="sweeper-") as folder, redirect_stderr(StringIO()):  # the cells' logs
        return survey(Lab(Path(folder)), model_type, setups)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES, help="default: all")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="try compile=layers in place of the other options")
    arguments = parser.parse_args()

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with get_context("spawn").Pool(arguments.processes) as pool:
        surveys = pool.imap(partial(check, COMPILED if arguments.compile else SETUPS), arguments.types)
        for model_type, outcomes in zip(arguments.types, surveys, strict=True):
            for option, (outcome, reason) in ({"model": ("swept", None)} | outcomes).items():
                counts[option][outcome] += 1
                if outcome not in ("swept", "equivalent"):
                    print(f"{model_type}: {option}: {outcome}: {reason}", flush=True)

    print(
        f"\n{len(arguments.types)} types;", *(f"{name} {version(name)}" for name in ("transformers", "peft", "torch"))
    )
    for option, tally in counts.items():
        print(f"{option:50}", ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return any(outcome not in FINE for option, tally in counts.items() if option != "model" for outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
