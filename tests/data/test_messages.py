"""Each vendor's way of writing a chat gives the examples of the same chat in OpenAI's form."""

import csv
import io
import json

import pytest

from sweeper.records.examples import fingerprint

# It prints every field that matters, and marks the answers itself.
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }} {{ m.name }}]"
    "{% if m.role == 'assistant' %}{% generation %}({{ m.reasoning_content }}){{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
NAMED, PORT, FOUND = {"name": "tide", "description": "Tide times."}, {"port": "Cork"}, {"high": 6}
FUNCTION, CALL = NAMED | {"parameters": SCHEMA}, {"name": "tide", "arguments": PORT}


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


OPENAI = {
    "messages": [
        *turns(("system", "Be brief."), ("user", "When?")),
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "name": "tide", "content": json.dumps(FOUND)},
        {"role": "assistant", "content": "At six.", "reasoning_content": "It says 6."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
SHAREGPT = [("human", "When?"), ("function_call", json.dumps(CALL)), ("observation", json.dumps(FOUND))]
DIALECTS = {
    "ShareGPT": {
        "conversations": [
            *turns(*SHAREGPT, keys=("from", "value")),
            {"from": "gpt", "value": "At six.", "reasoning_content": "It says 6."},
        ],
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
    },
    "OpenAI's functions": {
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "name": "tide", "content": FOUND},
            OPENAI["messages"][-1],
        ],
        "functions": [FUNCTION],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": turns(
            ("user", [{"type": "text", "text": "When?"}]),
            ("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": PORT}]),
            ("user", [{"type": "tool_result", "tool_use_id": "1", "content": json.dumps(FOUND)}]),
            ("assistant", [{"type": "thinking", "thinking": "It says 6."}, {"type": "text", "text": "At six."}]),
        ),
        "tools": [NAMED | {"input_schema": SCHEMA}],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "messages": turns(
            ("user", [{"text": "When?"}]),
            ("assistant", [{"toolUse": {"toolUseId": "1", "name": "tide", "input": PORT}}]),
            ("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": FOUND}]}}]),
            ("assistant", [{"reasoningContent": {"reasoningText": {"text": "It says 6."}}}, {"text": "At six."}]),
        ),
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
    },
    "Gemini": {
        "system_instruction": {"parts": [{"text": "Be brief."}]},
        "contents": turns(
            ("user", [{"text": "When?"}]),
            ("model", [{"functionCall": {"name": "tide", "args": PORT}, "thoughtSignature": "x"}]),
            ("user", [{"functionResponse": {"name": "tide", "response": FOUND}}]),
            ("model", [{"text": "It says 6.", "thought": True}, {"text": "At six."}]),
            keys=("role", "parts"),
        ),
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
}


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_gives_the_examples_of_openais_form(jsonl, save, load, parts, name):
    row, expected = DIALECTS[name], load(jsonl(OPENAI), template=TEMPLATE)
    assert parts(expected)[1] == f"(){json.dumps(CALL)}</s>(It says 6.)At six.</s>"
    assert parts(load(jsonl(row), template=TEMPLATE)) == parts(expected)

    table = io.StringIO()
    csv.writer(table).writerows([row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]])
    assert fingerprint(load(save("rows.csv", table.getvalue()), template=TEMPLATE).shuffled) == fingerprint(
        expected.shuffled
    )


def test_a_call_that_is_not_json_is_learned_as_text(jsonl, load, parts):
    chat = turns(("human", "?"), ("function_call", "tide(Cork)"))
    assert parts(load(jsonl({"conversations": chat}), template=TEMPLATE))[1] == "()tide(Cork)</s>"


def test_parallel_calls_get_their_own_results(jsonl, load, parts):
    calls = json.dumps([CALL, CALL | {"name": "wind"}])
    chat = turns(("human", "?"), ("function_call", calls), ("observation", "6"), ("observation", "7"))
    assert parts(load(jsonl({"conversations": chat}), template=TEMPLATE))[0].endswith("[tool tide]6[tool wind]7")


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"from": "function_call", "value": '{"arguments": {}}'}, "needs a `function` with a `name`"),
        ({"role": "user", "content": [{"document": {"name": "a"}}]}, "type 'document' has no text"),
        ({"role": "assistant", "content": "A", "thinking": ["a"]}, "`thinking` must be a string"),
    ],
)
def test_a_bad_turn_is_refused_with_its_cause(refusal, turn, words):
    assert words in refusal("a.jsonl", json.dumps({"messages": [turn]}))
