"""Recognising what a row of a data file holds."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.sources import Place

FORMS = "`text`; `prompt` and `completion`; or `messages`"
ROLES = ("system", "developer", "user", "assistant", "tool")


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
    messages: list[dict[str, Any]]

    def __len__(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


Row = Completion | Chat


def recognise(place: Place, value: Any) -> Row:
    if not isinstance(value, dict):
        raise place.error(f"expected an object with {FORMS}, but found {_kind(value)}.")
    present = {key for key, item in value.items() if item is not None}
    if "messages" in present:
        return Chat(place, _messages(place, value["messages"]))
    if {"prompt", "completion"} <= present:
        return Completion(place, _text(place, value, "prompt"), _text(place, value, "completion"))
    if "text" in present:
        return Completion(place, "", _text(place, value, "text"))
    found = ", ".join(f"`{key}`" if key in present else f"`{key}` (null)" for key in value) or "no keys"
    raise place.error(f"expected {FORMS}, but found {found}.")


def _messages(place: Place, messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise place.error("`messages` must be a list of objects with `role` and `content`.")
    for message in messages:
        if message.get("role") not in ROLES:
            raise place.error(f"unknown role {message.get('role')!r}. Valid roles: {', '.join(ROLES)}.")
        _text(place, message, "content")
    return messages


def _text(place: Place, value: dict[str, Any], key: str) -> str:
    text = value.get(key)
    if not isinstance(text, str):
        raise place.error(f"`{key}` must be a string, but is {_kind(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise place.error(f"`{key}` holds half of a surrogate pair, which is not a character.") from None
    return text


def _kind(value: Any) -> str:
    kinds = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number")
