"""Matches a row's columns to a form, such as prompt/completion, and converts their values to the types it needs."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from sweeper.data import objectives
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


def _columns(*names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names} | renamed


TEMPLATE_INPUTS = ("tools", "chat_template_kwargs")
CHAT_COLUMNS = _columns("system", "functions", *TEMPLATE_INPUTS, tool_config="toolconfig")
GEMINI_COLUMNS = _columns(*TEMPLATE_INPUTS, system="systeminstruction")
ALPACA_COLUMNS = _columns("input", "context", "system", "history")
TOKEN_COLUMNS = _columns("labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths")
SPELLINGS = {"system_instruction": "systeminstruction", "tool_config": "toolconfig"}  # APIs take either
# The first match is taken. `text` comes late because it often repeats the other columns without marking the answer.
FORMS = (
    Form("token ids", _columns("input_ids"), TOKEN_COLUMNS),
    Form("messages", _columns("messages"), CHAT_COLUMNS),
    Form("ShareGPT", _columns(messages="conversations"), CHAT_COLUMNS),
    Form("prompt/completion", _columns("prompt", "completion"), _columns(*TEMPLATE_INPUTS)),
    Form("Alpaca", _columns("instruction", "output"), ALPACA_COLUMNS),
    Form("input/output", _columns(prompt="input", completion="output"), _columns(*TEMPLATE_INPUTS)),
    Form("question/answer", _columns(prompt="question", completion="answer"), _columns(*TEMPLATE_INPUTS)),
    Form("Alpaca", _columns("instruction", output="response"), ALPACA_COLUMNS),
    Form("text", _columns("text"), {}),
    Form("Gemini", _columns(messages="contents"), GEMINI_COLUMNS),
)
JSON_TYPES = {bool: "a boolean", str: "a string", list: "a list", dict: "an object", int: "a number", float: "a number"}


@dataclass
class Record:
    """A row's values, looked up by their purpose in its form. It remembers which were asked for."""

    where: Location
    form: Form
    values: dict[str, Any]  # by normalised name
    asked: set[str] = field(default_factory=set)

    def __contains__(self, purpose: str) -> bool:
        return purpose in self.form.required or purpose in self.form.optional

    def __getitem__(self, purpose: str) -> Any:
        if purpose not in self:
            return None
        self.asked.add(name := self.name(purpose))
        return self.values.get(name)

    def name(self, purpose: str) -> str:
        return self.form.columns.get(purpose, purpose)

    def text(self, purpose: str) -> str:
        return as_text(self.where, self.name(purpose), self[purpose])

    def items(self, purpose: str, item_type: Any = dict | None) -> list[Any]:
        return as_list(self.where, self.name(purpose), self[purpose], item_type)


