"""Run a script with a fault that sets in after the start-up check: planted_loop.py SCRIPT [ARGUMENT...]"""

import runpy
import sys

import torch

from sweeper.shadow.live import Live

own_init = Live.__init__


def with_a_fault(live, *arguments):
    own_init(live, *arguments)
    layers = [each for each in live.root.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)]
    layers[-1].register_forward_hook(lambda _, __, output: 1.5 * output)


Live.__init__ = with_a_fault
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
