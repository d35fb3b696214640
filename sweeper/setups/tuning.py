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
LARGE = 2


def hasten(package: str) -> None:
    """Of its kernels that are imported by now. Every configuration is still tried."""
    from triton.runtime import Autotuner, KernelInterface

    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package and module]
    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
            kernel = kernel.fn  # past its heuristics
        if isinstance(kernel, Autotuner) and "_bench" not in vars(kernel):
            kernel._bench = partial(_compile_together, kernel, kernel._bench)
            if SIZE_CLASS in kernel.keys and not _reads(kernel.base_fn, SIZE_CLASS):
                kernel.run = partial(_in_two_sizes, kernel.run)


def _compile_together(tuner: Any, bench: Callable[..., Any], *args: Any, config: Any, **options: Any) -> Any:
    """Triton would compile each configuration only as its turn to be timed comes."""
    from triton import AsyncCompileMode

    if config is tuner.configs[0]:
        # One that cannot be compiled fails again in its turn, where Triton knows what to make of that.
        with ThreadPoolExecutor() as threads, AsyncCompileMode(threads, ignore_errors=True):
            for each in tuner.configs:
                tuner.fn.run(*args, **options | each.all_kwargs() | {"warmup": True})
    return bench(*args, config=config, **options)


def _in_two_sizes(run: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if SIZE_CLASS in options:
        options[SIZE_CLASS] = min(options[SIZE_CLASS], LARGE)
    return run(*args, **options)


def _reads(function: Callable[..., Any], argument: str) -> bool:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return any(isinstance(node, ast.Name) and node.id == argument for node in ast.walk(tree))
