"""The setup that is likely to win, and what each of its neighbours is likely to gain and to cost.

The constants are rough estimates for an H100. They decide only what is tried: a timing decides what is kept.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from sweeper.errors import Unsupported
from sweeper.kernels import CUDNN_SHORTEST
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.compile import COMPILE_S
from sweeper.options.precision import Dtype
from sweeper.options.prefix import PrefixMode
from sweeper.options.setup import Setup
from sweeper.records import Choice
from sweeper.records.trainings import Trial
from sweeper.search import any_module
from sweeper.search.job import JobFacts
from sweeper.search.search import FEWEST, Neighbour
from sweeper.shadow.room import KEPT_SHARE, LEAST_BUDGET, kept_tokens

BUDGETS = (1024, 1536, 2048, 3072, 4096, 6144, 8192, 12_288, 16_384, 32_768, 49_152)
CPU_BUDGET, LEAST_GPU_BUDGET = 2048, 8192  # where memory allows; larger micro-batches gain next to nothing
MATMUL_EFFICIENCY = 0.7  # of a busy GPU's step, against a large matmul
RECOMPUTING = 1.45  # times a step's time, with every layer checkpointed
UNFUSED = {True: 1.35, False: 1.0}  # the same without our fusions, by whether it is on a GPU
HOST_S_PER_LAYER = 0.01  # that Python needs for one of the script's micro-batches, forward and backward
ATTENTION_SLOWNESS = 2.5  # per FLOP, against a matmul
ATTENTION_TILE = 128  # flash attention computes a shorter example as one of this length
GAINS = {"cudnn": 0.35, "triton": 0.5, "budget": 0.06, "compile": 0.15, "lesser form": 0.15}
BUILD_S, CHECK_S, GRAPHS_S = 3, 6, 4  # for a model of 32 layers
CAPTURED_STEPS = 30  # all captures of CUDA graphs together take about as long as so many eager steps
DEQUANTISING_TOKENS = 140  # dequantising a layer for a pass takes as long as computing so many tokens
MICRO_BATCH_TOKENS = 250  # one more micro-batch costs as much as so many tokens
STEP_SPREAD = 1.2  # a budget should hold steps that are this much larger than those so far
LEAST_GAIN = 0.03
MAY_BE_AS_FAST = 1.5  # below this estimated gain, the script itself is timed
CURIOSITY = 0.01  # of the rest of the run: what a measured gain is worth, over an estimated one


def first_options(given: Choice, job: JobFacts) -> Choice:
    """Nearly every search ends at packing, all fusions, and Liger where our kernels do not fit the layers."""
    wanted = ["batching=packed", "fusion=triton" if job.context.on_gpu else "fusion=all"]
    if job.suits_liger:
        wanted.append("kernels=liger")
    if job.generates and _is_open(Neighbour(given.with_named("generation=graphs"), gain=1, cost_s=0), given, job):
        wanted.append("generation=graphs")
    return given.with_named(*(word for word in wanted if word.partition("=")[0] not in job.pinned))


def with_shared_prefixes(choice: Choice, job: JobFacts) -> Choice:
    """The choice with them, if the steps so far have enough to share, and they can run."""
    prefix = choice.setup.prefix
    if not prefix.is_worth_sharing(job.prefix_gain, job.has_dropout):
        return choice
    shared = choice.with_named("prefix=shared").with_option("prefix", replace(prefix, mode=PrefixMode.shared))
    return shared if _is_open(Neighbour(shared, gain=1, cost_s=0), choice, job) else choice


def with_graphs(choice: Choice, job: JobFacts) -> Choice:
    """The choice with them, if its micro-batches are too small to keep the GPU busy, and they can run."""
    replayed = choice.with_named("graphs=cuda")
    is_small = job.is_of_text and _micro_batch(choice.setup, job) < job.busy_tokens
    return replayed if is_small and _is_open(Neighbour(replayed, gain=1, cost_s=0), choice, job) else choice


def sized(choice: Choice, job: JobFacts) -> Choice:
    """The choice with the budget and the checkpointing that suit the free memory."""
    wanted = _busy_budget(choice.setup, job) if job.context.on_gpu else CPU_BUDGET
    budget = next((size for size in BUDGETS if size >= wanted), BUDGETS[-1])
    if "budget" in job.pinned:
        budget = choice.setup.budget_tokens
    if job.copies_bytes and _keepable(choice.setup, budget, job) < budget:
        choice = choice.with_option("precision", replace(choice.setup.precision, copies=False))
    if "budget" not in job.pinned and job.room.rebatches:
        fitting = [size for size in BUDGETS if size <= budget and _keepable(choice.setup, size, job) >= 0]
        if _keepable(choice.setup, budget, job) < budget:
            budget = min(reversed(fitting), key=partial(_cost_per_token, choice.setup, job), default=LEAST_BUDGET)
    return _with_dequantised_layers(_with_budget(choice, budget, job), job)


def _busy_budget(setup: Setup, job: JobFacts) -> float:
    """Merged batches cannot be divided evenly, and the host takes as long over a small rest as over a full group."""
    busy = max(LEAST_GPU_BUDGET, 1.5 * job.busy_tokens)
    if job.room.rebatches or not job.merges:
        return busy
    return min(2 * busy, max(busy, 1.5 * _computed_tokens(setup, job)))


def _cost_per_token(setup: Setup, job: JobFacts, budget: int) -> float:
    """The relative cost of a token under a budget that memory is short for.

    A smaller one recomputes less, and takes more micro-batches.
    """
    tokens = STEP_SPREAD * _computed_tokens(setup, job)
    micro_batch = tokens / math.ceil(tokens / budget)
    recomputed = max(0, 1 - _keepable(setup, budget, job) / micro_batch)
    return (1 + (RECOMPUTING - 1) * recomputed) * (1 + MICRO_BATCH_TOKENS / micro_batch)


def _with_dequantised_layers(choice: Choice, job: JobFacts) -> Choice:
    """The choice with as many dequantised layers as fit beside a full micro-batch, if that should gain enough."""
    setup = choice.setup
    room = job.room
    if "fusion" in job.pinned or not (setup.fusion.triton and room.has_fused_layers and room.quantized_weights):
        return choice
    tokens = max(setup.budget_tokens, job.unsplittable)
    forms = (replace(setup.fusion, dequantised=count) for count in range(job.context.model.layers, 0, -1))
    fusion = next((each for each in forms if _keepable(replace(setup, fusion=each), tokens, job) >= tokens), None)
    if not fusion or setup.precision.keeps_wide_weights:
        return choice
    gain = DEQUANTISING_TOKENS / _micro_batch(setup, job) * fusion.dequantised / job.context.model.layers
    if gain < LEAST_GAIN:
        return choice
    choice = choice.with_option("fusion", fusion)
    return _with_budget(choice, setup.budget_tokens, job)


def neighbours(job: JobFacts, leader: Trial, step_s: float, steps_left: int) -> list[Neighbour]:
    if not leader.choice:
        return []
    others = (
        _other_options(job, leader, step_s) if job.is_of_text else any_module.neighbours(leader.choice, job, step_s)
    )
    found = [each for each in others if _is_open(each, leader.choice, job)]
    as_written_s = step_s * estimated_gain(job, leader, step_s)
    if _script_fits(job):
        cost_s = (FEWEST + 1) * (as_written_s - step_s) + COMPILE_S * job.compiles
        may_win = as_written_s < MAY_BE_AS_FAST * step_s
        gain = 1 - as_written_s / (MAY_BE_AS_FAST * step_s) if may_win else 0
        # Last, so that it is the final leader that has to beat it.
        if all(each.gain * step_s * steps_left <= each.cost_s for each in found):
            return [Neighbour(None, gain + CURIOSITY, cost_s, is_leaner=True)]
        found.append(Neighbour(None, CURIOSITY, cost_s, is_leaner=True))
    return found


def estimated_gain(job: JobFacts, leader: Trial, step_s: float) -> float:
    """Estimate the leader's gain on the script. Steps that ran as written bound it, though still warming up."""
    if not (leader.choice and job.is_of_text):
        return 1
    mean_tokens = fmean(job.padded_tokens)
    steps = zip(job.script_steps_s, job.padded_tokens, strict=False)
    bounds = [seconds * max(1, mean_tokens / tokens) / step_s for seconds, tokens in steps]
    gain = _gain_by_work(job, leader, step_s)
    if "precision" not in leader.left_out:
        gain /= gain_of_precision(job, step_s, job.script_flops_per_s)
    return min([gain, *bounds])


