"""Showing that a model computes an example in a padded or packed batch as it would alone.

Any layer that mixes tokens can break that, such as a convolution or a scan, so the model is run, not looked up.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.kernels import generators
from sweeper.kernels.varlen import BOUNDS, Bounds
from sweeper.models.structure import backbone, in_eval_mode, run_backbone
from sweeper.models.trace import PROBE_TOKENS

FIRST = 9  # tokens in the first part of a row; odd, so that the second is out of step with any block size
CHUNK_ROUNDING = 1e-3  # a chunked recurrence may scale a whole chunk by its largest value, and so round by later tokens
FP32_ROUNDING, HALF_ROUNDING = 0.01, 0.1  # above what a deep model's hidden states suffer from TF32, and from bf16


def require_causal(model: Any, device: torch.device, keywords: dict[str, Any]) -> None:
    """Refuse a model whose tokens see those that follow, since they would see padding."""
    first, second = _parts(device)
    inputs = keywords | {BOUNDS: Bounds([PROBE_TOKENS], device)} if keywords else {}
    with _probing(model):
        one, other = (
            run_backbone(model, torch.cat([first, rest]), **inputs) for rest in (second, second + PROBE_TOKENS)
        )
    if _differ(one[:FIRST], other[:FIRST], max(CHUNK_ROUNDING, 4 * torch.finfo(_dtype(model, device)).eps)):
        raise Unsupported("this is not a causal language model: its tokens see those that follow, and so padding too")


def require_right_padding(model: Any, device: torch.device, keywords: dict[str, Any]) -> None:
    """Refuse a model that misreads a mask whose zeros come last, as one does that counts them as left padding."""
    ids = torch.cat(_parts(device))
    inputs = keywords | {BOUNDS: Bounds([PROBE_TOKENS], device)} if keywords else {}
    mask = (torch.arange(PROBE_TOKENS, device=device) < FIRST).long()[None]
    with _probing(model):
        masked = run_backbone(model, ids, attention_mask=mask, **inputs)
        plain = run_backbone(model, ids, **inputs)
    if _differ(masked[:FIRST], plain[:FIRST], _rounding(model, device)):
        raise Unsupported(
            "this model computes an example differently once a mask marks padding on its right. batching=fixed and "
            "the check of your own code pass such a mask; batching=padded alone does not"
        )


def require_packable(model: Any, device: torch.device, keywords: dict[str, Any]) -> None:
    """Refuse a model in which a packed example depends on the one before it, or on its place in the row."""
    first, second = _parts(device)
    positions = torch.cat([torch.arange(len(part), device=device) for part in (first, second)])[None]
    inputs = keywords | {BOUNDS: Bounds([len(first), len(second)], device), "position_ids": positions}
    with _probing(model):
        one, other = (
            run_backbone(model, torch.cat([rest, second]), **inputs) for rest in (first, first + PROBE_TOKENS)
        )
        alone = run_backbone(model, second, **keywords, **{BOUNDS: Bounds([len(second)], device)})
    if not torch.equal(one[FIRST:], other[FIRST:]):
        cause = "a convolution, a recurrence or an attention mask of this model reaches across their bounds"
        raise Unsupported(f"packed examples leak: {cause}; try batching=padded attention=auto")
    if _differ(one[FIRST:], alone, _rounding(model, device)):
        raise Unsupported(
            "this model gives a packed example other positions than it has alone; try batching=padded attention=auto"
        )


def require_shareable(model: Any, device: torch.device, keywords: dict[str, Any]) -> None:
    """Refuse a model in which a branch of a shared prefix sees its sibling, or is not computed as it is alone."""
    first, second = _parts(device)
    fork = FIRST // 2
    ends = np.arange(PROBE_TOKENS)
    path = np.concatenate([ends[:fork], ends[FIRST:]])
    positions = torch.cat([torch.arange(FIRST), torch.arange(fork, len(path))])[None].to(device)
    inputs = keywords | {BOUNDS: Bounds([FIRST, len(second)], device, [ends[:FIRST], path]), "position_ids": positions}
    sibling = first[fork:]
    with _probing(model):
        one, other = (
            run_backbone(model, torch.cat([first[:fork], rest, second]), **inputs)
            for rest in (sibling, sibling + PROBE_TOKENS)
        )
        whole = torch.cat([first[:fork], second])
        alone = run_backbone(model, whole, **keywords, **{BOUNDS: Bounds([len(whole)], device)})
    if not torch.equal(one[FIRST:], other[FIRST:]):
        raise Unsupported("in this model, a branch of a shared prefix sees its sibling")
    if _differ(one[FIRST:], alone[fork:], _rounding(model, device)):
        raise Unsupported("this model computes a branch of a shared prefix differently than the whole example")


@torch.no_grad()
def draws_random_numbers(model: Any, device: torch.device, keywords: dict[str, Any]) -> bool:
    """Whether its backbone does, in its present mode."""
    inputs = keywords | {BOUNDS: Bounds([PROBE_TOKENS], device)}
    with generators.forked(device):
        before = generators.Generators(device)
        backbone(model)(input_ids=torch.cat(_parts(device))[None], use_cache=False, **inputs)
        return generators.Generators(device) != before


def is_token_wise(module: Any, forward: Callable[[Tensor], Any], x: Tensor) -> bool:
    """Whether this forward pass of a module gives each token a result that depends on no other, nor on its place."""
    first, second = x.reshape(1, -1, x.shape[-1]).tensor_split([FIRST], 1)
    with in_eval_mode(module):
        rows = (first, second), (first, -2 * second), (-2 * first, second), (second,)
        whole, other_end, other_start, alone = (forward(torch.cat(parts, 1)) for parts in rows)
    if not isinstance(whole, Tensor) or whole.shape != (1, x.shape[:2].numel(), x.shape[2]):
        return False
    rounding = FP32_ROUNDING if whole.dtype is torch.float32 else HALF_ROUNDING
    return (
        torch.equal(whole[:, :FIRST], other_end[:, :FIRST])
        and torch.equal(whole[:, FIRST:], other_start[:, FIRST:])
        and not _differ(whole[:, FIRST:].float(), alone.float(), rounding)
    )


def _parts(device: torch.device) -> tuple[Tensor, ...]:
    return torch.arange(2, 2 + PROBE_TOKENS, device=device).tensor_split([FIRST])


def _dtype(model: Any, device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype


def _rounding(model: Any, device: torch.device) -> float:
    return FP32_ROUNDING if _dtype(model, device) is torch.float32 else HALF_ROUNDING


def _differ(hidden: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((hidden - expected).norm() > tolerance * expected.norm())


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    """Leave out the experts, which mix no tokens but round by how all are routed, and flex, which would compile."""
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".experts") or type(module).__name__.endswith("Experts"):
                for part in module if isinstance(module, nn.ModuleList) else [module]:  # transformers 4 has a list
                    stack.enter_context(part.register_forward_hook(_zeros))
        if model.config._attn_implementation == "flex_attention":
            model.set_attn_implementation("eager")
            stack.callback(model.set_attn_implementation, "flex_attention")
        yield


def _zeros(module: Any, args: Any, output: Any) -> Tensor | None:
    return torch.zeros_like(output) if isinstance(output, Tensor) else None
