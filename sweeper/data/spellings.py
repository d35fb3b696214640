"""Chat templates disagree on how content and tool calls are written. This writes a chat in each of the ways."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, product
from typing import Any

from sweeper.data.messages import PARTS, Message, as_object, calls_in, wrapped
from sweeper.data.rows import Chat
from sweeper.data.template import Template
from sweeper.errors import BadInput


def spellings(row: Chat) -> Iterator[Chat]:
    """The row as it is written, then in each of the other ways that some template insists on."""
    yield row
    seen = [row]
    for tools, messages, convert in product(
        (row.tools, list(map(wrapped, row.tools))),
        (row.messages, list(map(_with_plain_content, row.messages)), _with_call_ids(row.messages)),
        (lambda arguments: arguments, as_object, _as_text),
    ):
        spelling = replace(row, messages=[_with_arguments(message, convert) for message in messages], tools=tools)
        if spelling not in seen:
            seen.append(spelling)
            yield spelling


def is_garbled(row: Chat, text: str, template: Template) -> bool:
    """Whether arguments in JSON text or content parts were lost or escaped, or a null content was printed as None."""
    parts = [part["text"].strip() for message in row.messages for part in message.get(PARTS, ())]
    arguments = [call["arguments"] for call in calls_in(row.messages) if isinstance(call["arguments"], str)]
    if not all(each in text for each in parts + arguments) or (parts and "'type': 'text'" in text):
        return True
    if "None" in text and any(message["content"] is None for message in row.messages):
        with suppress(BadInput):
            filled = replace(row, messages=list(map(_with_plain_content, row.messages)))
            return text.count("None") > template.render(filled)[0].count("None")
    return False


def inline_tools(row: Chat, template: Template) -> Chat:
    """Write tools and tool calls into the content as JSON, if the chat template has no place for them."""
    messages = []
    for message in row.messages:
        if "tool_calls" in message and "tool_calls" not in template.source:
            functions = calls_in([_with_arguments(message, as_object)])
            calls = [json.dumps(function, ensure_ascii=False, sort_keys=True) for function in functions]
            rest = {key: value for key, value in message.items() if key not in ("tool_calls", PARTS)}
            message = rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        messages.append(message)
    if not row.tools or "tools" in template.source:
        return replace(row, messages=messages)
    tools = json.dumps(row.tools, ensure_ascii=False, sort_keys=True)
    first = _with_plain_content(messages[0])
    return replace(row, messages=[first | {"content": f"{tools}\n{first['content']}"}, *messages[1:]], tools=[])


def _with_plain_content(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != PARTS} | {"content": message["content"] or ""}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Number the calls and their results, in the nine characters that Mistral's templates ask for."""
    calls, results = (map("{:09}".format, count()) for _ in range(2))
    numbered = list(map(_with_plain_content, messages))
    for message in numbered:
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": next(calls)} for call in message["tool_calls"]]
        elif message["role"] == "tool":
            message["tool_call_id"] = next(results)
    return numbered


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
