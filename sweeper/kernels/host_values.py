"""Reading a batch's token ids, masks and labels on the host, without waiting for the GPU that holds them."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sweeper.kernels.host import pinned

_SENT = WeakIdKeyDictionary()  # by tensor on the device: its values on the host, and its version as it was sent


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, whose values `on_host` then knows. Give it only to code that makes no unversioned write."""
    if not tensor.is_cpu or tensor.is_floating_point() or type(tensor) is not Tensor:
        return tensor.to(device)
    values = pinned(tensor.shape, tensor.dtype, device).copy_(tensor)
    copy = values.to(device, non_blocking=True, copy=True)
    _SENT[copy] = values, copy._version
    return copy


def is_known(tensor: Tensor) -> bool:
    return tensor in _SENT and _SENT[tensor][1] == tensor._version


def on_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()`, for reading only. It waits for the GPU unless the tensor is as `sent` made it."""
    return _SENT[tensor][0] if is_known(tensor) else tensor.cpu()
