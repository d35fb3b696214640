"""Patches that act in the last rank only, which on two nodes is not on the head."""

import os
import signal

import mishaps
from torch import distributed


def _is_last():
    return distributed.is_initialized() and distributed.get_rank() == distributed.get_world_size() - 1


def is_killed(model):
    """In a forward pass, while the other ranks wait for its gradients."""
    model.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if _is_last() else None)


def raises(model):
    model.seen = True
    if _is_last():
        mishaps.raises(model)


def hangs(model):
    model.seen = True
    if _is_last():
        mishaps.hangs(model)
