"""A stored matrix that reads as fp32."""

import extension
import pytest
import torch
import torch.nn.functional as F

from sweeper.kernels.upcast_table import UpcastTable

IDS = torch.tensor([[3, 0, 3]])
BY_ROWS = {
    "slice": lambda table: table[2:5].to(torch.float32),
    "stepped slice": lambda table: table[1::3],
    "lookup": lambda table: F.embedding(IDS, table, padding_idx=0) * 0.1,
}
AS_A_WHOLE = {
    "matmul": lambda table: F.linear(torch.ones(2, 4) / 3, table),
    "in a list": lambda table: torch.cat([table, table]),
    "transposed": lambda table: table.T[1],
    "lookup with a limit": lambda table: F.embedding(IDS, table, max_norm=0.5),
    "written, then sliced": lambda table: table.div_(3)[:2],
}


@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("name", BY_ROWS | AS_A_WHOLE)
def test_it_gives_what_an_fp32_copy_gives(name, in_inference_mode):
    use = (BY_ROWS | AS_A_WHOLE)[name]
    stored = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    before = stored.clone()
    with torch.inference_mode(in_inference_mode):
        table = UpcastTable.of(stored, stored.device)
        torch.testing.assert_close(use(table), use(stored.float()), rtol=0, atol=0)
    assert table.is_computed == (name in AS_A_WHOLE)
    assert torch.equal(stored, before)


def test_a_kernel_that_takes_its_address_finds_fp32_there():
    table = UpcastTable.of(torch.ones(8, 4).bfloat16(), torch.device("cpu"))
    assert table.data_ptr() == table.computed.data_ptr() != 0
    assert table.computed.dtype is torch.float32


def test_taking_the_address_before_it_has_memory_raises():
    table = UpcastTable.of(torch.ones(8, 4).bfloat16(), torch.device("cpu"))
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.Tensor.data_ptr(table)


@pytest.mark.slow
def test_a_cpp_extension_finds_fp32_in_its_memory():
    stored = torch.arange(32).bfloat16().view(8, 4)[2:]
    assert torch.equal(extension.load().square(UpcastTable.of(stored, stored.device)), stored.float().square())
