"""From a user's rows to examples."""

import json

import pytest

from sweeper.config.workload import Data, Workload
from sweeper.data import dataset, sampling
from sweeper.data.byte_tokenizer import byte_tokenizer
from sweeper.data.steps import make_steps
from sweeper.errors import BadInput

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "sì"},
]


def encode(tmp_path, rows, tokenizer=None, **settings):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    workload = Workload(data=Data(str(path), **settings))
    return dataset.encode(dataset.read(workload.data, 0), workload, tokenizer or byte_tokenizer(), 260, 1000)


def parts(example):
    return byte_tokenizer().decode(example.ids), byte_tokenizer().decode(example.ids[example.labelled])


@pytest.mark.parametrize(
    ("row", "whole", "labelled"),
    [
        ({"text": "abc"}, "<s>abc</s>", "abc</s>"),
        ({"text": "<s>abc</s>"}, "<s>abc</s>", "abc</s>"),
        ({"prompt": "é? ", "completion": "è!"}, "<s>é? è!</s>", "è!</s>"),
        ({"messages": CHAT[1:3]}, "<s>user:\nSay yes\nassistant:\nyes</s>\n", "yes</s>"),
    ],
)
def test_the_loss_is_on_the_answers(tmp_path, row, whole, labelled):
    assert parts(encode(tmp_path, [row]).shuffled[0]) == (whole, labelled)


def test_a_missing_chat_template_is_noted(tmp_path):
    assert "no chat template" in encode(tmp_path, [{"messages": CHAT}]).notes[0]


def test_answers_are_found_under_a_template_that_treats_the_last_turn_apart(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ '(thinking)' if loop.last }}{{ m.content }}</s>{% endfor %}"
    )
    data = encode(tmp_path, [{"messages": CHAT}], tokenizer)
    assert parts(data.shuffled[0])[1] == "yes</s>sì</s>"
    assert not data.notes


def test_truncated_and_dropped_rows_are_counted(tmp_path):
    rows = [{"text": "a" * 50}, {"prompt": "p" * 50, "completion": "c"}, {"text": "b"}]
    data = encode(tmp_path, rows, max_length=20)
    assert sorted(map(len, data.shuffled)) == [3, 20]
    assert [note.split(" rows were ")[0] for note in data.notes] == ["2 of 3", "1 of 3"]
    with pytest.raises(BadInput, match="within its first 20 tokens"):
        encode(tmp_path, rows[1:2], max_length=20)


def test_a_sample_misses_none_of_the_longest_rows(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 10)
    found = sampling.sample((range(n % 997) for n in range(3000)), seed=0)
    assert (len(found.shuffled), found.total) == (10, 3000)
    assert max(map(len, found.shuffled + found.longest)) == 996


def test_the_checked_step_holds_the_longest_example_and_short_data_cycles(tmp_path):
    examples = encode(tmp_path, [{"text": "a" * n} for n in (8, 498, 18)]).shuffled
    steps = make_steps(examples, [], step_tokens=100, timed_steps=5)
    assert sorted(map(len, steps.check)) == [10, 20, 500]
    assert len(steps.timed) == 5
    assert all(steps.timed)