def _gain_by_work(job: JobFacts, leader: Trial, step_s: float) -> float:
    """The gain from the padding, recomputation, kernels and launches that the leader saves."""
    assert leader.choice
    setup = leader.choice.setup
    ratio = 1.0
    if setup.fusion.of_loss_or_lora and not job.compiles:
        ratio *= UNFUSED[job.context.on_gpu]
    if job.checkpoints and "checkpointing" not in leader.left_out:
        micro_batch = _micro_batch(setup, job)
        ratio *= 1 + (RECOMPUTING - 1) * kept_tokens(setup, micro_batch) / micro_batch
    padding = sum(job.padded_tokens) / sum(job.step_tokens) if "batching" not in leader.left_out else 1
    if setup.prefix.active and "prefix" not in leader.left_out:
        ratio *= job.prefix_gain
    if not job.room.rebatches and "fusion" in leader.left_out:  # the head still takes every position, as written
        head = _head_share(job)
        return 1 / (head + (1 - head) / (ratio * padding))
    if not job.context.on_gpu:
        return ratio * padding
    waiting_s = job.accumulation * job.context.model.layers * HOST_S_PER_LAYER * (RECOMPUTING if job.checkpoints else 1)
    if not (job.fills_budget or setup.graphs.active):  # then the leader launches about as many kernels as the script
        waiting_s = 0
    return max(ratio * padding * min(step_s, _device_s(setup, job)), waiting_s, step_s) / step_s


