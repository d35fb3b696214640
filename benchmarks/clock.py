"""Run a training script, and print the time that its last optimizer steps took: clock.py STEPS SCRIPT [ARGUMENT...]"""

import runpy
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

TIMED = 16


def main():
    last, sys.argv = int(sys.argv[1]), sys.argv[2:]
    steps, began = 0, 0

    def count(*_):
        nonlocal steps, began
        steps += 1
        if steps in (last - TIMED, last) and torch.cuda.is_available():
            torch.cuda.synchronize()
        if steps == last - TIMED:
            began = time.perf_counter()
        if steps == last:
            print(f"{(time.perf_counter() - began) / TIMED * 1e3:.1f} ms a step", flush=True)
            sys.exit()

    register_optimizer_step_post_hook(count)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
