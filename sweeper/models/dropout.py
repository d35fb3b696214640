"""Finding a model's dropout rates, and switching them off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from sweeper.models.held_numbers import Held
from sweeper.models.traversal import modules_of

RATE_WORDS = ("drop", "jitter", "stochasticdepth")  # in an attribute's name, or in the class name of one called `p`
PER_ELEMENT_WORDS = ("dropout", "pdrop", "jitter")
FOUND_RATES = "_sweeper_found_rates"  # an attribute of a cell's model: the rates that were found by trial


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
    with switched_off(rates_of(model)):
        yield


@contextmanager
def switched_off(rates: list[Rate]) -> Iterator[None]:
    with ExitStack() as stack:
        for held, off in rates:
            held.put(off)
            stack.callback(held.put, held.value)
        yield


def coarse_dropout(model: Any) -> str | None:
    """The name of a rate that drops more than single elements, as stochastic depth does: a whole row, or a layer."""
    names = (rate.held.name for rate in rates_of(model))
    return next((name for name in names if not any(word in name.lower() for word in PER_ELEMENT_WORDS)), None)


def rates_of(model: Any) -> list[Rate]:
    """Each dropout rate that is above zero: those that are named as one, and those that were found by trial."""
    owners = list(model.modules())
    if hasattr(getattr(model, "config", None), "get_text_config"):
        owners.append(model.config.get_text_config())
    return vars(model).get(FOUND_RATES, []) + [
        Rate(Held(f"{type(owner).__name__}.{name}", value, partial(setattr, owner, name)))
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, float) and 0 < value <= 1 and is_rate(owner, name)
    ]


def has_dropout(model: Any) -> bool:
    """Whether a module holds a rate above zero. A config may hold rates that nothing uses."""
    values = ((module, *each) for module in modules_of(model) for each in vars(module).items())
    return any(isinstance(value, float) and value and is_rate(module, name) for module, name, value in values)


def idle_rates(model: Any) -> list[tuple[Any, str]]:
    """Each module and attribute that is named as a rate, and drops nothing now: it is zero, or its module evaluates."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in (int, float) and not (value and module.training) and is_rate(module, name)
    ]


def is_rate(owner: object, name: str) -> bool:
    """Whether this attribute is named as a dropout rate."""
    names = [kind.__name__ for kind in type(owner).__mro__] if name == "p" else [name]
    return any(word in each.lower().replace("_", "") for each in names for word in RATE_WORDS)
