"""Matches a row's columns to a form, such as prompt/completion, and converts their values to the types it needs."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from sweeper.data.files import Location
from sweeper.data.json_rows import TOO_DEEP, check_depth
from sweeper.errors import BadInput, unknown


class Form(NamedTuple):
    """A set of columns that makes an example. Both dicts map a column's purpose to its name in the data."""

    name: str
    required: dict[str, str]
    optional: dict[str, str]

    @property
    def columns(self) -> dict[str, str]:
        return self.required | self.optional

    @property
    def title(self) -> str:
        names = "/".join(self.required.values())
        return self.name if names == self.name else f"{self.name} ({names})"


# The first match is taken. `text` is last because it often repeats the other columns without marking the answer.
FORMS = (
    Form("token ids", {"input_ids": "input_ids"}, {"labels": "labels", "attention_mask": "attention_mask"}),
    Form("messages", {"messages": "messages"}, {"system": "system", "tools": "tools"}),
    Form("ShareGPT", {"messages": "conversations"}, {"system": "system", "tools": "tools"}),
    Form("prompt/completion", {"prompt": "prompt", "completion": "completion"}, {}),
    Form("Alpaca", {"instruction": "instruction", "output": "output"}, {"input": "input"}),
    Form("input/output", {"prompt": "input", "completion": "output"}, {}),
    Form("question/answer", {"prompt": "question", "completion": "answer"}, {}),
    Form("text", {"text": "text"}, {}),
)
JSON_TYPES = {bool: "a boolean", str: "a string", list: "a list", dict: "an object", int: "a number", float: "a number"}


class Forms:
    """The forms, renamed by `data.columns`. Naming a column rules out the forms that do not have it."""

    def __init__(self, columns: dict[str, str]) -> None:
        keys = {form.name: [*form.columns, *form.columns.values()] for form in FORMS}
        valid = dict.fromkeys(key for names in keys.values() for key in names)
        for key in columns:
            if key not in valid:
                raise unknown("key of data.columns", key, valid)
        self._forms = [_renamed(form, columns) for form in FORMS if set(columns) <= set(keys[form.name])]
        if not self._forms:
            choices = "; ".join(dict.fromkeys(" and ".join(form.required) for form in FORMS))
            raise BadInput(f"data.columns names {' and '.join(columns)}, which no form has together. Forms: {choices}.")
        self.names = {name for form in self._forms for name in form.columns.values()}
        self._last: tuple[list[str], list[Form]] = [], []

    def matching(self, names: Iterable[str]) -> list[Form]:
        found = set(map(normalise, names))
        return [form for form in self._forms if found.issuperset(form.required.values())]

    def check_columns(self, where: Location, names: Sequence[str]) -> list[Form]:
        """Return the matching forms. Refuse the columns if none matches, or if two have the same name."""
        used = [name for name in map(normalise, names) if name in self.names]
        if len(set(used)) < len(used):
            raise where.error(f"two columns are named `{max(used, key=used.count)}`. Rename or remove one.")
        if not (forms := self.matching(names)):
            raise self.mismatch(where, names)
        return forms

    def choose(self, where: Location, record: dict[str, Any]) -> tuple[Form, dict[str, Any]]:
        """Return the record's form, and its values keyed by purpose."""
        if (names := list(record)) != self._last[0]:  # most rows have the columns of the row before
            self._last = names, self.check_columns(where, names)
        forms, values = self._last[1], {normalise(name): value for name, value in record.items()}
        # In a table that mixes forms, every row has the columns of all of them.
        filled = (form for form in forms if not all(is_blank(values[name]) for name in form.required.values()))
        form = next(filled, forms[0])
        return form, {purpose: values.get(name) for purpose, name in form.columns.items()}

    def mismatch(self, where: Location, names: Iterable[str]) -> BadInput:
        found = ", ".join([f"`{name[:60]}`" for name in names][:40]) or "no columns"
        wanted = dict.fromkeys(" and ".join(f"`{name}`" for name in form.required.values()) for form in self._forms)
        return where.error(
            f"found {found}, but expected {'; or '.join(wanted)}.\nName your columns with +data.columns.text=NAME, "
            "+data.columns.messages=NAME, or +data.columns.prompt=NAME +data.columns.completion=NAME."
        )


def _renamed(form: Form, columns: dict[str, str]) -> Form:
    given = {to: normalise(columns[key]) for to, name in form.columns.items() for key in (name, to) if key in columns}
    return Form(form.name, form.required | given, {to: name for to, name in form.optional.items() if to not in given})


@lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    """Fold the case, spacing and Unicode form of a column or role name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold())


def is_blank(value: Any) -> bool:
    """Whether a value is null or empty. CSV cannot tell the two apart, and pandas writes null as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def describe_type(value: Any) -> str:
    return JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


def as_text(where: Location, name: str, value: Any) -> str:
    """Convert a value to NFC text with Unix line ends, so that every container gives the same tokens."""
    if not isinstance(value, str):
        if not is_blank(value) and type(value) not in (int, float):
            raise where.error(f"`{name}` must be a string, but is {describe_type(value)}.")
        return "" if is_blank(value) else str(value)
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise where.error(f"`{name}` holds half of a surrogate pair, which is not a character.")
    return unicodedata.normalize("NFC", value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value)


def as_list(where: Location, name: str, value: Any, item_type: Any = dict | None) -> list[Any]:
    """Convert a list, or a list written as JSON in a CSV cell. Null and empty objects in it are left out."""
    try:
        if isinstance(value, str) and not is_blank(value):
            check_depth(where, value := json.loads(value))
        items = [] if is_blank(value) else msgspec.convert(value, list[item_type], strict=item_type is not int)
    except RecursionError:
        raise where.error(TOO_DEEP) from None
    except (ValueError, msgspec.ValidationError) as error:
        wanted = "whole numbers" if item_type is int else "objects"
        raise where.error(f"`{name}` must be a list of {wanted}, or such a list written as JSON ({error}).") from None
    return items if item_type is int else list(filter(None, items))
