"""Choosing among DDP, ZeRO and FSDP: for the reference, and as moves of the search."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from sweeper.errors import BadInput, Unsupported
from sweeper.options.parallel import Parallel, ReduceDtype, Strategy
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup
from sweeper.records import Choice, Move, Prepared, Request

REFERENCE_SHARE = 0.8  # of a device; the reference takes one example at a time, and so needs little besides its state
# From the least memory saved to the most.
LAYOUTS = (
    Parallel(Strategy.ddp),
    Parallel(Strategy.zero),
    Parallel(Strategy.fsdp),
    Parallel(Strategy.fsdp, offload=True),
)


def of_reference(request: Request, prepared: Prepared, asked: bool | None) -> Parallel:
    """The layout of the reference and the yardstick. `asked` is `shard_reference`.

    One process shares no code with the layouts that it judges, so it is kept for as long as it can hold the model.
    Where the device's memory is unknown, a sharded baseline is taken to say that it cannot.
    """
    ranks = max(choice.setup.parallel.processes for choice in (request.baseline, *request.candidates))
    if asked and ranks == 1:
        raise BadInput("shard_reference=true needs cells of several processes. Add parallel=fsdp parallel.processes=N.")
    alone = Parallel()
    sharded = Parallel(Strategy.fsdp, ranks)
    if asked is not None or ranks == 1:
        return sharded if asked else alone
    # In bf16, since the fp32 reference upcasts frozen weights on use, and has no more state than that.
    context = prepared.context(Setup(Precision(Dtype.bf16), parallel=sharded))
    memory_gb = prepared.machine.memory_gb
    if memory_gb:
        needed = alone.state_gb(context) > REFERENCE_SHARE * memory_gb
    else:
        needed = request.baseline.resolved(prepared).setup.parallel.shards
    try:
        sharded.require_support(context)
    except Unsupported:
        return alone
    return sharded if needed else alone


def on_given_devices(keys: dict[str, list[str]]) -> list[str]:
    """The overrides that start a search and its baseline on all the devices that `keys`, the typed ones, give it."""
    strategies = keys.get("parallel", ["auto"] if set(keys.get("parallel.processes", ())) - {"1"} else ["none"])
    if "none" in strategies:
        return []
    return [f"{key}=auto" for key in ("parallel", "baseline.parallel") if key not in keys]


def leaner(choice: Choice, prepared: Prepared, limit_gb: float | None, offload: bool) -> Iterator[Parallel]:
    """The layouts that hold less than this choice's, with or else without offload, for a leader that does not fit."""
    now = _resolved(choice, prepared)
    from_this = dropwhile(lambda each: (each.strategy, each.offload) != (now.strategy, now.offload), LAYOUTS)
    for layout in list(from_this)[1:]:
        if layout.offload is offload and _can_fit(layout := layout.replacing(now), choice, prepared, limit_gb):
            yield layout


def moves(choice: Choice, prepared: Prepared, limit_gb: float | None) -> Iterator[list[Move]]:
    """The search's moves to each other layout whose state can fit, and then to FSDP's cheaper exchanges."""
    now = _resolved(choice, prepared)
    if not now.active:
        return
    cheaper = [Parallel(Strategy.fsdp, reshard=False)]
    if choice.resolved(prepared).setup.precision.dtype is Dtype.bf16:
        cheaper += [Parallel(Strategy.fsdp, reshard=each, reduce_dtype=ReduceDtype.bf16) for each in (True, False)]
    for layout in (*LAYOUTS[:-1], *cheaper):  # offload is never faster
        layout = layout.replacing(now)
        if _can_fit(layout, choice, prepared, limit_gb):
            yield [Move(["parallel"], choice.with_option("parallel", layout))]


def _resolved(choice: Choice, prepared: Prepared) -> Parallel:
    return choice.resolved(prepared).setup.parallel


def _can_fit(layout: Parallel, choice: Choice, prepared: Prepared, limit_gb: float | None) -> bool:
    """Whether its weights, gradients and moments alone are within the limit. If not, no cell need show that."""
    setup = replace(choice.resolved(prepared).setup, parallel=layout)
    return not limit_gb or layout.state_gb(prepared.context(setup)) <= limit_gb
