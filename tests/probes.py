"""Made-up examples, and probes of the work and memory that a micro-batch takes."""

import numpy as np
import torch

from sweeper.records.examples import Example


def example(length):
    return Example(np.arange(length) % 200, np.arange(length) > 0)


def saved_bytes(training, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        training.applied.loss(batch, 1)
    return sum(sizes)


def layer_calls(training, batch):
    calls = []
    with training.applied.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1)):
        training.backward([batch])
    return len(calls)
