"""Compiled layers match the reference, and falling back to eager mode is reported."""

import pytest
import torch
from lab import row
from torch._dynamo.testing import EagerAndRecordGraphs

from sweeper.models.channels_last import compute_channels_last
from sweeper.options.compile import Compiled, _forward_with_unique_code

ARCHITECTURES = ["llama", "qwen3", "qwen3.5", "gemma", "gpt2", "moe"]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_compiled_layers_act_and_match_the_reference(lab, name):
    """Every architecture is traced, forward and backward. Inductor's C++ is slow to build, so only one uses it."""
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=None if name == "llama" else "aot_eager"):
        workload = lab.sweep(f"model={name}", "compile=layers", "batching=packed", "fusion=all", "budget=2k")
    cell = row(workload)
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason
    assert any(proof.startswith("compile: 2 layers ran as") for proof in cell.proofs)
    assert not lab.folder.cell(cell.id).read_result().warnings


@pytest.mark.slow
def test_a_function_that_stays_eager_is_named(lab):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):  # tracing is what fails, so no code need be built
        workload = lab.sweep("compile=layers", "kernels.patch=patches.uncompilable_norm")
    assert any("left _norm_in_a_broken_loop in eager mode" in warning for warning in workload.warnings)


def test_a_compiler_that_does_nothing_is_reported(lab):
    with torch.compiler.set_stance("force_eager"):
        cell = row(lab.sweep("compile=layers"))
    assert (cell.status, "fell back to eager" in cell.reason) == ("unsupported", True)


def test_models_behind_one_wrapper_keep_fixed_shapes_and_a_copy_is_not_compiled_again():
    torch.compiler.reset()
    backend = EagerAndRecordGraphs()
    for channels, size in [(2, 8), (3, 12), (3, 12)]:
        model = torch.nn.Sequential(torch.nn.Conv2d(channels, 4, 3))
        compute_channels_last(model)
        Compiled(_forward_with_unique_code(model), dynamic=None, backend=backend)(torch.ones(2, channels, size, size))
    inputs = [node.meta["example_value"] for each in backend.graphs for node in each.graph.find_nodes(op="placeholder")]
    assert len(backend.graphs) == 2
    assert not any(isinstance(each, torch.SymInt) for each in inputs)
