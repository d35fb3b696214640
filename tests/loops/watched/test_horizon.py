from argparse import Namespace

import pytest
import torch
from transformers import get_linear_schedule_with_warmup

from sweeper.loops.watched import horizon


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=70), 70),
        (lambda optimizer: get_linear_schedule_with_warmup(optimizer, 2, 90), 90),
        (lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), 0),
    ],
)
def test_a_schedule_states_the_length_once_it_has_advanced(make, steps):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], momentum=0.9)
    schedule = make(optimizer)
    assert horizon.stated_steps(optimizer) == 0
    optimizer.step()
    schedule.step()
    assert horizon.stated_steps(optimizer) == steps


@pytest.mark.parametrize(
    ("variables", "steps"),
    [
        ({"max_iters": 5000, "warmup_iters": 10, "eval_steps": 5}, 5000),
        ({"args": Namespace(epochs=3, max_steps=-1)}, 150),
        ({"config": {"num_train_epochs": 3, "max_train_steps": 40}}, 40),
        ({"size": 7}, 0),
    ],
)
def test_otherwise_the_scripts_variables_suggest_it(variables, steps):
    scope = {"__name__": "__main__", "guess": horizon.guessed_steps, **variables}
    assert eval("guess(batches_per_step=2, loader_length=100)", scope) == steps
