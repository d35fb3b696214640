"""Run GRPO with a fault that the start-up check does not meet: planted_generation.py FAULT KIND"""

import sys

import train
from grpo_jobs import FAULTS

from sweeper.shadow import generating

generating._Trial.run = lambda *_: generating.Outputs({})
with FAULTS[sys.argv[1]]():
    train.main(sys.argv[2])
