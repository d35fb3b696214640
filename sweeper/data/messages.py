"""Converts the turns and tools of a chat to OpenAI's form, which chat templates take.

It reads OpenAI's and ShareGPT's turns, and the content blocks of Anthropic, Bedrock and Gemini. A turn that is already
in OpenAI's form keeps its other fields and the order of its keys, since templates print both.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeper.data import objectives
from sweeper.data.files import Location
from sweeper.data.forms import as_json, as_list, as_text, is_blank, normalise

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user"} | dict.fromkeys(("function", "observation", "ipython"), "tool")
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
CONTENT = ("content", "value", "parts")
CALLS = ("tool_calls", "function_call")
REASONING = ("reasoning_content", "thinking", "reasoning")
LOSS_SWITCHES = ("weight", "loss", "loss_scale", "train", "training")  # of OpenAI, ms-swift and axolotl
PARTS = "content_parts"  # in a message whose content was a list of text parts: that list
MEDIA_WORDS = ("image", "video", "audio", "inlinedata", "filedata")

Message = dict[str, Any]


@dataclass
class Blocks:
    """What a turn's content holds."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def is_turn(value: Any) -> bool:
    keys = set(map(normalise, value)) if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {*CONTENT, *CALLS})


def is_answer(message: Message) -> bool:
    """Whether this is a turn of the assistant's with something to learn."""
    filled = any(not is_blank(message.get(key)) for key in ("content", "tool_calls", *REASONING))
    return message["role"] == "assistant" and filled and message.get("weight") != 0


def calls_in(messages: list[Message]) -> list[dict[str, Any]]:
    """The name and arguments of each tool call."""
    return [call["function"] for message in messages for call in message.get("tool_calls", ())]


def parse_messages(where: Location, turns: list[dict[str, Any]]) -> tuple[list[Message], bool]:
    """Return the messages, and whether a role had to be inferred."""
    turns = [{normalise(key): value for key, value in turn.items() if value is not None} for turn in turns]
    roles = [_role(where, turn) for turn in turns]
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []  # calls
    for turn, role, following in zip(turns, roles, [*roles[1:], None], strict=False):
        if not role and not turn.keys() & {*CONTENT, *CALLS}:
            raise where.error(f"a message needs `role` and `content`, or `from` and `value`, but has {_keys(turn)}.")
        previous = messages[-1]["role"] if messages else None
        blocks = _read_turn(where, turn, len(unanswered))
        for result in blocks.results:
            messages.append(_named(result, unanswered))
        if not blocks.results or blocks.text or blocks.calls:
            messages.append(_message(where, turn, role or _infer_role(turn, previous, following), blocks))
            unanswered = list(blocks.calls)
    return messages, None in roles


def text_of(where: Location, name: str, value: Any) -> str:
    """The text of a system prompt or a tool's result, which may be a list of blocks or a whole turn."""
    if isinstance(value, str) and value.startswith(('[{"text":', '[{"type":', '{"parts":', '{"role":')):
        value = _parsed(value)  # in a CSV cell
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", [value]))
    return _read_blocks(where, value).text if isinstance(value, list) else as_text(where, name, value)


