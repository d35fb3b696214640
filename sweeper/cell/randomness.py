"""Observing the randomness that the checked steps hide, since they have dropout off."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from sweeper.cell.loop import Loop
from sweeper.kernels import noise
from sweeper.kernels.generators import Generators
from sweeper.kernels.shards import Shard
from sweeper.models.dropout import FOUND_RATES, Rate, rates_of, switched_off, without_dropout
from sweeper.models.edits import shared_objects
from sweeper.models.held_numbers import Held, held_floats
from sweeper.records import Example, Steps, files
from sweeper.records.results import DropoutSamples, Randomness
from sweeper.workloads.applied import backward_on_this_thread

SAMPLES = 16
SAMPLE_TOKENS = 64
VALUES_PER_TENSOR = 1024
SMALLEST_RATE = 1e-3  # of those that are searched for; epsilons are below it
STILL_DRAWS = "_sweeper_still_draws"  # an attribute of the model

T = TypeVar("T")


def watched(step: Callable[..., T], loop: Loop, examples: list[Any], *args: Any) -> T:
    """Take a step that has dropout off. If the user's code draws all the same, look for its rates and take it again."""
    applied = loop.applied
    notes = vars(loop.model)
    is_users = applied.setup.runs_user_code or not applied.causal_lm
    if not (is_users and loop.weights and loop.model_examples(examples)) or notes.get(STILL_DRAWS):
        return step(loop, examples, *args)

    def run() -> tuple[T, bool]:
        before = Generators(applied.device)
        result = step(loop, examples, *args)
        return result, any(loop.gather(Generators(applied.device) != before))

    result, drew = run()
    if not drew:
        return result
    with without_dropout(loop.model), torch.compiler.set_stance("force_eager"):
        found = _find_rates(loop, _short_example(loop, examples))
    notes[FOUND_RATES] = notes.get(FOUND_RATES, []) + found
    again, notes[STILL_DRAWS] = run()  # the first pass at a new shape may draw numbers only to tune a kernel
    return again if found else result


def _find_rates(loop: Loop, example: Any) -> list[Rate]:
    """The rates that no name gives away, such as one in a closure: the numbers without which nothing is drawn."""
    applied = loop.applied
    run = partial(_Pass, loop, example, 0)
    drawing = run()
    if not drawing.draws:
        return []
    alike: dict[tuple[str, float], list[Held]] = defaultdict(list)
    for held in held_floats([applied.model, applied.task, *shared_objects(applied.model)]):
        if SMALLEST_RATE <= held.value < 1:
            alike[held.name, held.value].append(held)
    found: list[Rate] = []
    for (_, value), places in alike.items():
        tried = []
        for off in sorted((0.0, 1.0), key=lambda end: abs(end - value)):
            rates = [Rate(held, off) for held in places]
            with suppress(Exception), switched_off(rates):  # a number that is no rate can break the model in any way
                quieter = run()
                if quieter.states != drawing.states:
                    tried.append((int(quieter.gradient.nan_to_num().count_nonzero()), rates))
        # Dropping everything draws nothing either, but leaves less of a gradient.
        found += max(tried, key=lambda each: each[0])[1] if tried else []
    with switched_off(found):
        return [] if run().draws else found


def _short_example(loop: Loop, examples: list[Any]) -> Any:
    example = min(loop.model_examples(examples), key=len)
    return Example.all_labelled(example.ids[:SAMPLE_TOKENS]) if loop.applied.causal_lm else example


def observe(loop: Loop, steps: Steps, seed: int) -> Randomness:
    """Run one short example with dropout off and on, and record when the model draws random numbers."""
    applied = loop.applied
    example = _short_example(loop, steps.later)
    run = partial(_Pass, loop, example)
    rates = rates_of(loop.model)
    found = Randomness({rate.label: rate.probability for rate in rates})
    with without_dropout(loop.model):
        # The first pass at a new shape may draw numbers only to tune a kernel.
        plain = run(seed)
        if plain.draws and run(seed).draws:
            found.undisabled = _drawing_module(loop, example)
        elif vars(loop.model).get(STILL_DRAWS):
            found.undisabled = "a checked step"
    if not rates or not (first := run(seed)).draws:
        return found
    found.drops = True
    found.in_backward = first.draws_in_backward and run(seed).draws_in_backward
    if applied.setup.precision.exact:
        found.samples = _statistics(plain, [run(seed + offset) for offset in range(SAMPLES)])
        found.draws = _digest(first.states)
        if applied.setup.runs_user_code:
            _try_each_rate(loop, found, partial(run, seed), steps.check)
    return found