class Forms:
    """The forms, renamed by `data.columns`. Naming a column rules out the forms that do not have it."""

    def __init__(self, columns: dict[str, str]) -> None:
        keys = [[*form.columns, *form.columns.values()] for form in FORMS]
        valid = dict.fromkeys(key for names in keys for key in names)
        for key in columns:
            if key not in valid:
                raise unknown("key of data.columns", key, valid)
        having = (form for form, names in zip(FORMS, keys, strict=True) if set(columns) <= set(names))
        self._forms = [_renamed(form, columns) for form in having]
        if not self._forms:
            choices = "; ".join(dict.fromkeys(" and ".join(form.required) for form in FORMS))
            raise BadInput(f"data.columns names {' and '.join(columns)}, which no form has together. Forms: {choices}.")
        self.names = {name for form in self._forms for name in form.columns.values()}
        self._chosen = bool(columns)  # then the user has said what to learn, whatever else the data holds
        self._last: tuple[list[str], list[Form], bool] = [], [], False

    def needs(self, name: str) -> bool:
        """Whether a column's values have to be read."""
        return normalise(name) in self.names or (not self._chosen and objectives.is_telling(normalise(name)))

    def unused(self, record: Record, names: Iterable[str]) -> dict[str, str]:
        """The columns that played no part in a parsed record, as typed. A blank one counts if no form knows it."""
        left = ((key, name) for name in names if (key := normalise(name)) not in record.asked)
        return {key: name for key, name in left if not is_blank(record.values[key]) or (key and key not in self.names)}

    def matching(self, names: Iterable[str]) -> list[Form]:
        found = set(map(normalise, names))
        return [form for form in self._forms if found.issuperset(form.required.values())]

    def check_columns(self, where: Location, names: Sequence[str]) -> list[Form]:
        """Return the matching forms. Refuse the columns if none matches, or if two have the same name."""
        used = [name for name in map(normalise, names) if name in self.names]
        if len(set(used)) < len(used):
            raise where.error(f"two columns are named `{max(used, key=used.count)}`. Rename or remove one.")
        forms = self.matching(names)
        if not forms:
            raise self.mismatch(where, names)
        return forms

    def choose(self, where: Location, record: dict[str, Any]) -> Record:
        """Find the record's form. Refuse it if it is for another objective."""
        names = list(record)
        if names != self._last[0]:  # most rows have the columns of the row before
            telling = not self._chosen and any(objectives.is_telling(normalise(name)) for name in names)
            self._last = names, self.check_columns(where, names), telling
        _, forms, telling = self._last
        values = {normalise(name): value for name, value in record.items()}
        # In a table that mixes forms, every row has the columns of all of them.
        filled = (form for form in forms if not all(is_blank(values[name]) for name in form.required.values()))
        form = next(filled, forms[0])
        if telling:
            other = objectives.from_names([name for name, value in values.items() if not is_blank(value)])
            has_answers = not form.required.keys() & {"text", "input_ids"}  # else a label is the class of a text
            other = other or (objectives.from_verdict(values) if has_answers else None)
            if other:
                advice = "Or, to learn from the text all the same, name its columns with +data.columns."
                raise where.error(f"{objectives.refusal(other)}\n{advice}")
        return Record(where, form, values)

    def mismatch(self, where: Location, names: Sequence[str]) -> BadInput:
        if not self._chosen and (other := objectives.from_names(list(map(normalise, names)))):
            return where.error(objectives.refusal(other))
        found = ", ".join([f"`{name[:60]}`" for name in names][:40]) or "no columns"
        wanted = dict.fromkeys(" and ".join(f"`{name}`" for name in form.required.values()) for form in self._forms)
        return where.error(
            f"found {found}, but expected {'; or '.join(wanted)}.\nName your columns with +data.columns.text=NAME, "
            "+data.columns.messages=NAME, or +data.columns.prompt=NAME +data.columns.completion=NAME. "
            "Data without answers to learn, as for GRPO or a classifier, needs `sweeper tune`."
        )


def _renamed(form: Form, columns: dict[str, str]) -> Form:
    given = {to: normalise(columns[key]) for to, name in form.columns.items() for key in (name, to) if key in columns}
    optional = {to: name for to, name in form.optional.items() if to not in given and name not in given.values()}
    return Form(form.name, form.required | given, optional)


@lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    """Fold the case, spacing and Unicode form of a column or role name."""
    name = re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold())
    return SPELLINGS.get(name, name)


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


def as_json(where: Location, name: str, value: Any) -> Any:
    """Convert every text inside a nested value, as `as_text` does."""
    check_depth(where, value)
    if isinstance(value, dict):
        return {as_text(where, name, key): as_json(where, name, item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(where, name, item) for item in value]
    return value if isinstance(value, int | float | None) else as_text(where, name, str(value))


def as_list(where: Location, name: str, value: Any, item_type: Any = dict | None) -> list[Any]:
    """Convert a list, or a list written as JSON in a CSV cell. Null and empty objects in it are left out."""
    if value is None:
        return []
    numbers = item_type in (int, int | bool)
    try:
        if isinstance(value, str) and not is_blank(value):
            check_depth(where, value := json.loads(value))
        items = [] if is_blank(value) else msgspec.convert(value, list[item_type], strict=not numbers)
    except RecursionError:
        raise where.error(TOO_DEEP) from None
    except (ValueError, msgspec.ValidationError) as error:
        wanted = "whole numbers" if numbers else "objects" if item_type == dict | None else "pairs"
        raise where.error(f"`{name}` must be a list of {wanted}, or such a list written as JSON ({error}).") from None
    return items if numbers else list(filter(None, items))
