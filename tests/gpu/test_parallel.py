"""Two NCCL ranks that share one GPU, against the one-process reference. That shows correctness, and no speed."""

import pytest
import ranks
from lab import rows

pytestmark = pytest.mark.xdist_group("nccl")
COMMON = "device=cuda", "data.max_length=150", "budget=150", "step_tokens=600", "baseline.precision=fp32"


@pytest.fixture(scope="module")
def two():
    with ranks.started(2, "nccl", hang_s=20) as call:
        yield call


@pytest.mark.parametrize(
    ("overrides", "cells", "proof"),
    [
        ("adapter=full parallel=fsdp precision=fp32,bf16", 2, "1 of FSDP's 4 units were still gathered"),
        ("adapter=lora parallel=zero,fsdp precision=fp32 batching=packed fusion=all", 2, "add in place"),
        ("adapter=full parallel=fsdp precision=fp32 parallel.offload=true", 1, "99% of them on the host"),
    ],
    ids=["full", "lora", "offload"],
)
@pytest.mark.ampere
def test_two_ranks_are_equivalent(lab, two, overrides, cells, proof):
    found = rows(ranks.sweep(lab, two, *COMMON, *overrides.split()))
    assert [cell.verdict for cell in found] == ["equivalent"] * cells, [cell.reason for cell in found]
    for cell in found:
        print(f"{cell.label}: the gradient is {cell.errors.grad:.2g} from the reference's")
        assert all(words in " ".join(cell.proofs) for words in ("2 processes exchanged gradients through nccl", proof))
        assert cell.logic == "passed" or cell.options["precision"] == "bf16"
