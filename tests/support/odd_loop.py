"""Loops that do what research code does with a model. Its argument names one, whose change goes to update.pt."""

import gc
import sys
import warnings
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import torch
from own_loop import DEVICE, STEPS, WIDTH, Net, descend, draw
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

BATCH = 8
LATE = 6
DRAWS = np.random.default_rng(0)
MEAN = torch.zeros(WIDTH, device=DEVICE)
calls = 0
temperature = 1.0


def train(model, outputs):
    """`outputs` is given the step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(STEPS):
        descend(optimizer, outputs(step).square().mean())


def with_forward(net, forward, inputs=draw):
    model = type("Wrapper", (nn.Module,), {"forward": forward})()
    model.net = net
    train(model, lambda _: model(inputs()))


def in_its_own_checkpoint(net):
    train(net, lambda _: checkpoint(net, draw(), use_reentrant=False))


def in_torch_func(net):
    def derivatives():
        return torch.func.vmap(torch.func.jacrev(net))(draw()).sum(1) + torch.func.jvp(net, (draw(),), (draw(),))[1]

    train(net, lambda step: derivatives() if step > LATE else net(draw()))


def traced(net):
    warnings.simplefilter("ignore")  # as some frameworks do

    def outputs(step):
        if step == LATE:
            torch.jit.trace(net, draw())
        with FlopCounterMode(display=False) as counter:
            net(draw())
        return net(draw()) * counter.get_total_flops() / 1e5

    train(net, outputs)


def not_called_in_every_step(net):
    train(net, lambda step: net.forward(draw()) if step % 3 == 2 else net(draw()))


def writes_globals(net):
    def forward(self, hidden):
        global calls
        calls += 1
        return self.net(hidden * DRAWS.normal()) * calls / STEPS

    with_forward(net, forward)


def reads_a_changing_global(net):
    def inputs():
        global temperature
        temperature *= 0.9 if DRAWS.random() < 0.3 else 1
        return draw()

    with_forward(net, lambda self, hidden: self.net(hidden) * temperature, inputs)


def writes_a_global_tensor(net):
    with_forward(net, lambda self, hidden: self.net(hidden - MEAN.lerp_(hidden.mean(0), 0.5)))


def writes_its_weights(net):
    def forward(self, hidden):
        self.net.blocks[0].up.weight.data.mul_(0.9)
        return self.net(hidden)

    with_forward(net, forward)


def writes_its_inputs(net):
    def forward(self, batch):
        batch.array *= 2
        batch.uses += 1
        return self.net(torch.from_numpy(batch.array).to(DEVICE)) * batch.uses

    with_forward(net, forward, lambda: SimpleNamespace(array=draw().cpu().numpy(), uses=0, name="text"))


class Graph:
    """Its store points back at it, as in PyG."""

    def __init__(self, nodes):
        self.store = SimpleNamespace(nodes=nodes, parent=weakref.ref(self))

    def __copy__(self):
        return Graph(self.store.nodes)


def is_given_a_graph(net):
    with_forward(net, lambda self, graph: self.net(graph.store.parent().store.nodes.mul_(2)), lambda: Graph(draw()))


def names_no_inputs(net):
    def forward(self, first, /, *others, scale):
        return self.net(first - others[0] * others[1]) * scale

    model = type("Wrapper", (nn.Module,), {"forward": forward})()
    model.net = net
    train(model, lambda _: model(draw(), draw(), 0.5, scale=2))


def acts_between_its_steps(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(40):
        with torch.no_grad():
            observed = net.eval()(draw()).mean()
        descend(optimizer, net.train()(draw() + observed).square().mean())


def consumes_an_iterator(net):
    with_forward(net, lambda self, rows: self.net(next(rows)), lambda: iter([draw()]))


def knows_its_batch_size(net):
    with_forward(net, lambda self, hidden: self.net(hidden.view(BATCH, WIDTH)))


def forces_reentrant_checkpoints(net):
    torch.utils.checkpoint.checkpoint = lambda *args, **_: checkpoint(*args, use_reentrant=True)
    train(net, lambda _: net(draw()))


def survives_a_failed_update(net):
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(STEPS):
        if step == LATE:
            with suppress(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        descend(optimizer, net(draw()).square().mean())
    assert optimizer.param_groups[0]["fused"] is None


def resumes_in_another_layout(net):
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(STEPS):
        descend(optimizer, net(draw()).square().mean())
        if not step:
            state = optimizer.state[net.blocks[0].up.weight]
            state["exp_avg"] = state["exp_avg"].T.contiguous().T


def frees_its_tensors(net):
    """Neither an earlier step's outputs nor an earlier micro-batch's inputs stay alive."""
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    earlier = []
    for step in range(STEPS):
        for _ in range(3):
            inputs = draw()
            outputs = net(inputs)
            outputs.square().mean().backward()
            if step > LATE:
                gc.collect()
                assert not any(reference() is not None for reference in earlier)
            earlier += [weakref.ref(inputs), weakref.ref(outputs)] * (step > 1)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net().to(DEVICE)
    before = nn.utils.parameters_to_vector(net.parameters()).detach()
    globals()[sys.argv[1]](net)
    torch.save((nn.utils.parameters_to_vector(net.parameters()) - before).detach().cpu(), "update.pt")
