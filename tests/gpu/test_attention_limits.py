"""What torch's flash and cuDNN kernels do not take is refused before their private operators run."""

import pytest
import torch
from model_types import tiny_model, under

from sweeper.errors import Unsupported
from sweeper.kernels import varlen
from sweeper.kernels.checks import relative_error
from sweeper.models import attention
from sweeper.records import Example

LONG = varlen.CUDNN_SHORTEST + 53


def arguments(key_size, value_size):
    """A call, and grouped heads for a long sequence and a short one."""
    torch.manual_seed(0)
    call = varlen.Call(varlen.Bounds([LONG, 67], torch.device("cuda")), key_size**-0.5, None, None, 0.0)
    shapes = (4, key_size), (2, key_size), (2, value_size)
    return call, *(torch.randn(LONG + 67, *shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)


@pytest.mark.parametrize(
    ("kernel", "size"), [("flash", 64), ("flash", 128), ("flash", 256), ("cudnn", 64), ("cudnn", 128)]
)
@pytest.mark.ampere
def test_usual_heads_are_taken(kernel, size):
    call, *qkv = arguments(size, size)
    assert relative_error(lambda *x: attention.KERNELS[kernel](call, *x), lambda *x: varlen.plain(call, *x), qkv) < 0.03


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
@pytest.mark.parametrize("sizes", [(192, 128), (512, 512), (12, 12)])
def test_other_heads_are_unsupported(kernel, sizes):
    with pytest.raises(Unsupported, match="torch has no"):
        attention.KERNELS[kernel](*arguments(*sizes))


@pytest.mark.ampere
def test_cudnn_is_refused_once_algorithms_must_be_deterministic():
    attention.KERNELS["cudnn"](*arguments(64, 64))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(Unsupported, match=r"no cudnn attention .* deterministic"):
            attention.KERNELS["cudnn"](*arguments(64, 64))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("name", "changes"), [("deepseek_v3", {}), ("gemma4_text", {"global_head_dim": 512})])
def test_applying_flash_to_such_a_model_is_unsupported(name, changes):
    with pytest.raises(Unsupported, match="torch has no flash"):
        under(tiny_model(name, **changes).cuda(), "flash", "packed", "bf16")


@pytest.mark.parametrize("name", ["llama", "phimoe", "qwen2_moe", "qwen3_5_text"])
@pytest.mark.ampere
def test_the_probes_find_no_leak_where_there_is_none(name):
    assert under(tiny_model(name).cuda(), "flash", "packed", "bf16").attends_by_bounds


@pytest.mark.ampere
def test_a_leak_is_found_in_bf16():
    with pytest.raises(Unsupported, match="packed examples leak"):
        under(tiny_model("lfm2").cuda(), "flash", "packed", "bf16")


@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("gemma4_text", {"global_head_dim": 512})])
def test_grouped_heads_in_fp32_run_once_repeated_and_without_the_math_kernel(name, changes):
    model, ids = tiny_model(name, **changes), torch.arange(3, 20)
    expected = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    applied = under(model.cuda(), "sdpa", "padded")
    try:
        assert model.config._attn_implementation == attention.UNGROUPED
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            terms = applied.loss([Example.all_labelled(ids.numpy())], 1, True).terms
        torch.testing.assert_close(terms.cpu(), expected, rtol=1e-4, atol=1e-4)
    finally:
        applied.undo()  # fp32 sets torch's TF32 switches
