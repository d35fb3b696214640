"""Each way in which code can hold a number is found, and the number can be replaced there."""

from functools import partial
from types import MethodType, SimpleNamespace

import pytest
from torch import nn

from sweeper.models.held_numbers import held_floats

RATE = 0.25


def closure(rate):
    return lambda: rate


class Settings:
    rate = 0.25

    def __call__(self):
        return self.rate


def attribute():
    (settings := Settings()).rate = 0.25
    return settings


HOLDERS = {
    "closure": lambda: closure(0.25),
    "nested closure": lambda: (lambda inner: lambda: inner())(closure(0.25)),
    "default": lambda: lambda other=1, rate=0.25: rate,
    "keyword default": lambda: lambda *, rate=0.25: rate,
    "global": lambda: lambda: RATE,
    "partial": lambda: partial(float, 0.25),
    "partial's keyword": lambda: partial(lambda rate: rate, rate=0.25),
    "dict": lambda: (lambda settings: lambda: settings["rate"])({"rate": 0.25}),
    "list": lambda: (lambda rates: lambda: rates[0])([0.25]),
    "tuple": lambda: (lambda functions: lambda: functions[0]())((closure(0.25),)),
    "method": lambda: MethodType(lambda self: self.rate, SimpleNamespace(rate=0.25)),
    "attribute": attribute,
    "class attribute": Settings,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_number_is_found_and_replaced(name):
    model = nn.Sequential(nn.Identity())
    model[0].forward = read = HOLDERS[name]()
    found = [held for held in held_floats([model]) if held.value == 0.25]
    for value in (0.0, 0.25):
        for held in found:
            held.put(value)
        assert read() == value
