"""Parses a record of a data file into a completion, a chat or token ids."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweeper.data.files import Location
from sweeper.data.forms import Form, as_list, as_text, is_blank, normalise
from sweeper.data.json_rows import check_depth
from sweeper.records import Example

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "function": "tool", "observation": "tool"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
TEXT_PARTS = ("text", "input_text", "output_text")

Message = dict[str, Any]


@dataclass
class Completion:
    where: Location
    prompt: str  # empty for the `text` form
    completion: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass
class Chat:
    where: Location
    messages: list[Message]
    tools: list[dict[str, Any]]
    roles_inferred: bool

    def __len__(self) -> int:
        turns = sum(len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in self.messages)
        return turns + sum(len(str(tool)) for tool in self.tools)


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


def has_answer(row: Completion | Chat | Tokens) -> bool:
    if isinstance(row, Chat):
        return any(map(is_answer, row.messages))
    return row.example.labels > 0 if isinstance(row, Tokens) else not is_blank(row.completion)


def parse_row(where: Location, form: Form, values: dict[str, Any]) -> Completion | Chat | Tokens:
    names = form.columns

    def text(purpose: str) -> str:
        return as_text(where, names[purpose], values[purpose])

    if "input_ids" in values:
        return _parse_tokens(where, names, values)
    if "messages" in values:
        messages, inferred = _parse_messages(where, names["messages"], values["messages"])
        if messages and messages[0]["role"] != "system" and not is_blank(values["system"]):
            messages.insert(0, {"role": "system", "content": text("system")})
        return Chat(where, messages, _canonical(where, as_list(where, names["tools"], values["tools"])), inferred)
    if "instruction" in values:
        given = "" if is_blank(values["input"]) else f"### Input:\n{text('input')}\n\n"
        return Completion(where, f"### Instruction:\n{text('instruction')}\n\n{given}### Response:\n", text("output"))
    if "text" in values:
        return Completion(where, "", text("text"))
    if _holds_messages(values["prompt"]):
        prompt, prompt_inferred = _parse_messages(where, names["prompt"], values["prompt"])
        turns = values["completion"]
        turns = turns if _holds_messages(turns) else [{"role": "assistant", "content": text("completion")}]
        turns = [{**message, "weight": 0} for message in prompt] + as_list(where, names["completion"], turns)
        messages, inferred = _parse_messages(where, names["completion"], turns)
        return Chat(where, messages, [], prompt_inferred or inferred)
    return Completion(where, text("prompt"), text("completion"))


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(('[{"role":', '[{"content":')) and value.endswith("}]")
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _parse_tokens(where: Location, names: dict[str, str], values: dict[str, Any]) -> Tokens:
    try:
        arrays = {key: np.array(as_list(where, names[key], values[key], int), np.int64) for key in names}
        ids, labels, mask = arrays["input_ids"], arrays["labels"], arrays["attention_mask"]
        for key, array in arrays.items():
            if len(array) not in (0, len(ids)):
                raise where.error(f"`{names[key]}` has {len(array):,} items for {len(ids):,} ids.")
        labels = labels if len(labels) else ids
        if len(mask):
            ids, labels = ids[mask != 0], labels[mask != 0]
        if ids.min(initial=0) < 0:
            raise where.error(f"`{names['input_ids']}` holds {ids.min()}, but ids cannot be negative.")
        return Tokens(where, Example.from_labels(ids, labels))
    except OverflowError:
        raise where.error("holds a number too large to be a token id.") from None
    except ValueError as error:
        raise where.error(f"{error}.") from None


def _parse_messages(where: Location, name: str, value: Any) -> tuple[list[Message], bool]:
    """Convert OpenAI or ShareGPT turns to the messages that chat templates take. Also say if a role was inferred."""
    turns = [{normalise(k): v for k, v in turn.items() if v is not None} for turn in as_list(where, name, value)]
    roles = [_role(where, turn) for turn in turns]
    messages: list[Message] = []
    for turn, role, following in zip(turns, roles, [*roles[1:], None], strict=False):
        if not role and not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise where.error(f"a message needs `role` and `content`, or `from` and `value`, but has {_keys(turn)}.")
        previous = messages[-1]["role"] if messages else None
        messages.append(_message(where, turn, role or _infer_role(turn, previous, following)))
    return messages, None in roles


def is_answer(message: Message) -> bool:
    """Whether the loss is computed on this message."""
    filled = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and filled and message.get("weight") != 0


def _canonical(where: Location, value: Any) -> Any:
    """Sort keys and drop nulls. Templates print keys in order, and Parquet adds nulls for other rows' keys."""
    check_depth(where, value)
    if isinstance(value, dict):
        return {key: _canonical(where, value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list):
        return [_canonical(where, item) for item in value]
    return value if isinstance(value, int | float | None) else as_text(where, "a tool's field", value)


def _role(where: Location, turn: dict[str, Any]) -> str | None:
    if is_blank(role := turn.get("role", turn.get("from"))):
        return None
    if not isinstance(role, str) or normalise(role) not in ROLES:
        raise where.error(f"unknown role {role!r:.60}. Valid roles: {', '.join(ROLES)}.")
    return ROLES[normalise(role)]


def _infer_role(turn: dict[str, Any], previous: str | None, following: str | None) -> str:
    if turn.get("tool_call_id"):
        return "tool"
    if turn.get("tool_calls") or turn.get("function_call") or previous in ("user", "tool"):
        return "assistant"
    return "system" if previous is None and following == "user" else "user"


def _message(where: Location, turn: dict[str, Any], role: str) -> Message:
    content = turn.get("content", turn.get("value"))
    calls = as_list(where, "tool_calls", turn.get("tool_calls"))
    calls += as_list(where, "function_call", [turn.get("function_call")])
    if content is None and not calls and turn.keys() - {"role", "from", "name", "weight", "tool_call_id"}:
        raise where.error(f"a message needs `content` or `value`, but has {_keys(turn)}.")
    message: Message = {"role": role, "content": _content(where, content)}
    message |= {key: as_text(where, key, turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if calls:
        message["tool_calls"] = [_call(where, call) for call in calls]
    if turn.get("weight") in (0, "0"):
        message["weight"] = 0
    return message


def _content(where: Location, content: Any) -> str:
    if not isinstance(content, list):
        return as_text(where, "content", content)
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type") or "text") not in TEXT_PARTS or part.get("text") is None:
                raise where.error(f"a content part of type {kind!r} has no text. Valid types: {', '.join(TEXT_PARTS)}.")
            part = part["text"]
        texts.append(as_text(where, "content", part))
    return "".join(texts)


def _call(where: Location, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not function.get("name"):
        raise where.error("a tool call needs a `function` with a `name`.")
    arguments = function.get("arguments") or {}
    # OpenAI keeps arguments as JSON text, and templates want the object. Text that is not JSON is kept as it is.
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": function["name"], "arguments": arguments}
    return _canonical(where, {"id": call.get("id"), "type": "function", "function": function})


def _keys(turn: dict[str, Any]) -> str:
    return ", ".join(f"`{key}`" for key in turn) or "only nulls"
