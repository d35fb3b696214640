"""Made-up examples, and probes of the work and memory that a micro-batch takes."""

import weakref

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made in this block held at once, as a GPU's allocator would count them."""

    def __init__(self, ignored=lambda tensor: False):
        super().__init__()
        self.ignored, self.live, self.peak = ignored, {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = {each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        result = operator(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage())._cdata not in given and not self.ignored(tensor):
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(work, **options):
    with PeakBytes(**options) as mode:
        work()
    return mode.peak
