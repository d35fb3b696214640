"""The keys and values that a training pass returns by default. Few scripts read them, so a shadow leaves them out."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers import Cache, DynamicCache
from transformers.utils import ModelOutput

NAMES = ("cache", "past_key_values", "cache_params")  # of that output, in different versions and families


class LateCache(DynamicCache):
    """It has no attributes. The first use of one turns it into the cache among the outputs that `compute` returns."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("to", "detach", "device", "shape"):  # what libraries ask of any output
            raise AttributeError(name)
        self._become_real()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_real()
        return self.__reduce_ex__(protocol)

    def _become_real(self) -> None:
        real = _cache_among(self._compute())
        self.__class__ = type(real)
        self.__dict__ = vars(real)


def with_cache(outputs: Any, cache: LateCache) -> Any:
    """A backbone's outputs with this in its place. A script may count them by their places."""
    if _cache_among(outputs) is not None:  # it was given one, as in prefix tuning
        return outputs
    if not isinstance(outputs, ModelOutput):
        return outputs[0], cache, *outputs[1:]
    name = next((field.name for field in fields(outputs) if field.name in NAMES), None)
    return type(outputs)(**outputs, **{name: cache}) if name else outputs


def _cache_among(outputs: Any) -> Any:
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return next((each for each in values if isinstance(each, Cache)), None)
