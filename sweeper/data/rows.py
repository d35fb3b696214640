"""Recognising what a row of a data file holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sweeper.data.forms import Form, Forms, is_blank
from sweeper.data.messages import Message, canonical, read_messages
from sweeper.data.sources import Place
from sweeper.data.values import as_integers, as_objects, as_text, kind
from sweeper.records.examples import Example


@dataclass
class Completion:
    """Plain text is a completion of the empty prompt."""

    place: Place
    prompt: str
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass
class Chat:
    place: Place
    messages: list[Message]
    tools: list[dict[str, Any]]
    roles_inferred: bool

    def __len__(self) -> int:
        said = sum(len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in self.messages)
        return said + sum(len(str(tool)) for tool in self.tools)


@dataclass
class Tokens:
    place: Place
    example: Example

    def __len__(self) -> int:
        return len(self.example)


Row = Completion | Chat | Tokens


@dataclass
class Tally:
    """What was met in the whole of the data, of which only a sample is kept."""

    forms: dict[str, None] = field(default_factory=dict)  # in the order met
    unanswered: int = 0
    first_unanswered: Place | None = None
    roles_inferred: int = 0


def recognise(records: Iterable[tuple[Place, Any]], forms: Forms, tally: Tally) -> Iterator[Row]:
    """Rows that teach nothing are left out here, so that they do not change which of the others are sampled."""
    for place, record in records:
        if not isinstance(record, dict | None):
            raise place.error(f"expected an object, such as one with `text` or `messages`, but found {kind(record)}.")
        if not record or all(map(is_blank, record.values())):
            continue
        form, values = forms.choose(place, record)
        row = _row(place, form, values)
        if _has_answer(row):
            tally.forms[form.title] = None
            tally.roles_inferred += isinstance(row, Chat) and row.roles_inferred
            yield row
        else:
            tally.unanswered += 1
            tally.first_unanswered = tally.first_unanswered or place


def is_answer(message: Message) -> bool:
    said = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and said and message.get("weight") != 0


def _has_answer(row: Row) -> bool:
    if isinstance(row, Chat):
        return any(map(is_answer, row.messages))
    return row.example.labels > 0 if isinstance(row, Tokens) else not is_blank(row.completion)


def _row(place: Place, form: Form, values: dict[str, Any]) -> Row:
    def text(use: str) -> str:
        return as_text(place, form.columns[use], values[use])

    if "input_ids" in values:
        return _tokens(place, form, values)
    if "messages" in values:
        messages, inferred = read_messages(place, form.columns["messages"], values["messages"])
        if messages and messages[0]["role"] != "system" and not is_blank(values["system"]):
            messages.insert(0, {"role": "system", "content": text("system")})
        tools = [canonical(place, tool) for tool in as_objects(place, form.columns["tools"], values["tools"])]
        return Chat(place, messages, tools, inferred)
    if "instruction" in values:
        given = "" if is_blank(values["input"]) else f"### Input:\n{text('input')}\n\n"
        return Completion(place, f"### Instruction:\n{text('instruction')}\n\n{given}### Response:\n", text("output"))
    if "text" in values:
        return Completion(place, "", text("text"))
    if _holds_messages(values["prompt"]):
        asked, asked_inferred = read_messages(place, form.columns["prompt"], values["prompt"])
        turns = values["completion"]
        turns = turns if _holds_messages(turns) else [{"role": "assistant", "content": text("completion")}]
        turns = [{**message, "weight": 0} for message in asked] + as_objects(place, form.columns["completion"], turns)
        messages, inferred = read_messages(place, form.columns["completion"], turns)
        return Chat(place, messages, [], asked_inferred or inferred)
    return Completion(place, text("prompt"), text("completion"))


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(('[{"role":', '[{"content":')) and value.endswith("}]")
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _tokens(place: Place, form: Form, values: dict[str, Any]) -> Tokens:
    ids, labels, mask = (
        as_integers(place, form.columns[use], values[use]) for use in ("input_ids", "labels", "attention_mask")
    )
    for use, column in (("labels", labels), ("attention_mask", mask)):
        if len(column) not in (0, len(ids)):
            raise place.error(f"`{form.columns[use]}` has {len(column):,} items for {len(ids):,} ids.")
    labels = labels if len(labels) else ids
    if len(mask):
        ids, labels = ids[mask != 0], labels[mask != 0]
    if ids.min(initial=0) < 0:
        raise place.error(f"`{form.columns['input_ids']}` holds {ids.min()}, and no id is negative.")
    try:
        return Tokens(place, Example.from_labels(ids, labels))
    except ValueError as error:
        raise place.error(f"{error}.") from None
