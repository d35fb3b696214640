"""The sets of columns that make an example, and which of them a row has."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from sweeper.data.sources import Place
from sweeper.errors import BadInput, unknown


@dataclass(frozen=True)
class Form:
    name: str
    required: dict[str, str]  # what a column is for -> its name
    optional: dict[str, str]

    @cached_property
    def columns(self) -> dict[str, str]:
        return self.required | self.optional

    @cached_property
    def title(self) -> str:
        names = "/".join(self.required.values())
        return self.name if names == self.name else f"{self.name} ({names})"


CHAT_EXTRAS = {"system": "system", "tools": "tools"}
# The first that fits is taken: `text` often repeats the other columns, and says least about what is labelled.
FORMS = (
    Form("token ids", {"input_ids": "input_ids"}, {"labels": "labels", "attention_mask": "attention_mask"}),
    Form("messages", {"messages": "messages"}, CHAT_EXTRAS),
    Form("ShareGPT", {"messages": "conversations"}, CHAT_EXTRAS),
    Form("prompt/completion", {"prompt": "prompt", "completion": "completion"}, {}),
    Form("Alpaca", {"instruction": "instruction", "output": "output"}, {"input": "input"}),
    Form("input/output", {"prompt": "input", "completion": "output"}, {}),
    Form("question/answer", {"prompt": "question", "completion": "answer"}, {}),
    Form("text", {"text": "text"}, {}),
)


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """A column's name, however it was typed."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold())


def is_blank(value: Any) -> bool:
    """A table cannot tell null from the empty string, and pandas writes null as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


class Forms:
    """The forms under `data.columns`. Naming a column rules out the forms that have no use for it."""

    def __init__(self, columns: dict[str, str]) -> None:
        valid = dict.fromkeys(name for form in FORMS for name in _names(form))
        for ours in columns:
            if ours not in valid:
                raise unknown("key of data.columns", ours, valid)
        self._forms = [_renamed(form, columns) for form in FORMS if set(columns) <= set(_names(form))]
        if not self._forms:
            choices = "; ".join(dict.fromkeys(" and ".join(form.required) for form in FORMS))
            raise BadInput(f"data.columns names {' and '.join(columns)}, which no form has together. Forms: {choices}.")
        self.names = {name for form in self._forms for name in form.columns.values()}
        self._last_names: tuple[str, ...] = ()
        self._last_fitting: list[Form] = []

    def fitting(self, names: Iterable[str]) -> list[Form]:
        found = set(map(plain, names))
        return [form for form in self._forms if found.issuperset(form.required.values())]

    def choose(self, place: Place, record: dict[str, Any]) -> tuple[Form, dict[str, Any]]:
        """The record's form, and its values by what they are for."""
        # Most rows have the columns of the one before.
        if (names := tuple(record)) != self._last_names:
            self.require_distinct(place, names)
            self._last_names, self._last_fitting = names, self.fitting(names)
        if not (fitting := self._last_fitting):
            raise self.mismatch(place, names)
        values = {plain(name): value for name, value in record.items()}
        # A table gives every row the columns of all the forms in it.
        used = (form for form in fitting if not all(is_blank(values[name]) for name in form.required.values()))
        form = next(used, fitting[0])
        return form, {use: values.get(name) for use, name in form.columns.items()}

    def require_distinct(self, place: Place, names: Iterable[str]) -> None:
        used = [name for name in map(plain, names) if name in self.names]
        if len(set(used)) < len(used):
            raise place.error(f"two columns are named `{max(used, key=used.count)}`. Rename or remove one.")

    def mismatch(self, place: Place, names: Iterable[str]) -> BadInput:
        found = ", ".join([f"`{name[:60]}`" for name in names][:40]) or "no columns"
        wanted = dict.fromkeys(" and ".join(f"`{name}`" for name in form.required.values()) for form in self._forms)
        return place.error(
            f"found {found}, but expected {'; or '.join(wanted)}.\n"
            "Name your columns with +data.columns.text=NAME, +data.columns.messages=NAME, "
            "or +data.columns.prompt=NAME +data.columns.completion=NAME."
        )


def _names(form: Form) -> list[str]:
    return [*form.columns, *form.columns.values()]


def _renamed(form: Form, columns: dict[str, str]) -> Form:
    given = {use: plain(columns[key]) for use, name in form.columns.items() for key in (name, use) if key in columns}
    return Form(form.name, form.required | given, {use: n for use, n in form.optional.items() if use not in given})