def _try_each_rate(loop: Loop, found: Randomness, run: Callable[[], "_Pass"], step: list[Any]) -> None:
    """Record what is drawn without each rate, and which of those that the short example never meets act in a step."""
    applied = loop.applied
    by_label = defaultdict(list)
    for rate in rates_of(loop.model):
        by_label[rate.label].append(rate)
    for label, rates in by_label.items():
        with switched_off(rates):
            found.draws_without[label] = _digest(run().states)

    def acts(labels: list[str]) -> bool:
        others = [rate for label, rates in by_label.items() if label not in labels for rate in rates]
        with switched_off(others), torch.compiler.set_stance("force_eager"):
            before = Generators(applied.device)
            for batch in applied.split(loop.model_examples(step), fill=True):
                loop.model_loss(batch)
            return Generators(applied.device) != before

    idle = [label for label, draws in found.draws_without.items() if draws == found.draws]
    if idle and not found.undisabled and acts(idle):
        found.unsampled = [label for label in idle if acts([label])]


def _digest(states: Generators) -> str:
    """A digest of torch's generators alone, which are the ones that a pass seeds."""
    return files.digest([state.hex() for state in states.of_torch])


class _Pass:
    """One forward and backward pass on this process alone, with a strided sample of its gradient."""

    def __init__(self, loop: Loop, example: Any, seed: int) -> None:
        device = loop.applied.device
        loop.discard()
        torch.manual_seed(seed)
        start = Generators(device)
        loss = loop.model_loss([example])
        middle = Generators(device)
        if loss.share.requires_grad:
            with backward_on_this_thread():
                loss.share.backward()
        loop.finish_gradients()
        end = Generators(device)
        self.states = end
        self.draws = start != end
        self.draws_in_backward = middle != end
        self.losses = (loss.share if loss.terms is None else loss.terms).detach().cpu().double().flatten()
        weights = loop.original_weights()
        gradients = loop.gradients()
        parts = [_strided(gradients.get(name), weights[name]) for name in sorted(weights)]
        self.gradient = torch.cat(parts).cpu().double()
        loop.discard()


def _statistics(plain: _Pass, passes: list[_Pass]) -> DropoutSamples:
    scale = plain.gradient.norm().item() or 1
    deviations = (torch.stack([each.gradient for each in passes]) - plain.gradient).nan_to_num(0, 0, 0) / scale
    columns = (
        _projected(torch.stack([each.losses for each in passes]) - plain.losses),
        _projected(deviations),
        deviations @ plain.gradient / scale,
        (deviations[::2] - deviations[1::2]).norm(dim=1),
    )
    return DropoutSamples(*(column.nan_to_num(0, 0, 0).tolist() for column in columns))


def _projected(rows: Tensor) -> Tensor:
    return rows @ noise.normal("dropout", rows.shape[1:], 1.0, rows.device).double()


def _strided(gradient: Tensor | None, weight: Tensor) -> Tensor:
    values = Shard.of(weight if gradient is None else gradient).strided(weight.numel() // VALUES_PER_TENSOR | 1)
    return torch.zeros_like(values) if gradient is None else values


def _drawing_module(loop: Loop, example: Any) -> str:
    """The first innermost module whose forward pass draws random numbers."""
    applied = loop.applied
    drawing = []
    states = {}

    def before(name: str, *_: object) -> None:
        states[name] = Generators(applied.device)

    def after(name: str, module: Any, *_: object) -> None:
        if states[name] != Generators(applied.device):
            drawing.append(f"{type(module).__name__} '{name}'" if name else "the model")

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, module in applied.model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(before, name), prepend=True))
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        loop.model_loss([example])
    return next(iter(drawing), "the training step")
