"""Parses a record of a data file into a completion, a chat or token ids."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.data.files import Location
from sweeper.data.forms import Record, as_json, is_blank
from sweeper.data.messages import PARTS, Message, as_object, is_answer, parse_messages, parse_tools, text_of
from sweeper.records import IGNORED, Example

LOSS_MASKS = ("completion_mask", "assistant_masks")


@dataclass
class Chat:
    where: Location
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)  # for the chat template
    prompt_turns: int = 0  # in a prompt/completion row, the loss is on all that follows these
    roles_inferred: bool = False

    def __len__(self) -> int:
        values = [value for message in self.messages for key, value in message.items() if key not in ("role", PARTS)]
        return sum(len(str(each)) for each in values + self.tools)


@dataclass
class Completion:
    where: Location
    prompt: str  # empty for the `text` form
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass
class Instruction(Completion):
    """An Alpaca row. It becomes `chat` if any row of its data set has a system prompt or a history."""

    chat: Chat

    def __len__(self) -> int:
        return len(self.chat)


@dataclass
class Tokens:
    where: Location
    example: Example

    def __len__(self) -> int:
        return len(self.example)


@dataclass
class Length:
    tokens: int
    labelled_last: int

    def __len__(self) -> int:
        return self.tokens


Row = Completion | Chat | Tokens


def has_answer(row: Row) -> bool:
    if isinstance(row, Chat):
        return any(map(is_answer, row.messages[row.prompt_turns :]))
    return row.example.labels > 0 if isinstance(row, Tokens) else not is_blank(row.completion)


def parse_record(record: Record) -> list[Row]:
    """Return the record's examples: one, unless it was packed."""
    if "input_ids" in record:
        return [Tokens(record.where, example) for example in _parse_tokens(record)]
    if "messages" in record:
        return [_parse_chat(record)]
    if "instruction" in record:
        return [_parse_instruction(record)]
    if "text" in record:
        return [Completion(record.where, "", record.text("text"))]
    if _holds_messages(record["prompt"]) or _holds_messages(record["completion"]):
        return [_parse_chat_completion(record)]
    return [Completion(record.where, record.text("prompt"), record.text("completion"))]


def _parse_chat(record: Record) -> Chat:
    messages, inferred = parse_messages(record.where, record.items("messages"))
    if messages and messages[0]["role"] != "system" and not is_blank(system := record["system"]):
        messages.insert(0, {"role": "system", "content": text_of(record.where, record.name("system"), system)})
    return Chat(record.where, messages, _tools(record), _keywords(record), roles_inferred=inferred)


def _parse_chat_completion(record: Record) -> Chat:
    def turns(purpose: str, role: str) -> list[dict[str, Any]]:
        listed = _holds_messages(record[purpose])
        return record.items(purpose) if listed else [{"role": role, "content": record.text(purpose)}]

    prompt = turns("prompt", "user")
    messages, inferred = parse_messages(record.where, prompt + turns("completion", "assistant"))
    prompt_turns = len(parse_messages(record.where, prompt)[0])
    return Chat(record.where, messages, _tools(record), _keywords(record), prompt_turns, inferred)


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(('[{"role":', '[{"content":', '[{"from":')) and value.endswith("}]")
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _tools(record: Record) -> list[dict[str, Any]]:
    for purpose in ("tools", "functions", "tool_config"):
        if purpose in record and not is_blank(record[purpose]):
            bare = purpose == "functions" or record.form.name == "ShareGPT"
            return parse_tools(record.where, record.name(purpose), record[purpose], wrap=bare)
    return []


def _keywords(record: Record) -> dict[str, Any]:
    keywords = as_object(record["chat_template_kwargs"])
    if is_blank(keywords):
        return {}
    if not isinstance(keywords, dict):
        raise record.where.error(f"`{record.name('chat_template_kwargs')}` must be an object.")
    return as_json(record.where, "chat_template_kwargs", keywords)


def _parse_instruction(record: Record) -> Instruction:
    instruction = record.text("instruction")
    output = record.text("output")
    given = "\n".join(record.text(purpose) for purpose in ("input", "context") if not is_blank(record[purpose]))
    turns = [] if is_blank(record["system"]) else [{"role": "system", "content": record.text("system")}]
    for earlier in record.items("history", list[Any] | dict[str, Any] | None):
        if isinstance(earlier, list) and len(earlier) != 2:
            raise record.where.error(f"`{record.name('history')}` must hold pairs of an instruction and an output.")
        turns += _exchange(*earlier) if isinstance(earlier, list) else [earlier]
    turns += _exchange("\n".join(filter(None, [instruction, given])), output)
    chat = Chat(record.where, parse_messages(record.where, turns)[0])
    section = f"### Input:\n{given}\n\n" if given else ""
    return Instruction(record.where, f"### Instruction:\n{instruction}\n\n{section}### Response:\n", output, chat)


def _exchange(question: Any, answer: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _parse_tokens(record: Record) -> list[Example]:
    where = record.where

    def numbers(purpose: str) -> NDArray[np.int64]:
        return np.array(record.items(purpose, int | bool if "mask" in purpose else int), np.int64)

    def per_token(purpose: str, default: NDArray[np.int64]) -> NDArray[np.int64]:
        array = numbers(purpose)
        if len(array) not in (0, len(ids)):
            raise where.error(f"`{record.name(purpose)}` has {len(array):,} items for {len(ids):,} ids.")
        return array if len(array) else default

    try:
        ids = numbers("input_ids")
        ones = np.ones_like(ids)
        labels = per_token("labels", ids)
        for mask in LOSS_MASKS if is_blank(record["labels"]) else ():  # as in TRL, labels override the masks
            labels = np.where(per_token(mask, ones), labels, IGNORED)
        real = per_token("attention_mask", ones) != 0
        ids = ids[real]
        labels = labels[real]
        lengths = numbers("seq_lengths")
        if ids.min(initial=0) < 0:
            raise where.error(f"`{record.name('input_ids')}` holds {ids.min()}, but ids cannot be negative.")
        if len(lengths) and (lengths.sum() != len(ids) or lengths.min() < 0):
            raise where.error(f"`{record.name('seq_lengths')}` must add up to the {len(ids):,} ids.")
        cuts = np.cumsum(lengths)[:-1]
        return list(map(Example.from_labels, np.split(ids, cuts), np.split(labels, cuts)))
    except OverflowError:
        raise where.error("holds a number too large to be a token id.") from None
    except ValueError as error:
        raise where.error(f"{error}.") from None
