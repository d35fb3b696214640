"""Checking the optimizer's step, and moving the weights alike in every cell before the later checked step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.cell.loop import Loop
from sweeper.cell.optimizers import make_optimizers
from sweeper.config import OptimizerKind
from sweeper.kernels import noise
from sweeper.kernels.shards import Shard, local
from sweeper.records import Result, Update

FLOOR = 0.1  # of a typical change, for tensors that hardly move
PERTURBATION = 0.02  # of each tensor's size: far more than the logic check can see, and far less than would harm
REPEAT_FACTORS = (-0.5, -4.0)  # powers of two, which round nothing
IDLE_LR = 1e-20  # moves no weight, and unlike zero can be divided by
# The dry run's gradients, as multiples of `optimizer.clip`: clipped ones, others, and some as small as Adam's epsilon.
DRY_RUN_NORMS = (1e-6, 1e-4, 0.5, 3.0, 0.1, 1.2, 30.0, 0.9) * 2
DRY_RUN_SHAPES = {"vector": (96,), "wide": (24, 200), "tall": (200, 24)}
DRY_RUN_LR = 0.1  # besides the workload's own: large enough for weight decay to show in fp32
LARGEST_UNIT = 1e3  # in place of a larger `optimizer.clip`, which only switches clipping off
OVER_THE_LIMIT = 4.0
CLIP_EPSILON = 1e-6  # which torch adds to the norm
PROJECTIONS = 16


def snapshot(loop: Loop) -> dict[str, torch.Tensor]:
    """An exact copy of the trainable weights that this rank holds. Those from a bf16 checkpoint need only 16 bits."""

    def copy(weight: torch.Tensor) -> torch.Tensor:
        narrow = weight.bfloat16()
        return narrow.to("cpu", copy=True) if (narrow == weight).all() else weight.to("cpu", torch.float32, copy=True)

    return {name: copy(weight) for name, weight in _held(loop.original_weights()).items()}


def _held(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: local(tensor) for name, tensor in tensors.items()}


@torch.no_grad()
def checked_update(loop: Loop, start: dict[str, torch.Tensor], factors: Sequence[float] = ()) -> Update | None:
    """Make the step's update, and compare it with that of a plain fp32 optimizer on the same gradient.

    Comparing with the reference's update would not work: Adam magnifies the gradient's rounding to a full step.
    Each of `factors` adds one more update, with the gradient multiplied by it.
    """
    norm = float(loop.clip())
    device = loop.applied.device
    gradients = _held(loop.gradients()) if loop.weights else {}
    # Most optimizers treat each tensor separately, so one at a time saves memory.
    groups = [list(gradients)] if loop.has_users_optimizer else [[name] for name in gradients]
    expected: dict[str, torch.Tensor] = {}
    for names in groups:
        plains = {name: start[name].to(device).to(loop.plain_dtype(name), copy=True).requires_grad_() for name in names}
        optimizers = loop.plain_optimizers(plains)
        if optimizers is None:
            break
        for name, plain in plains.items():
            plain.grad = gradients[name].to(device, plain.dtype, copy=True)
        _step_again(optimizers, {plain: plain.grad for plain in plains.values()}, (1, *factors))
        expected |= {name: plain.detach().cpu() for name, plain in plains.items()}
    own = {weight: weight.grad for weight in loop.weights.values()}
    loop.update()
    if math.isfinite(norm):
        _step_again(loop.optimizers, own, factors)
    loop.discard()
    del gradients, own
    if not expected or not math.isfinite(norm):
        return None  # the gradient check reports this more clearly

    squares = {}
    weights = _held(loop.original_weights())
    for name, on_host in expected.items():
        # A fused optimizer rounds both decay and step otherwise.
        rounding = (1 + 2 * len(factors)) * torch.finfo(on_host.dtype).eps
        plain = on_host.to(device, torch.float32)
        beyond_rounding = (weights[name].to(plain) - plain).abs() - rounding * plain.abs()
        gap = beyond_rounding.nan_to_num(1e9).clamp_min(0)
        change = plain - start[name].to(device)
        squares[name] = gap.norm().item() ** 2, change.norm().item() ** 2, plain.numel()
    by_rank = loop.gather(list(squares.values()))
    gaps, changes, roots_of_sizes = np.sqrt(np.sum(by_rank, axis=0)).T
    floors = FLOOR * np.linalg.norm(changes) / np.linalg.norm(roots_of_sizes) * roots_of_sizes
    errors = gaps / np.where((scales := np.maximum(changes, floors)) > 0, scales, 1)
    return Update(list(squares)[errors.argmax()], min(float(errors.max()), 1e9))


def check_further(loop: Loop, result: Result) -> None:
    """Check clipping and several updates on the model's own gradient, which the user's code may treat specially.

    Adam's first update is a sign step, whatever its moments. In fp32 nothing excuses an error, so the limit is tighter.
    """
    clipping = _clipping_error(loop)
    loop.reset_optimizers()
    repeated = checked_update(loop, snapshot(loop), REPEAT_FACTORS)
    result.update = max(filter(None, (result.update, repeated)), key=lambda update: update.error, default=None)
    if repeated and loop.applied.setup.precision.exact:
        result.own_run["clipping"] = clipping
        if loop.settings.kind is OptimizerKind.adamw and not loop.has_users_optimizer:  # others may round
            result.own_run[f"the change in {repeated.tensor}"] = repeated.error


@torch.no_grad()
def _clipping_error(loop: Loop) -> float:
    """Scale the gradient to above the limit, and see that clipping scales all of it back alike. Then undo both."""
    shards = list(map(Shard.of, loop.present_gradients().values()))
    gradients = [shard.values for shard in shards]

    def norms() -> list[float]:
        squares = (each.summed(torch.linalg.vector_norm(each.values, dtype=torch.float64) ** 2) for each in shards)
        return [math.sqrt(square) for square in squares]

    before = norms()
    limit = loop.settings.clip
    if not 0 < (whole := math.hypot(*before)) < math.inf or limit > LARGEST_UNIT:
        return 0.0
    for gradient in gradients:
        gradient.mul_(OVER_THE_LIMIT * limit / whole)
    loop.clip()
    for gradient in gradients:
        gradient.mul_(whole / limit + CLIP_EPSILON * whole / (OVER_THE_LIMIT * limit**2))
    return min(1e9, math.dist(norms(), before) / whole)


def _step_again(optimizers: list[Any], gradients: Mapping[Any, Any], factors: Sequence[float]) -> None:
    for factor in factors:
        for weight, gradient in gradients.items():
            weight.grad = None if gradient is None else gradient.mul_(factor)
        for optimizer in optimizers:
            optimizer.step()


def dry_run(loop: Loop) -> dict[str, list[float]]:
    """Run clipping and the optimizer on small seeded tensors, and summarise what each did.

    A patch can replace them for its whole process, the plain optimizer of `checked_update` included. So these results
    are compared with those of the reference, which runs no patch.
    """
    applied = loop.applied
    clip = loop.settings.clip
    unit = min(clip, LARGEST_UNIT)
    ranks = {min(2, max(1, weight.ndim)) for weight in loop.original_weights().values()}
    shapes = {name: torch.Size(shape) for name, shape in DRY_RUN_SHAPES.items() if len(shape) in ranks}
    sizes = [shape.numel() for shape in shapes.values()]
    table = torch.Size([1 + PROJECTIONS + len(DRY_RUN_NORMS), sum(sizes)])
    values = noise.normal("dry run", table, 1.0, applied.device).float()
    start = values[0]
    directions = values[1 : 1 + PROJECTIONS]
    gradients = values[1 + PROJECTIONS :]

    def shaped(flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(shape).clone() for part, shape in zip(flat.split(sizes), shapes.values(), strict=True)]

    def projected(tensors: list[Any]) -> torch.Tensor:  # no matmul, which TF32 would round
        return (directions * torch.cat([tensor.detach().flatten() for tensor in tensors])).sum(1)

    clipped = []
    changes = []
    for lr in (loop.settings.lr, DRY_RUN_LR):
        weights = [torch.nn.Parameter(part) for part in shaped(lr * start)]
        named = dict(zip(shapes, weights, strict=True))
        settings = replace(loop.settings, lr=lr)
        optimizers = make_optimizers(named, settings, applied.fused_optimizer)
        for norm, gradient in zip(DRY_RUN_NORMS, gradients, strict=True):
            for weight, part in zip(weights, shaped(gradient * (norm * unit / math.sqrt(len(start)))), strict=True):
                weight.grad = part
            torch.nn.utils.clip_grad_norm_(weights, clip)
            clipped.append(projected([weight.grad for weight in weights])[:1] / unit)
            for optimizer in optimizers:
                optimizer.step()
        changes.append(projected(weights) / lr - projected([start]))
    results = {"clipping": clipped, "the optimizer's update": changes}
    return {what: torch.cat(parts).nan_to_num(1e9, 1e9, 1e9).tolist() for what, parts in results.items()}


@torch.no_grad()
def perturb(loop: Loop, start: dict[str, torch.Tensor], seed: int) -> None:
    """Set the weights to the same noisy copy of `start` in every cell, since real updates differ between cells."""

    def write(weights: Mapping[str, torch.Tensor]) -> None:
        originals = loop.original_weights()
        for name, values in start.items():
            factors = perturbing_factors(name, originals[name], seed)
            loop.origins.write(weights, name, values.to(factors.device) * factors)

    if loop.applied.setup.runs_user_code:
        _as_optimizer_step(loop, write)
    else:
        write(loop.weights)


def perturbing_factors(name: str, weight: torch.Tensor, seed: int) -> torch.Tensor:
    """One factor near 1 for each element of the weight, the same in every cell."""
    return 1 + Shard.of(weight).normal(f"{seed}/later/{name}", PERTURBATION).float()


def displace(loop: Loop, factor: float) -> None:
    """Multiply every trainable weight by this factor."""
    _as_optimizer_step(loop, lambda weights: [weight.mul_(factor) for weight in weights.values()])


def _as_optimizer_step(loop: Loop, write: Callable[[Mapping[str, torch.Tensor]], object]) -> None:
    """Write the weights so that the user's code learns of it just as it learns of a real update, and no other way.

    The write leaves the version counters alone. An idle step then runs the optimizer's hooks, and may bump them.
    """
    data = {name: weight.data for name, weight in loop.weights.items()}
    loop.discard()
    write(data)
    for weight in loop.weights.values():
        weight.grad = torch.zeros_like(weight)
    for optimizer in loop.optimizers:
        rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = IDLE_LR
        optimizer.step()
        for group, lr in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = lr
    if loop.has_users_optimizer:  # a user's optimizer may move weights whatever its learning rate
        write(data)
    loop.discard()
