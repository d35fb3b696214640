"""Triton's real autotuner and compiler, for an H100 that is not there: kernels are built, and never launched."""

from types import SimpleNamespace

import pytest
import torch

from sweeper.kernels import fla

triton = pytest.importorskip("triton")
tl = triton.language
CONFIGS = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]


@triton.heuristics({"FULL": lambda _: True})
@triton.autotune(CONFIGS, key=["NB"])
@triton.jit
def ignores_size(x, NB: tl.constexpr, BLOCK: tl.constexpr, FULL: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1)


@triton.autotune(CONFIGS, key=["NB"])
@triton.jit
def reads_size(x, NB: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), NB)


@pytest.fixture
def built_by_each_timing(monkeypatch, tmp_path):
    built, counts = [], []

    def time(launch, quantiles, warmup, rep):
        launch()
        counts.append(len(built))
        return [1.0] * len(quantiles)

    card = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_benchmarker=lambda: time)
    card.get_current_target = lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **compiled: built.append(compiled))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fla.shorten_autotuning(__name__.partition(".")[0])
    return counts


def test_a_kernel_is_tuned_for_one_size_and_compiled_before_it_is_timed(built_by_each_timing):
    for size in range(1, 9):
        ignores_size.run(torch.zeros(128), NB=size, grid=(1,), warmup=True)
    assert built_by_each_timing == [3, 3, 3]


def test_a_size_that_the_kernel_reads_is_left_as_it_is(built_by_each_timing):
    for size in (2, 3):
        reads_size.run(torch.zeros(128), NB=size, grid=(1,), warmup=True)
    assert [key[0] for key in reads_size.cache] == [2, 3]
