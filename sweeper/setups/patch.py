"""kernels.patch: the user's own change to the model."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AttentionInterface

from sweeper.errors import Unsupported
from sweeper.setups.user_code import resolve

State = dict[tuple[object, ...], object]


def apply(model: Any, name: str) -> str:
    patch: Callable[[Any], Any] = resolve(name)
    before = dict(_state(model))
    returned = patch(model)
    if isinstance(returned, torch.nn.Module) and returned is not model:
        raise Unsupported(f"{name} returned another model; it must change the one that it is given, in place")
    after = dict(_state(model))
    changed = sum(not _same(before.get(key), after.get(key)) for key in before.keys() | after.keys())
    if not changed:
        raise Unsupported(f"{name} changed nothing in the model, its classes, their modules or torch's settings")
    return f"kernels: {name} made {changed} changes"


def loss_entry_points(model: Any) -> tuple[object, ...]:
    """If a patch changes one of these, it has taken over the loss."""
    return getattr(model.forward, "__func__", model.forward), model.loss_function, len(model._forward_hooks)


def _state(model: Any) -> Iterator[tuple[tuple[object, ...], object]]:
    """Everything that a patch is likely to touch."""
    modules = list(model.modules())
    classes = {base for module in modules for base in type(module).__mro__[:-1]}
    sources = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
    owners = [
        *modules,
        getattr(model, "config", model),
        *classes,
        *sources,
        torch,
        torch.nn.functional,
        AttentionInterface,
    ]
    for owner in owners:
        yield (id(owner), "class"), type(owner)
        for name, value in vars(owner).items():
            yield (id(owner), name), value
            if isinstance(value, dict) and not name.startswith("__"):  # hooks, children and registries
                yield from (((id(owner), name, key), item) for key, item in value.items())
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        hooks = len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
        # A write through `.data` leaves no trace but the values.
        yield (("tensor", name), repr((tensor.dtype, tensor.requires_grad, hooks, tensor.detach().sum().item())))
    cuda = torch.backends.cuda
    flags = cuda.matmul.allow_tf32, cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()
    yield ("flags",), repr((*flags, cuda.mem_efficient_sdp_enabled(), torch.backends.cudnn.benchmark))


def _same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, str) and a == b)
