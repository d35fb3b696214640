"""Run a training script, and report the rate of its last optimizer steps: clock.py STEPS SCRIPT [ARGUMENT...]"""

import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.figures import now, report

TIMED = 16


def main():
    last, sys.argv = int(sys.argv[1]), sys.argv[2:]
    steps, began = 0, 0

    def count(*_):
        nonlocal steps, began
        steps += 1
        if steps == last - TIMED:
            began = now()
        if steps == last:
            report(TIMED / (now() - began))
            sys.exit()

    register_optimizer_step_post_hook(count)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
