"""A stored matrix that reads as fp32."""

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
        table = UpcastTable(stored, stored.device)
        torch.testing.assert_close(use(table), use(stored.float()), rtol=0, atol=0)
    assert ("whole" in vars(table)) == (name in AS_A_WHOLE)
    assert torch.equal(stored, before)


def test_a_kernel_that_takes_its_address_finds_fp32_there():
    table = UpcastTable(torch.ones(8, 4).bfloat16(), torch.device("cpu"))
    assert table.data_ptr() == table.whole.data_ptr() != 0
    assert table.whole.dtype is torch.float32