def gain_of_precision(job: JobFacts, step_s: float, flops_per_s: float) -> float:
    """Estimate the gain of a precision whose matmuls have this rate. The rest of the step is taken to stay as it is."""
    matmuls_s = min(step_s, job.flops_per_token * fmean(job.step_tokens) / job.flops_per_s)
    return step_s / (step_s - matmuls_s + matmuls_s * job.flops_per_s / flops_per_s)


def _other_options(job: JobFacts, leader: Trial, step_s: float) -> Iterator[Neighbour]:
    assert leader.choice
    choice = leader.choice
    setup = leader.choice.setup
    depth = job.context.model.layers / 32
    capturing_s = GRAPHS_S * depth + CAPTURED_STEPS * min(step_s, 0.4 * depth)
    built_s = BUILD_S * depth + (capturing_s if setup.graphs.active else 0)  # another setup has graphs of its own
    checked_s = built_s + CHECK_S * depth
    for group in ("attention", "fusion"):  # in one order, so that all ranks break a tie alike
        if group in leader.left_out and not leader.left_out[group].endswith(" only)"):
            for form in setup.options[group].lesser_forms():
                yield Neighbour(choice.with_option(group, form), GAINS["lesser form"], checked_s)
    if not setup.prefix.active and (shared := with_shared_prefixes(choice, job)) is not choice:
        yield Neighbour(shared, 1 - 1 / job.prefix_gain, checked_s)
    if not job.context.on_gpu:
        return

    may_wait = not setup.graphs.active and _micro_batch(setup, job) < 2 * job.busy_tokens
    waiting = max(0, 1 - _device_s(setup, job) / step_s) if may_wait else 0
    if not setup.graphs.active:
        yield Neighbour(choice.with_named("graphs=cuda"), waiting, built_s + capturing_s)
    long_share, short_share = _attention_shares(job)
    yield Neighbour(choice.with_named("attention=cudnn"), GAINS["cudnn"] * long_share * (1 - waiting), checked_s)
    yield Neighbour(choice.with_named("attention=triton"), GAINS["triton"] * short_share, checked_s + GRAPHS_S)
    larger = next((size for size in BUDGETS if size >= 2 * setup.budget_tokens), None)
    is_split = job.room.rebatches and _computed_tokens(setup, job) > setup.budget_tokens
    if larger and is_split and (job.context.model.experts or waiting) and _keepable(setup, larger, job) >= 0:
        yield Neighbour(_with_budget(choice, larger, job), max(GAINS["budget"], waiting / 2), built_s)
    if not (job.room.has_fused_layers or setup.kernels.liger or setup.graphs.active):
        compiled = choice.with_named("compile=layers", "fusion=all")
        yield Neighbour(compiled, GAINS["compile"], checked_s + COMPILE_S)


