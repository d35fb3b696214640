"""A loop of unknown length, with made-up step times. Only checkpointing gains, and only a long run can pay for it."""

import torch

from sweeper.loops.tuner import Tuner
from sweeper.search import any_module
from sweeper.search.search import Neighbour

own_end_step = Tuner.end_step


def end_step(tuner, *args):
    seconds = 0.7
    if tuner.choice:
        seconds = 0.3 if "checkpointing=full" in tuner.choice.overrides else 1
    tuner.meter.stop = lambda: seconds
    own_end_step(tuner, *args)


Tuner.end_step = end_step
any_module.neighbours = lambda choice, *_: [Neighbour(choice.with_named("checkpointing=full"), gain=0.7, cost_s=45)]

torch.manual_seed(0)
blocks = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(3))
model = torch.nn.Sequential(*blocks)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
for inputs in torch.randn(120, 4, 8):
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before, "update.pt")
