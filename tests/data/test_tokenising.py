"""The loss is on the answers, under any chat template."""

import pytest

from sweeper.config import Data, Workload
from sweeper.data import dataset

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
TOOL_CHAT = {"messages": [USER, CALL, {"role": "tool", "content": "7"}, ANSWER], "tools": [{"name": "f"}]}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "sì"},
]


@pytest.mark.parametrize(
    ("row", "whole", "labelled"),
    [
        ({"text": "abc"}, "<s>abc</s>", "abc</s>"),
        ({"text": "<s>abc</s>"}, "<s>abc</s>", "abc</s>"),
        ({"prompt": "é? ", "completion": "è!"}, "<s>é? è!</s>", "è!</s>"),
        ({"messages": CHAT[1:3]}, "<s>user:\nSay yes\nassistant:\nyes</s>\n", "yes</s>"),
    ],
)
def test_the_loss_is_on_the_answers(jsonl, load, parts, row, whole, labelled):
    assert parts(load(jsonl(row))) == (whole, labelled)


def test_a_missing_chat_template_is_noted(jsonl, load):
    assert "no chat template" in load(jsonl({"messages": CHAT})).notes[0]


def test_answers_are_found_under_a_template_that_treats_the_last_turn_apart(jsonl, load, parts):
    template = "{% for m in messages %}[{{ m.role }}]{{ '(thinking)' if loop.last }}{{ m.content }}</s>{% endfor %}"
    data = load(jsonl({"messages": CHAT}), template=template)
    assert parts(data)[1] == "yes</s>sì</s>"
    assert not data.notes


def test_tool_calls_are_learned_whether_or_not_the_template_knows_them(jsonl, load, parts):
    template = (
        "{{ tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls %}x={{ call.function.arguments.x }}{% endfor %}</s>{% endfor %}"
    )
    assert parts(load(jsonl(TOOL_CHAT), template=template))[1] == "x=1</s>A</s>"
    unaware = load(jsonl(TOOL_CHAT), template="{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}")
    assert parts(unaware)[1] == '{"arguments": {"x": 1}, "name": "f"}</s>A</s>'
    assert "no place for tools" in unaware.notes[0]


def test_a_field_of_a_turn_reaches_the_template_or_is_named(jsonl, load, parts):
    template = "{% for m in messages %}{{ m.mood }}{{ m.content }}</s>{% endfor %}"
    data = load(jsonl({"messages": [USER | {"mood": "!", "seen": False}, ANSWER]}), template=template)
    assert (parts(data)[0], data.notes) == ("!Q</s>A</s>", ["Fields of turns that are not used: `seen`."])


def test_a_huge_row_is_truncated_like_a_small_one(jsonl, load, parts):
    huge, small = (load(jsonl({"prompt": "Q", "completion": "ab" * n}), max_length=50) for n in (2_000_000, 50))
    assert (parts(huge), huge.notes) == (parts(small), small.notes)


def test_lengths_give_examples_of_those_lengths(save):
    workload = Workload(data=Data(None, lengths=save("lengths.csv", "Tokens; labelled_last\n\n10;4\n")))
    (example,) = dataset.encode(dataset.read(workload.data, 0), workload, None, 260, None).shuffled
    assert (len(example), example.labels) == (10, 4)


@pytest.mark.parametrize(
    ("keys", "printed", "named"),
    [
        ("name description", "tools | tojson", None),
        ("description name", "tools | tojson(indent=2)", "order description, name"),
        ("name description remarks", "tools | tojson", "unusual keys"),
        ("remarks description name", "tools[0].function.name ~ tools[0].function.description", None),
    ],
)
def test_keys_of_a_tool_that_change_its_tokens_are_noted(jsonl, load, keys, printed, named):
    template = "{{ " + printed + " }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    tool = {"type": "function", "function": {key: f"its {key}" for key in keys.split()}}
    notes = load(jsonl({"messages": [USER, ANSWER], "tools": [tool]}), template=template).notes
    assert [named in note for note in notes] == [True] * bool(named)