def _is_open(neighbour: Neighbour, leader: Choice, job: JobFacts) -> bool:
    """Whether it can run here, keeps what the user has chosen, and may gain enough to be kept."""
    assert neighbour.choice
    setup = neighbour.choice.setup
    if any(setup.options[group] != leader.setup.options[group] for group in job.pinned) or neighbour.gain < LEAST_GAIN:
        return False
    try:
        setup.require_support(replace(job.context, setup=setup, longest=max(job.lengths, default=0)))
    except Unsupported:
        return False
    return True


def _with_budget(choice: Choice, budget: int, job: JobFacts) -> Choice:
    choice = choice.with_option("budget", Budget(budget))
    if "checkpointing" in job.pinned:
        return choice
    keepable = _keepable(choice.setup, max(budget, job.unsplittable), job)
    if keepable * job.context.model.layers < budget:
        return choice.with_named("checkpointing=full")
    choice = choice.with_named("checkpointing=partial")
    if keepable >= budget and job.room.rebatches:
        return choice
    keepable = min(keepable, max(BUDGETS[-1], 4 * job.unsplittable))  # no batch is likely to have more
    threshold = int(2 ** (int(math.log2(keepable) * 4) / 4))  # so that a little more or less memory changes nothing
    return choice.with_option("checkpointing", Checkpointing(CheckpointMode.partial, threshold))


def _keepable(setup: Setup, batch_tokens: int, job: JobFacts) -> int:
    has_copies = setup.precision.copies and setup.precision.dtype is not Dtype.fp32
    room = replace(job.room, spare_bytes=job.room.spare_bytes - job.copies_bytes * has_copies)
    tokens = batch_tokens if room.rebatches else job.unsplittable
    return math.floor(KEPT_SHARE[room.can_run_again] * room.keepable_tokens(setup, tokens))


def _script_fits(job: JobFacts) -> bool:
    if not job.is_of_text:  # then no setup has saved memory
        return True
    mode = CheckpointMode.full if job.checkpoints else CheckpointMode.none
    setup = Setup(job.precision, checkpointing=Checkpointing(mode))
    batch_tokens = 2 * max(job.padded_tokens) // job.accumulation
    return replace(job.room, rebatches=False).keepable_tokens(setup, batch_tokens) >= kept_tokens(setup, batch_tokens)


def _micro_batch(setup: Setup, job: JobFacts) -> int:
    """The tokens of the mean one."""
    tokens = _computed_tokens(setup, job)
    count = math.ceil(tokens / setup.budget_tokens) if job.fills_budget else job.accumulation
    return max(1, round(tokens / count))


def _computed_tokens(setup: Setup, job: JobFacts) -> float:
    """The tokens that the setup computes in the mean step."""
    return fmean(job.step_tokens) / (job.prefix_gain if setup.prefix.active else 1)


def _device_s(setup: Setup, job: JobFacts) -> float:
    """The time that the mean step would take a device that never waited for the host."""
    flops = job.flops_per_token * _computed_tokens(setup, job) / (1 - sum(_attention_shares(job)))
    return flops / job.flops_per_s / MATMUL_EFFICIENCY


def _head_share(job: JobFacts) -> float:
    """The output layer's share of the FLOPs, at the least: its forward pass, and the gradient of its input."""
    model = job.context.model
    has_head = bool(job.attention_flops)  # they are counted only for a model with one
    return min(1, 4 * model.vocabulary * model.hidden / job.flops_per_token) if has_head else 0


def _attention_shares(job: JobFacts) -> tuple[float, float]:
    """The shares of a step's time in attention: on examples that cuDNN takes, and on those of a tile or two."""

    def cost(length: int) -> float:
        return ATTENTION_SLOWNESS * job.attention_flops * length * max(length, 2 * ATTENTION_TILE) / 2

    total = sum(map(cost, job.lengths)) + job.flops_per_token * sum(job.lengths)
    long = sum(cost(length) for length in job.lengths if length >= CUDNN_SHORTEST)
    short = sum(cost(length) for length in job.lengths if length <= 4 * ATTENTION_TILE)
    return long / max(1, total), short / max(1, total)
