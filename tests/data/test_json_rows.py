"""JSON is streamed with line numbers, within the limits on size and depth."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.data import files, json_rows
from sweeper.data.json_rows import MAX_DEPTH

texts = st.text(st.sampled_from('a{}[]"\\\n é😀')) | st.just("\\ud800")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
LAYOUTS = [
    json.dumps,
    lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    lambda rows: "\n".join(map(json.dumps, rows)),
    lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
]


@given(
    st.lists(st.dictionaries(texts, values, min_size=1, max_size=3), max_size=4),
    st.integers(1, 20),
    st.sampled_from(LAYOUTS),
)
def test_streamed_json_does_not_depend_on_where_chunks_end(save, rows, chunk, layout):
    with patch.object(json_rows, "CHUNK_CHARACTERS", chunk):
        found = list(json_rows.read_json(Path(save("a.json", text := layout(rows)))))
    assert json.dumps([value for _, value in found]) == json.dumps(rows)
    assert all(text.splitlines()[where.number - 1].lstrip("[ ").startswith("{") for where, _ in found)


@pytest.mark.parametrize("escape", [r"\ud800", r"\uD83Dx", r"\ud800\u0041", r"\\\ud800", r"\udc00"])
def test_an_unpaired_surrogate_in_an_array_is_refused(refusal, escape):
    assert "line 2: `text` holds half of a surrogate" in refusal("a.json", '[\n{"text": "' + escape + '"}]')


def test_the_size_limit_is_per_row(save, load, refusal, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    row = {"text": "a" * 88}
    assert len(load(save("a.json", json.dumps([row] * 5))).shuffled) == 5
    assert "line 1: longer than the limit of 100" in refusal("a.json", json.dumps([row, {"text": "a" * 89}]))


@pytest.mark.parametrize("layout", ["ROW\n\ufeffROW", "ROWROW", "[ROW, ROW]", "[ROW, ROW,\n]"])
def test_nan_concatenated_files_and_a_trailing_comma_are_read(save, load, layout):
    assert len(load(save("a.json", layout.replace("ROW", '{"prompt": NaN, "completion": "A"}'))).shuffled) == 2


BAD_FILES = [
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON: the array is never closed"),
    ("a.json", '[{"text": "a"} {"text": "b"}]', "expected a comma"),
    ("a.json", '["a"]', "found a string"),
    ("a.jsonl", "[" * 1_000_000, "limit of 64 levels"),
    ("a.jsonl", '{"text": "a", "b": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "limit of 64 levels"),
    ("a.json", '[{"b": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}]", "limit of 64 levels"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows the array"),
    ("a.json", '[{"text": ' + "1" * 5000 + "}]", "digits"),
    ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "thousands of digits"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)


def chats(**last_turn):
    turns = [
        ("user", "Double {}."),
        ("assistant", "Twice {}."),
        ("user", "And again?"),
        ("assistant", "Four times {}."),
    ]
    found = [[{"role": role, "content": text.format(number)} for role, text in turns] for number in range(3)]
    return [[*chat[:-1], chat[-1] | last_turn] for chat in found]


def labelled_text(data):
    return sorted((example.ids.tolist(), example.labelled.tolist()) for example in data.shuffled)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bare_lists_of_turns_are_chats(save, load, layout):
    named = load(save("named.jsonl", layout([{"messages": chat} for chat in chats()])))
    assert labelled_text(load(save("bare.jsonl", layout(chats())))) == labelled_text(named)


@pytest.mark.parametrize("switch", [{"loss": False}, {"train": False}, {"training": "false"}, {"loss_scale": 0.0}])
def test_a_turn_whose_loss_is_switched_off_is_not_labelled(save, load, switch):
    own, weighted, plain = (
        labelled_text(load(save("a.json", json.dumps(chats(**keys))))) for keys in (switch, {"weight": 0}, {})
    )
    assert own == weighted != plain
