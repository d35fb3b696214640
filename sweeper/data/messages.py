"""OpenAI's and ShareGPT's turns, as the messages that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from sweeper.data.forms import is_blank, plain
from sweeper.data.json_values import require_shallow
from sweeper.data.sources import Place
from sweeper.data.values import as_objects, as_text

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text")

Message = dict[str, Any]


def read_messages(place: Place, name: str, value: Any) -> tuple[list[Message], bool]:
    """The messages, and whether a role had to be inferred."""
    turns = [
        {plain(key): item for key, item in turn.items() if item is not None} for turn in as_objects(place, name, value)
    ]
    roles = [_role(place, turn) for turn in turns]
    messages: list[Message] = []
    for turn, role, following in zip(turns, roles, [*roles[1:], None], strict=False):
        if not role and not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise place.error(f"a message needs `role` and `content`, or `from` and `value`, but has {_keys(turn)}.")
        previous = messages[-1]["role"] if messages else None
        messages.append(_message(place, turn, role or _infer(turn, previous, following)))
    return messages, None in roles


def canonical(place: Place, value: Any) -> Any:
    """Templates print keys in order, and Parquet fills each object with the others' keys, as nulls."""
    require_shallow(place, value)
    if isinstance(value, dict):
        return {key: canonical(place, value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list):
        return [canonical(place, item) for item in value]
    return value if isinstance(value, int | float | None) else as_text(place, "a tool's field", value)


def _role(place: Place, turn: dict[str, Any]) -> str | None:
    if is_blank(role := turn.get("role", turn.get("from"))):
        return None
    if not isinstance(role, str) or plain(role) not in ROLES:
        raise place.error(f"unknown role {role!r:.60}. Valid roles: {', '.join(ROLES)}.")
    return ROLES[plain(role)]


def _infer(turn: dict[str, Any], previous: str | None, following: str | None) -> str:
    if turn.get("tool_call_id"):
        return "tool"
    if turn.get("tool_calls") or turn.get("function_call") or previous in ("user", "tool"):
        return "assistant"
    return "system" if previous is None and following == "user" else "user"


def _message(place: Place, turn: dict[str, Any], role: str) -> Message:
    content = turn.get("content", turn.get("value"))
    calls = as_objects(place, "tool_calls", turn.get("tool_calls"))
    calls += as_objects(place, "function_call", [turn.get("function_call")])
    if content is None and not calls and turn.keys() - {"role", "from", "name", "weight", "tool_call_id"}:
        raise place.error(f"a message needs `content` or `value`, but has {_keys(turn)}.")
    message: Message = {"role": role, "content": _content(place, content)}
    message |= {key: as_text(place, key, turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if calls:
        message["tool_calls"] = [_call(place, call) for call in calls]
    if turn.get("weight") in (0, "0"):
        message["weight"] = 0
    return message


def _content(place: Place, content: Any) -> str:
    if not isinstance(content, list):
        return as_text(place, "content", content)
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type") or "text") not in TEXT_PARTS or part.get("text") is None:
                raise place.error(f"a content part of type {kind!r} has no text. Valid types: {', '.join(TEXT_PARTS)}.")
            part = part["text"]
        texts.append(as_text(place, "content", part))
    return "".join(texts)


def _call(place: Place, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not function.get("name"):
        raise place.error("a tool call needs a `function` with a `name`.")
    arguments = function.get("arguments") or {}
    # OpenAI keeps arguments as JSON text, and templates want the object. Text that is not JSON was said as it is.
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": function["name"], "arguments": arguments}
    return canonical(place, {"id": call.get("id"), "type": "function", "function": function})


def _keys(turn: dict[str, Any]) -> str:
    return ", ".join(f"`{key}`" for key in turn) or "only nulls"
