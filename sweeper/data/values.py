"""A cell's value as the type that its column calls for."""

import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.data.forms import is_blank
from sweeper.data.json_values import parse_cell
from sweeper.data.sources import Place


def as_text(place: Place, name: str, value: Any) -> str:
    if not isinstance(value, str):
        if is_blank(value):
            return ""
        # An answer of 42 is text in a CSV file, and a number in the same rows as JSON.
        if type(value) in (int, float):
            return str(value)
        raise place.error(f"`{name}` must be a string, but is {kind(value)}.")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError:
        raise place.error(f"`{name}` holds half of a surrogate pair, which is not a character.") from None
    # Saving a table changes the line ends inside its cells too, so no container keeps them apart.
    if "\r" in value:
        value = value.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", value)


def as_objects(place: Place, name: str, value: Any) -> list[dict[str, Any]]:
    items = [] if is_blank(value) else parse_cell(place, name, value) or []
    if not isinstance(items, list):
        raise place.error(f"`{name}` must be a list of objects, but is {kind(items)}.")
    for item in items:
        if not isinstance(item, dict | None):
            raise place.error(f"`{name}` must be a list of objects, but holds {kind(item)}.")
    return [item for item in items if item]


def as_integers(place: Place, name: str, value: Any) -> NDArray[np.int64]:
    items = [] if is_blank(value) else parse_cell(place, name, value) or []
    if not isinstance(items, list):
        raise place.error(f"`{name}` must be a list of whole numbers, but is {kind(items)}.")
    if set(map(type, items)) - {int}:
        for item in items:
            if not (type(item) is int or (type(item) is float and item.is_integer())):
                raise place.error(f"`{name}` must be a list of whole numbers, but holds {item!r:.40}.")
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        raise place.error(f"`{name}` holds a number too large to be a token id.") from None


def kind(value: Any) -> str:
    kinds = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}
    return (kinds | {int: "a number", float: "a number"}).get(type(value), f"of type {type(value).__name__}")
