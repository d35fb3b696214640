"""What `graphs=cuda` refuses. tests/gpu/test_graphs.py runs it."""

from dataclasses import replace

import pytest
from jobs import winner

from sweeper.config import DeviceKind, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.options.base import Context

GRAPHED = {"precision": {"dtype": "bf16"}, "attention": {"backend": "flash"}, "graphs": {"kind": "cuda"}}


@pytest.mark.parametrize(
    ("groups", "facts", "cause"),
    [
        ({"batching": {"layout": "padded"}}, {}, "needs batching=packed"),
        ({"attention": {"backend": "cudnn"}}, {}, "needs sdpa, flash or"),
        ({"compile": {"mode": "layers"}}, {}, "compiled layers"),
        ({"kernels": {"patch": "mine.patch"}}, {}, "a patch's Python"),
        ({}, {"experts": True}, "routing of experts"),
        ({}, {"linear_attention": True}, "linear attention"),
        ({}, {"rope_switch": 4096}, "RoPE"),
    ],
)
def test_what_it_cannot_capture_is_named(groups, facts, cause):
    context = Context(winner(**GRAPHED).setup, Workload(), ModelFacts(""), Machine(DeviceKind.cuda))
    context.setup.require_support(context)
    context = replace(context, setup=winner(**GRAPHED | groups).setup, model=ModelFacts("", **facts))
    with pytest.raises(Unsupported, match=cause):
        context.setup.require_support(context)


@pytest.mark.parametrize(
    ("option", "groups"),
    [("graphs=cuda", {"graphs": {"kind": "cuda"}}), ("fusion=triton", {"fusion": {"triton": True}})],
)
def test_it_and_the_triton_kernels_need_a_gpu(option, groups):
    context = Context(winner(**groups).setup, Workload(), ModelFacts(""), Machine(DeviceKind.cpu))
    with pytest.raises(Unsupported, match=f"{option} needs a GPU"):
        context.setup.require_support(context)
