"""Time an everyday job on the user's clock, from cold caches: scripts/benchmark-everyday.py JOB [ROW...]

run     `sweeper run --`, which tunes as it trains
again   `sweeper run DIR`, under the winner of that run
tune    `sweeper tune`
setups  likely setups, one after another on the steps of one training

Other options, such as --steps=120, go to everyday_job.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import everyday_job
import torch
import transformers

from sweeper.config import Check
from sweeper.loops.sizes import row_lengths
from sweeper.loops.trainer.run import Run
from sweeper.plan.run_overrides import of_tuning
from sweeper.records import Winner
from sweeper.records.trainings import Trial
from sweeper.step_times import step_time

COMMON = "batching=packed fusion=triton checkpointing=partial"
KEPT = "fusion.dequantised=32"
SETUPS = {
    "qlora": [
        "budget=8k",
        "budget=8k graphs=cuda",
        f"budget=8k graphs=cuda {KEPT}",
        f"budget=2k graphs=cuda {KEPT}",
        f"budget=8k attention=triton graphs=cuda {KEPT}",
        f"budget=8k attention=triton {KEPT}",
        f"budget=8k attention=sdpa graphs=cuda {KEPT}",
        f"budget=8k kernels=liger graphs=cuda {KEPT}",
    ],
    "gemma": [
        "budget=12k",
        "budget=8k",
        "budget=16k",
        "budget=12k graphs=cuda",
        "budget=4k graphs=cuda",
        "budget=12k attention=cudnn",
        "budget=12k kernels=liger",
        "budget=12k kernels=liger-all",
    ],
    "agent": ["budget=8k prefix=shared", "budget=8k prefix=shared graphs=cuda", "budget=16k"],
}
TIMED_STEPS, MOST_STEPS = 10, 40  # of each setup
SWEEPER = [sys.executable, "-m", "sweeper"]


class Tour(transformers.TrainerCallback):
    """Gives each setup its steps. One that switches, or captures a graph, is not timed."""

    def __init__(self, trainer, choices):
        self.run = Run(trainer, Winner.unmeasured(choices[0], Check()))
        self.trials = [Trial(choice) for choice in choices]
        self.index = self.taken = 0

    def on_step_begin(self, *_, **__):
        self.tokens = sum(length for batch in self.run._fetched for length in row_lengths(batch))
        self.captures = self._captures()
        self.began = self._now()

    def on_step_end(self, args, state, control, **_):
        trial = self.trials[self.index]
        if self.taken and self._captures() == self.captures:
            trial.tokens.append(self.tokens)
            trial.seconds.append(self._now() - self.began)
        self.taken += 1
        if len(trial.seconds) < TIMED_STEPS and self.taken < MOST_STEPS:
            return
        trial.left_out = self.run.steps.left_out
        self.index += 1
        self.taken = 0
        if self.index == len(self.trials):
            control.should_training_stop = True
        else:
            self.run.steps.switch(self.trials[self.index].choice.setup)

    def _captures(self):
        live = self.run.steps and self.run.steps.shadow.live
        return sum(change.captures() for change in live.applied.changes.values()) if live else 0

    def _now(self):
        if everyday_job.ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()


def time_setups(job, options, arguments):
    names = SETUPS[options.job]
    common = COMMON if everyday_job.ON_GPU else COMMON.replace("triton", "all")
    attention = {name: "" if "attention=" in name else "attention=flash" for name in names}
    choices = [of_tuning(f"{common} {attention[name]} {name}".split())[0].choice for name in names]
    arguments = everyday_job.parser().parse_args([*arguments, "--steps", str(len(names) * MOST_STEPS)])
    trainer, _ = everyday_job.make_trainer(job, arguments)
    trainer.add_callback(tour := Tour(trainer, choices))
    with tour.run.attached():
        trainer.train()
    sizes = [tokens for trial in tour.trials for tokens in trial.tokens]
    mean = sum(sizes) / len(sizes)
    for name, trial in zip(names, tour.trials, strict=True):
        found = step_time(trial, mean)
        left_out = f", without {', '.join(trial.left_out)}" if trial.left_out else ""
        print(f"{name}: {mean / found.seconds:,.0f} tokens/s (standard error {found.error:.1%}){left_out}")


def time_command(row, words, command, home):
    with tempfile.TemporaryDirectory() as caches:
        began = time.time()
        env = os.environ | {"XDG_CACHE_HOME": caches}
        done = subprocess.run([*SWEEPER, *words, "--", *command], cwd=home, env=env, stdout=subprocess.PIPE, check=True)
        seconds = time.time() - began
    output = done.stdout.decode()
    figures = {} if row == "tune" else json.loads(output.splitlines()[-1])
    print(output if row == "tune" else "", end="")
    print(f"{row}: {seconds:.0f} s in all", *(f"{name}: {value:,.1f}" for name, value in figures.items()), sep="; ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=everyday_job.JOBS)
    parser.add_argument("rows", nargs="*", default=["run", "again", "tune", "setups"])
    parser.add_argument("--models", type=lambda path: Path(path).resolve(), default="outputs/everyday-models")
    parser.add_argument("--set", nargs="*", default=[], metavar="OVERRIDE", help="for `run`")
    options, of_job = parser.parse_known_intermixed_args()
    job = everyday_job.JOBS[options.job]
    command = [sys.executable, everyday_job.__file__, options.job, str(options.models), *of_job]
    if not everyday_job.folder_of(job, options.models).exists():
        subprocess.run(command, check=True)
    words = {"run": ["run", "hydra.sweep.dir=run", *options.set], "again": ["run", "run"], "tune": ["tune"]}
    with tempfile.TemporaryDirectory() as home:
        for row in options.rows:
            if row == "setups":
                time_setups(job, options, command[2:])
            else:
                time_command(row, words[row], command, home)


if __name__ == "__main__":
    main()