def parse_tools(where: Location, name: str, value: Any, wrap: bool) -> list[dict[str, Any]]:
    """With `wrap`, bare function schemas get OpenAI's envelope too."""
    value = _parsed(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    tools: list[dict[str, Any]] = []
    for tool in as_list(where, name, value.get("tools", [value]) if isinstance(value, dict) else value):
        tool = as_json(where, name, tool)
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        if declared:
            tools += map(wrapped, as_list(where, name, declared))
        elif isinstance(spec := tool.get("toolSpec", tool), dict) and spec.keys() & {"inputSchema", "input_schema"}:
            tools.append(wrapped(dict(map(_as_parameters, spec.items()))))
        else:
            tools.append(wrapped(tool) if wrap else tool)
    return tools


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Put a function's schema in OpenAI's envelope, whose keys are sorted if the schema's are."""
    if "function" in tool:
        return tool
    envelope = {"type": "function", "function": tool}
    return dict(sorted(envelope.items())) if list(tool) == sorted(tool) else envelope


def as_object(arguments: Any) -> Any:
    """A call's arguments as an object, if they are one written as JSON."""
    return parsed if isinstance(arguments, str) and isinstance(parsed := _parsed(arguments), dict) else arguments


def _as_parameters(item: tuple[str, Any]) -> tuple[str, Any]:
    key, value = item
    if key == "inputSchema" and isinstance(value, dict):
        return "parameters", value.get("json", value)
    return "parameters" if key == "input_schema" else key, value


def _role(where: Location, turn: dict[str, Any]) -> str | None:
    role = turn.get("role", turn.get("from"))
    if is_blank(role):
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


def _read_turn(where: Location, turn: dict[str, Any], open_calls: int) -> Blocks:
    content = next((turn[key] for key in CONTENT if key in turn), None)
    if len(turn) > 2 and (media := objectives.from_names([key for key in turn if not is_blank(turn[key])])):
        raise where.error(objectives.refusal(media))
    speaker = normalise(str(turn.get("role", turn.get("from"))))
    if speaker == "function_call":  # ShareGPT writes one call, or a list, as JSON. Other text is the answer as it is.
        written = _parsed(content) if isinstance(content, str) else content
        listed: list[Any] = written if isinstance(written, list) else [written]
        if listed and all(isinstance(call, dict) for call in listed):
            return Blocks(calls=[_call(where, call) for call in listed])
    if speaker == "observation" and open_calls:
        return Blocks(results=[_result(where, content, {})])
    if ROLES.get(speaker) == "tool" and isinstance(content, dict):
        content = _dumped(where, content)
    blocks = _read_blocks(where, content) if isinstance(content, list) else Blocks(as_text(where, "content", content))
    calls = as_list(where, "tool_calls", turn.get("tool_calls"))
    calls += as_list(where, "function_call", [turn["function_call"]] if "function_call" in turn else None)
    blocks.calls += [_call(where, call) for call in calls]
    if (
        content is None
        and not calls
        and turn.keys() - {"role", "from", "name", "tool_call_id", *LOSS_SWITCHES, *REASONING}
    ):
        raise where.error(f"a message needs `content` or `value`, but has {_keys(turn)}.")
    return blocks


def _message(where: Location, turn: dict[str, Any], role: str, blocks: Blocks) -> Message:
    only_calls = blocks.calls and not turn.keys() & set(CONTENT)
    message: Message = {"role": role, "content": None if only_calls else blocks.text}
    switched_off = [key for key in LOSS_SWITCHES if turn.get(key) in (0, "0", "false", "False")]
    others = (key for key in turn if key not in ("role", "from", "weight", PARTS, *switched_off, *CONTENT, *CALLS))
    message |= {key: as_json(where, key, turn[key]) for key in others if not is_blank(turn[key])}
    message |= {key: as_text(where, key, turn[key]) for key in ("name", "tool_call_id", *REASONING) if key in message}
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        message[PARTS] = [{"type": "text", "text": as_text(where, "content", part.get("text"))} for part in parts]
    if blocks.reasoning:  # templates know it by one name or the other
        message |= {"reasoning_content": blocks.reasoning, "thinking": blocks.reasoning}
    if blocks.calls:
        message["tool_calls"] = blocks.calls
    if switched_off:
        message["weight"] = 0
    return message


def _read_blocks(where: Location, parts: list[Any]) -> Blocks:
    blocks = Blocks()
    for part in parts:
        kind, body = _block(part) if isinstance(part, dict) else ("text", part)
        if kind in ("text", "inputtext", "outputtext"):
            blocks.text += as_text(where, "content", body)
        elif kind in ("thinking", "reasoning", "reasoningcontent") and body is not None:
            body = body.get("reasoningText", body) if isinstance(body, dict) else body
            blocks.reasoning += text_of(where, kind, body)
        elif kind == "json":
            blocks.text += _dumped(where, body)
        elif kind in ("tooluse", "functioncall") and isinstance(body, dict):
            call = {"name": body.get("name"), "arguments": body.get("input", body.get("args"))}
            blocks.calls.append(_call(where, call | {"id": body.get("toolUseId", body.get("id"))}))
        elif kind in ("toolresult", "functionresponse") and isinstance(body, dict):
            blocks.results.append(_result(where, body.get("content", body.get("response")), body))
        elif kind != "cachepoint" and part is not None:
            problem = f"a content part of type {part.get('type') or kind!r} has no text."
            if any(word in kind for word in MEDIA_WORDS):
                problem += f" The row {objectives.refusal('images, video or sound')}"
            raise where.error(problem)
    return blocks


def _block(part: dict[str, Any]) -> tuple[str, Any]:
    """A block's kind and its body. OpenAI and Anthropic give a `type`; Bedrock and Gemini name the kind by the key."""
    filled = {key: value for key, value in part.items() if value is not None and not key.startswith("thought")}
    if part.get("thought"):
        return "thinking", part.get("text")
    name = str(part.get("type") or ("text" if "text" in filled else next(iter(filled), "text")))
    kind = normalise(name).replace("_", "")
    return kind, filled if part.get("type") and kind.startswith("tool") else filled.get(name, filled.get("text"))


def _call(where: Location, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or {key: call.get(key) for key in ("name", "arguments")}
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise where.error("a tool call needs a `function` with a `name`.")
    identity = {"id": call["id"]} if call.get("id") else {}
    function = function | {"arguments": function.get("arguments") or {}}
    return as_json(where, "a tool call", identity | {"type": "function", "function": function})


def _result(where: Location, content: Any, block: dict[str, Any]) -> Message:
    text = _dumped(where, content) if isinstance(content, dict) else text_of(where, "a tool's result", content)
    identity = next((block[key] for key in ("toolUseId", "tool_use_id", "id") if key in block), None)
    known = {"name": block.get("name"), "tool_call_id": identity}
    return {"role": "tool", "content": text} | {key: as_text(where, key, each) for key, each in known.items() if each}


def _named(result: Message, unanswered: list[dict[str, Any]]) -> Message:
    """Give a result the name of its call: the one with its id, or else the earliest that has no result yet."""
    calls = [call for call in unanswered if call.get("id") == result.get("tool_call_id")] or unanswered
    if not calls:
        return result
    unanswered.remove(call := calls[0])
    return {"name": call["function"]["name"]} | result


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _dumped(where: Location, value: Any) -> str:
    return json.dumps(as_json(where, "a tool's result", value), ensure_ascii=False)


def _keys(turn: dict[str, Any]) -> str:
    return ", ".join(f"`{key}`" for key in turn) or "only nulls"
