"""Sketches and checksums of tensors."""

import numpy as np
import pytest
import torch

from sweeper.cell.sketch import checksum, sketch
from sweeper.kernels import noise
from sweeper.records.sketches import BUCKETS

CPU = torch.device("cpu")


def one_element(error):
    error[17, 5] = 1


def one_row(error):
    error[3] = torch.randn(error.shape[1])


def one_column(error):
    error[:, 7] = 1


def same_everywhere(error):
    error += 1e-3


def scattered(error):
    error += 1e-4 * torch.randn_like(error)


@pytest.mark.parametrize("shape", [(300, 700), (64, BUCKETS), (2048, 32)])
@pytest.mark.parametrize("fault", [one_element, one_row, one_column, same_everywhere, scattered])
def test_sketched_distance_is_the_exact_one(shape, fault):
    for seed in range(8):
        torch.manual_seed(seed)
        truth, error = torch.randn(shape), torch.zeros(shape)
        fault(error)
        sketched = np.linalg.norm(sketch(f"t{seed}", truth + error) - sketch(f"t{seed}", truth))
        assert sketched == pytest.approx(error.norm().item(), rel=0.05)


def test_small_tensors_are_kept_whole():
    tensor = torch.randn(7, 9)
    np.testing.assert_array_equal(sketch("t", tensor), tensor.flatten())


def test_values_do_not_depend_on_the_block_size_of_the_device(monkeypatch):
    shape = torch.Size((500, 601))
    weights = noise.normal("w", shape, 0.02, CPU)
    sketched = sketch("w", weights)
    monkeypatch.setattr(noise, "block_size", lambda device: 2**24)
    assert torch.equal(noise.normal("w", shape, 0.02, CPU), weights)
    np.testing.assert_allclose(sketch("w", weights), sketched, rtol=1e-12)


def test_checksum_sees_one_bit_and_a_swap():
    tensor = torch.randn(3_000_000)
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped.view(torch.int32)[2_500_000] ^= 1
    swapped[[0, 1]] = tensor[[1, 0]]
    assert checksum({"t": tensor}, CPU) == checksum({"t": tensor.clone()}, CPU)
    assert len({checksum({"t": values}, CPU) for values in (tensor, flipped, swapped)}) == 3
