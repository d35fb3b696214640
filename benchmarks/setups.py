"""Time likely setups of an everyday job, one after another on the steps of one training, and report the best.

Its arguments are those of everyday.py.
"""

from statistics import fmean

import transformers

from benchmarks import everyday
from benchmarks.figures import now, report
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
}
TIMED_STEPS, MOST_STEPS = 8, 32  # of each setup
WARM_UP_STEPS = 24  # or the first setups would pay for the allocator's growth, and for new shapes of matmuls


class Tour(transformers.TrainerCallback):
    """Gives each setup its steps. One that switches, or captures a graph, is not timed."""

    def __init__(self, trainer, choices):
        self.run = Run(trainer, Winner.unmeasured(choices[0], Check()))
        self.trials = [Trial(choice) for choice in choices]
        self.index = self.taken = 0

    def on_step_begin(self, *_, **__):
        self.tokens = sum(length for batch in self.run._fetched for length in row_lengths(batch))
        self.captures = self._captures()
        self.began = now()

    def on_step_end(self, args, state, control, **_):
        trial = self.trials[self.index]
        if state.global_step < WARM_UP_STEPS:
            return
        if self.taken and self._captures() == self.captures:
            trial.tokens.append(self.tokens)
            trial.seconds.append(now() - self.began)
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


def main():
    options = everyday.parser().parse_args()
    names = SETUPS[options.job]
    options.steps = WARM_UP_STEPS + len(names) * MOST_STEPS
    common = COMMON if everyday.ON_GPU else COMMON.replace("triton", "all")
    attention = {name: "" if "attention=" in name else "attention=flash" for name in names}
    choices = [of_tuning(f"{common} {attention[name]} {name}".split())[0].choice for name in names]
    trainer, _ = everyday.make_trainer(everyday.JOBS[options.job], options)
    tour = Tour(trainer, choices)
    trainer.add_callback(tour)
    with tour.run.attached():
        trainer.train()
    mean = fmean(tokens for trial in tour.trials for tokens in trial.tokens)
    times = [step_time(trial, mean) for trial in tour.trials]
    for name, trial, found in zip(names, tour.trials, times, strict=True):
        left_out = f", without {', '.join(trial.left_out)}" if trial.left_out else ""
        print(f"{name}: {mean / found.seconds:,.0f} tokens/s (standard error {found.error:.1%}){left_out}")
    report(mean / min(found.seconds for found in times))


if __name__ == "__main__":
    main()
