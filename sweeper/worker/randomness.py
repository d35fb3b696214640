"""Switching dropout off for the checked steps, and observing what that hides from them."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sweeper.kernels import noise
from sweeper.kernels.shards import Shard
from sweeper.models.edits import shared_objects
from sweeper.records import Example, Steps, files
from sweeper.records.results import DropoutSamples, Randomness
from sweeper.worker.held_numbers import Held, held_floats
from sweeper.worker.training import Training
from sweeper.workloads.applied import backward_on_this_thread

RATE_WORDS = ("drop", "jitter", "stochasticdepth")  # in an attribute's name, or in the class name of one called `p`
PER_ELEMENT_WORDS = ("dropout", "pdrop", "jitter")
SAMPLES = 16
SAMPLE_TOKENS = 64
VALUES_PER_TENSOR = 1024
SMALLEST_RATE = 1e-3  # of those that are searched for; epsilons are below it
FOUND_RATES, STILL_DRAWS = "_sweeper_found_rates", "_sweeper_still_draws"  # attributes of the model

T = TypeVar("T")


class Rate(NamedTuple):
    held: Held
    off: float = 0.0  # 1 for the probability of keeping

    @property
    def label(self) -> str:
        return f"{self.held.name}={self.held.value:g}"

    @property
    def probability(self) -> float:
        return round(abs(self.held.value - self.off), 12)


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Set every dropout rate to zero. `eval()` would do more than that: some layers take another path under it."""
    with _switched_off(_rates(model)):
        yield


@contextmanager
def _switched_off(rates: list[Rate]) -> Iterator[None]:
    with ExitStack() as stack:
        for held, off in rates:
            held.put(off)
            stack.callback(held.put, held.value)
        yield


def coarse_dropout(model: Any) -> str | None:
    """The name of a rate that drops more than single elements, as stochastic depth does: a whole row, or a layer."""
    names = (rate.held.name for rate in _rates(model))
    return next((name for name in names if not any(word in name.lower() for word in PER_ELEMENT_WORDS)), None)


def watched(step: Callable[..., T], training: Training, examples: list[Any], *args: Any) -> T:
    """Take a step that has dropout off. If the user's code draws all the same, look for its rates and take it again."""
    applied, notes = training.applied, vars(training.applied.model)
    is_users = applied.setup.runs_user_code or not applied.causal_lm
    if not (is_users and training.weights) or notes.get(STILL_DRAWS):
        return step(training, examples, *args)

    def run() -> tuple[T, bool]:
        before = generator_states(applied.device)
        result = step(training, examples, *args)
        return result, any(training.gather(generator_states(applied.device) != before))

    result, drew = run()
    if not drew:
        return result
    with without_dropout(applied.model), torch.compiler.set_stance("force_eager"):
        found = _find_rates(training, _short_example(training, examples))
    notes[FOUND_RATES] = notes.get(FOUND_RATES, []) + found
    again, notes[STILL_DRAWS] = run()  # the first pass at a new shape may draw numbers only to tune a kernel
    return again if found else result


def _find_rates(training: Training, example: Any) -> list[Rate]:
    """The rates that no name gives away, such as one in a closure: the numbers without which nothing is drawn."""
    applied, run = training.applied, partial(_Pass, training, example, 0)
    if not (drawing := run()).draws:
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
            with suppress(Exception), _switched_off(rates):  # a number that is no rate can break the model in any way
                if (quieter := run()).states != drawing.states:
                    tried.append((int(quieter.gradient.nan_to_num().count_nonzero()), rates))
        # Dropping everything draws nothing either, but leaves less of a gradient.
        found += max(tried, key=lambda each: each[0])[1] if tried else []
    with _switched_off(found):
        return [] if run().draws else found


def _short_example(training: Training, examples: list[Any]) -> Any:
    example = min(examples, key=len)
    return Example.all_labelled(example.ids[:SAMPLE_TOKENS]) if training.applied.causal_lm else example


