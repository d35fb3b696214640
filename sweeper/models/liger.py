"""Liger's kernels, on one model instance."""

import sys
from collections.abc import Collection, Container, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from sweeper.errors import Unsupported
from sweeper.models.edits import Edits, put, shared_objects
from sweeper.models.rebinding import ACCELERATE_FORWARD, override_globals

# Words in the names of the Liger functions that implement each kernel.
FUNCTION_NAMES = {"rms_norm": ("RMSNorm",), "swiglu": ("GLU", "MLP", "Experts"), "rope": ("rotary",)}


def apply(model: Any, switches: Mapping[str, bool], compiled: bool = False, spared: Container[Any] = ()) -> str:
    """Let Liger patch the model, then move its process-wide patches onto this instance. Returns the proof.

    In layers that will be `compiled`, its kernels run between graphs: torch 2.11 crashes on tracing its norm.
    The `spared` modules keep their own forward pass, and so do PEFT's wrappers, whose adapters Liger's would bypass.
    Experts that our own kernels take are spared, since Liger's take minutes to autotune.
    """
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    def untraced(function: Any) -> Any:
        return torch.compiler.disable(function) if compiled else function

    withheld = {module for module in model.modules() if module in spared or hasattr(type(module), "get_base_layer")}
    shared = Edits(shared_objects(model))
    own = Edits(model.modules())
    try:
        with shared, own:
            _apply_liger_kernel_to_instance(model, **switches)
        proof = prove(model, [name for name, on in switches.items() if on], withheld)
    except NotImplementedError as error:
        raise Unsupported(f"Liger refuses this model: {error}") from error
    finally:
        shared.revert()
    for module, place, before, after in own:
        if place == ("forward",):
            put(module, place, before)
            if module not in withheld:
                name = ACCELERATE_FORWARD if ACCELERATE_FORWARD in vars(module) else "forward"
                vars(module)[name] = MethodType(untraced(after.__func__), module)
    functions = [edit for edit in shared if isinstance(edit.owner, ModuleType) and isinstance(edit.after, FunctionType)]
    for source in {edit.owner for edit in functions}:
        replacements = {edit.place[0]: untraced(edit.after) for edit in functions if edit.owner is source}
        override_globals(model, source, replacements)
    return proof


def prove(model: Any, kernels: Collection[str], withheld: Container[Any] = ()) -> str:
    """Count the replacements of each kernel. For a model that it does not know, Liger only logs a message.

    The `withheld` modules do not count, since they will get their own forward pass back.
    """
    offered = _count(model, model.modules(), kernels)
    missing = [kernel for kernel, count in offered.items() if not count]
    if missing:
        raise Unsupported(f"Liger has no {' or '.join(missing)} for {model.config.model_type} models")
    kept = _count(model, (module for module in model.modules() if module not in withheld), kernels)
    counts = {
        kernel: count if count == offered[kernel] else f"{count} of {offered[kernel]}" for kernel, count in kept.items()
    }
    others = "" if kept == offered else "; the others are left to their adapters or to our kernels"
    return "kernels: Liger replaced " + ", ".join(f"{count} {kernel}" for kernel, count in counts.items()) + others


def _count(model: Any, modules: Iterable[Any], kernels: Collection[str]) -> dict[str, int]:
    """For each kernel, Liger's functions among these modules' forward passes and the model's RoPE."""
    functions = [module.forward for module in modules]
    functions.append(getattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", None))
    swapped = [f.__qualname__ for f in functions if str(getattr(f, "__module__", "")).startswith("liger_kernel")]
    wanted = {kernel: FUNCTION_NAMES[kernel] for kernel in kernels if kernel in FUNCTION_NAMES}
    return {kernel: sum(any(word in name for word in words) for name in swapped) for kernel, words in wanted.items()}
