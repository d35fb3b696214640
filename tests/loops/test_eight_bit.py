"""Joining the launches of an 8-bit optimizer."""

from types import SimpleNamespace

import bitsandbytes
import pytest
from eight_bit_steps import assert_joined_alike

from sweeper.loops import eight_bit
from sweeper.options.offload.optimizer import offloaded


class Projecting(bitsandbytes.optim.AdamW8bit):
    def update_step(self, group, weight, *indices):
        super().update_step(group, weight, *indices)
        weight.data.clamp_(-1, 1)


def with_state_on_host(*args, **kwargs):
    optimizer = bitsandbytes.optim.AdamW8bit(*args, **kwargs)
    offloaded(optimizer)
    return optimizer


def with_code_books_apart(*args, **kwargs):
    """Loading a checkpoint onto a GPU leaves each weight with its own."""

    def copy_code_books(optimizer, *_):
        for state in optimizer.state.values():
            state.update({key: value.clone() for key, value in state.items() if key.startswith("qmap")})

    optimizer = bitsandbytes.optim.AdamW8bit(*args, **kwargs)
    optimizer.register_step_pre_hook(copy_code_books)
    return optimizer


def with_an_override(groups, **kwargs):
    optimizer = bitsandbytes.optim.AdamW8bit(groups, **kwargs)
    optimizer.mng = SimpleNamespace(index2config={}, pid2config={}, module_weight_config_triple=[])
    optimizer.mng.pid2config[id(groups[0]["params"][1])] = {"lr": 0.5}
    return optimizer


def with_a_transposed_weight(groups, **kwargs):
    weight = groups[0]["params"][1]
    weight.data = weight.data.T.contiguous().T
    return bitsandbytes.optim.AdamW8bit(groups, **kwargs)


@pytest.mark.parametrize(
    ("make", "launches"),
    [
        (bitsandbytes.optim.AdamW8bit, 4),  # two groups, a weight that ends inside a block, and one that lags
        (with_state_on_host, 4),
        (bitsandbytes.optim.Lion8bit, 4),
        (with_code_books_apart, 4),
        (with_an_override, 5),
        (with_a_transposed_weight, 5),
        (bitsandbytes.optim.AdamW32bit, 0),
        (bitsandbytes.optim.AdEMAMix8bit, 7),
        (Projecting, 7),
    ],
)
def test_weights_and_state_are_the_same_bit_for_bit(make, launches):
    assert_joined_alike(make, "cpu", launches)


def test_a_launch_copies_a_bounded_number_of_elements(monkeypatch):
    monkeypatch.setattr(eight_bit, "MOST_JOINED", 2 * 16 * 512)
    assert_joined_alike(bitsandbytes.optim.AdamW8bit, "cpu", 5)


def test_a_kernel_that_couples_its_blocks_keeps_its_own_launches(monkeypatch):
    own = bitsandbytes.functional.optimizer_update_8bit_blockwise

    def normalising(name, gradient, *args, **kwargs):
        own(name, gradient / gradient.norm(), *args, **kwargs)

    monkeypatch.setattr(bitsandbytes.functional, "optimizer_update_8bit_blockwise", normalising)
    with pytest.warns(UserWarning, match="a launch of its own"):
        assert_joined_alike(bitsandbytes.optim.AdamW8bit, "cpu", 7)
