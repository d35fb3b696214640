"""Shortening Triton's autotuning of a library's kernels. From a cold cache, fla's takes over five minutes."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

SIZE_CLASS = "NB"  # fla tunes again for each value of this argument, which grows by one every 1,024 or 2,048 tokens
WARM_UP_MS, TIMED_MS = 2, 10  # for each configuration; Triton takes 25 and 100


def hasten(package: str) -> None:
    """Of its kernels that are imported by now. Every configuration is still tried."""
    from triton.runtime import Autotuner, KernelInterface

    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package and module]
    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
            kernel = kernel.fn  # past its heuristics
        if isinstance(kernel, Autotuner) and "_bench" not in vars(kernel):
            kernel._bench = partial(_compile_together, kernel, kernel._bench)
            kernel.do_bench = _time_briefly
            if SIZE_CLASS in kernel.keys and not _reads(kernel.base_fn, SIZE_CLASS):
                kernel.run = partial(_in_one_size, kernel.run)


def _compile_together(tuner: Any, bench: Callable[..., Any], *args: Any, config: Any, **options: Any) -> Any:
    """Triton would compile each configuration only as its turn to be timed comes."""
    from triton import AsyncCompileMode

    if config is tuner.configs[0]:
        # One that cannot be compiled fails again in its turn, where Triton knows what to make of that.
        with ThreadPoolExecutor() as threads, AsyncCompileMode(threads, ignore_errors=True):
            for each in tuner.configs:
                tuner.fn.run(*args, **options | each.all_kwargs() | {"warmup": True})
    return bench(*args, config=config, **options)


def _time_briefly(launch: Callable[[], object], **options: Any) -> Any:
    from triton.runtime import driver

    return driver.active.get_benchmarker()(launch, warmup=WARM_UP_MS, rep=TIMED_MS, **options)


def _in_one_size(run: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A cell's first micro-batch holds its longest example, so that is the size that is tuned for."""
    if SIZE_CLASS in options:
        options[SIZE_CLASS] = 0
    return run(*args, **options)


def _reads(function: Callable[..., Any], argument: str) -> bool:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return any(isinstance(node, ast.Name) and node.id == argument for node in ast.walk(tree))