def observe(training: Training, steps: Steps, seed: int) -> Randomness:
    """Run one short example with dropout off and on, and record when the model draws random numbers."""
    applied, example = training.applied, _short_example(training, steps.later)
    run = partial(_Pass, training, example)
    rates = _rates(applied.model)
    found = Randomness({rate.label: rate.probability for rate in rates})
    with without_dropout(applied.model):
        # The first pass at a new shape may draw numbers only to tune a kernel.
        if (plain := run(seed)).draws and run(seed).draws:
            found.undisabled = _drawing_module(training, example)
        elif vars(applied.model).get(STILL_DRAWS):
            found.undisabled = "a checked step"
    if not rates or not (first := run(seed)).draws:
        return found
    found.drops = True
    found.in_backward = first.draws_in_backward and run(seed).draws_in_backward
    if applied.setup.precision.exact:
        found.samples = _statistics(plain, [run(seed + offset) for offset in range(SAMPLES)])
        found.draws = _digest(first.states)
        if applied.setup.runs_user_code:
            _try_each_rate(training, found, partial(run, seed), steps.check)
    return found


def _try_each_rate(training: Training, found: Randomness, run: Callable[[], "_Pass"], step: list[Any]) -> None:
    """Record what is drawn without each rate, and which of those that the short example never meets act in a step."""
    applied, by_label = training.applied, defaultdict(list)
    for rate in _rates(applied.model):
        by_label[rate.label].append(rate)
    for label, rates in by_label.items():
        with _switched_off(rates):
            found.draws_without[label] = _digest(run().states)

    def acts(labels: list[str]) -> bool:
        others = [rate for label, rates in by_label.items() if label not in labels for rate in rates]
        with _switched_off(others), torch.compiler.set_stance("force_eager"):
            before = generator_states(applied.device)
            for batch in applied.split(step, fill=True):
                applied.loss(batch, 1)
            return generator_states(applied.device) != before

    idle = [label for label, draws in found.draws_without.items() if draws == found.draws]
    if idle and not found.undisabled and acts(idle):
        found.unsampled = [label for label in idle if acts([label])]


def _digest(states: tuple[object, ...]) -> str:
    """Of torch's generators alone, which are the ones that a pass seeds."""
    return files.digest([state.hex() for state in states[:-3] if isinstance(state, bytes)])


class _Pass:
    """One forward and backward pass on this process alone, with a strided sample of its gradient."""

    def __init__(self, training: Training, example: Any, seed: int) -> None:
        device = training.applied.device
        training.discard()
        torch.manual_seed(seed)
        start = generator_states(device)
        loss = training.applied.loss([example], example.labels, detailed=True)
        middle = generator_states(device)
        if loss.share.requires_grad:
            with backward_on_this_thread():
                loss.share.backward()
        training.finish_gradients()
        end = generator_states(device)
        self.states, self.draws, self.draws_in_backward = end, start != end, middle != end
        self.losses = (loss.share if loss.terms is None else loss.terms).detach().cpu().double().flatten()
        weights, gradients = training.original_weights(), training.gradients()
        parts = [_strided(gradients.get(name), weights[name]) for name in sorted(weights)]
        self.gradient = torch.cat(parts).cpu().double()
        training.discard()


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


def _drawing_module(training: Training, example: Any) -> str:
    """The first innermost module whose forward pass draws random numbers."""
    applied, drawing, states = training.applied, [], {}

    def before(name: str, *_: object) -> None:
        states[name] = generator_states(applied.device)

    def after(name: str, module: Any, *_: object) -> None:
        if states[name] != generator_states(applied.device):
            drawing.append(f"{type(module).__name__} '{name}'" if name else "the model")

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, module in applied.model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(before, name), prepend=True))
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        applied.loss([example], example.labels)
    return next(iter(drawing), "the training step")


def generator_states(device: torch.device) -> tuple[object, ...]:
    """The state of each random generator that a step on this device can draw from."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, numpy_key, *numpy_position = np.random.get_state()
    return *(state.numpy().tobytes() for state in states), bytes(numpy_key), numpy_position, random.getstate()  # type: ignore[arg-type]


def _rates(model: Any) -> list[Rate]:
    """Each dropout rate that is above zero: those that are named as one, and those that were found by trial."""
    configs = [model.config.get_text_config()] if hasattr(getattr(model, "config", None), "get_text_config") else []
    return vars(model).get(FOUND_RATES, []) + [
        Rate(Held(f"{type(owner).__name__}.{name}", value, partial(setattr, owner, name)))
        for owner in (*model.modules(), *configs)
        for name, value in vars(owner).items()
        if isinstance(value, float) and 0 < value <= 1 and _is_rate(owner, name)
    ]


def _is_rate(owner: Any, name: str) -> bool:
    names = [kind.__name__ for kind in type(owner).__mro__] if name == "p" else [name]
    return any(word in each.lower().replace("_", "") for each in names for word in RATE_WORDS)
