"""Run a script with optimizers that do nothing, so that it saves its first weights: untrained.py SCRIPT"""

import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_pre_hook


def stand_still(optimizer, *_):
    for group in optimizer.param_groups:
        group["lr"] = 0


register_optimizer_step_pre_hook(stand_still)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
