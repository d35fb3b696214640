"""The same rows give the same examples however they are saved, and no input crashes a reader."""

import csv
import gzip
import io
import json
import sys
from contextlib import suppress

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.data import reading
from sweeper.errors import BadInput
from sweeper.records.examples import fingerprint

AWKWARD = ["NA", "null", "007", "text", 'a "b"', "a,b;c\td", " a ", "a\r\nb", "a\u2028b", "[1]", "日本語", "😀"]
texts = st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
answers = texts.filter(str.strip)
ids = st.lists(st.integers(0, 255), min_size=2, max_size=9)


def chat(role, content, user, assistant):
    turn = st.tuples(texts, answers).map(lambda t: [{role: user, content: t[0]}, {role: assistant, content: t[1]}])
    return st.lists(turn, min_size=1, max_size=2).map(lambda turns: [message for turn in turns for message in turn])


FORMS = [
    {"text": answers},
    {"prompt": texts | st.none(), "completion": answers},
    {"question": texts, "answer": answers},
    {"instruction": texts, "input": texts | st.none(), "output": answers},
    {"messages": chat("role", "content", "user", "assistant")},
    {"conversations": chat("from", "value", "human", "gpt")},
    {"instruction": texts, "context": texts, "response": answers, "system": texts},
    {"input_ids": ids},
]
tables = st.one_of(st.lists(st.fixed_dictionaries(form), min_size=1, max_size=5) for form in FORMS)
KEYS = ["role", "content", "text", "parts", "type", "name", "tool_calls", "function", "toolUse", "toolResult", "tools"]
OPTIONAL = ["tools", "system", "history", "chat_template_kwargs", "toolConfig", "seq_lengths", "completion_mask"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def examples(save, load):
    return lambda name, content: fingerprint(load(save(name, content), context=None).shuffled)


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_table(rows, separator, title):
    file = io.StringIO(newline="")
    writer = csv.writer(file, delimiter=separator)
    writer.writerows([["Training data"], []] if title else [])
    writer.writerow(rows[0])
    cells = [[row[name] for name in rows[0]] for row in rows]
    writer.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in row] for row in cells)
    return file.getvalue()


@st.composite
def saved_files(draw, rows):
    rename = draw(st.sampled_from([str, str.upper, str.title, "{} ".format]))
    rows = [{rename(name): value for name, value in row.items()} for row in rows]
    for _ in range(draw(st.integers(0, 2))):
        rows.insert(draw(st.integers(0, len(rows))), dict.fromkeys(rows[0]))
    ending = draw(st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet", "arrow"]))
    if ending in ("parquet", "arrow"):
        write = pyarrow.parquet.write_table if ending == "parquet" else pyarrow.feather.write_feather
        pieces = {"row_group_size" if ending == "parquet" else "chunksize": 2}
        write(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **pieces)
        content = file.getvalue()
    else:
        if ending in ("csv", "tsv"):
            separators = ",;" if len(rows[0]) > 1 else ","  # a single column would not show that it is ";"
            text = as_table(rows, "\t" if ending == "tsv" else draw(st.sampled_from(separators)), draw(st.booleans()))
        else:
            text = as_jsonl(rows) if ending == "jsonl" else json.dumps(rows, indent=1, ensure_ascii=False)
            text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r", "\n\n"])))
        content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
    packed = {"": content, ".gz": gzip.compress(content, mtime=0), ".zst": pyarrow.compress(content, "zstd", True)}
    packing = draw(st.sampled_from(list(packed)))
    return f"a.{ending}{packing}", packed[packing]


@settings(max_examples=300)
@given(tables, st.data())
def test_the_same_rows_give_the_same_examples(examples, rows, data):
    assert examples(*data.draw(saved_files(rows))) == examples("a.jsonl", as_jsonl(rows).encode())


@settings(max_examples=300)
@given(tables, st.data())
def test_a_damaged_file_is_read_or_refused(examples, rows, data):
    name, content = data.draw(saved_files(rows))
    start = data.draw(st.integers(0, len(content)))
    rest = data.draw(st.sampled_from([b"", content[start + 1 :]]))
    with suppress(BadInput):
        examples(name, content[:start] + data.draw(st.binary(max_size=3)) + rest)


@settings(max_examples=200)
@given(st.sampled_from(FORMS).flatmap(lambda form: st.fixed_dictionaries(dict.fromkeys(form, values))))
def test_any_value_in_any_column_is_read_or_refused(examples, row):
    with suppress(BadInput):
        examples("a.jsonl", as_jsonl([row]).encode())


@settings(max_examples=200)
@given(tables, st.sampled_from(OPTIONAL), values)
def test_any_value_in_an_optional_column_is_read_or_refused(examples, rows, name, value):
    with suppress(BadInput):
        examples("a.jsonl", as_jsonl([rows[0] | {name: value}]).encode())


@given(st.sampled_from(["a.txt", "a.bin", "a.csv", "a"]), st.binary(max_size=200))
def test_any_bytes_are_read_or_refused(examples, name, content):
    with suppress(BadInput):
        examples(name, content)


def test_a_hub_data_set_is_streamed_up_to_a_limit(jsonl, load, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(reading, "MAX_HUB_ROWS", 3)
    rows = [{"text": f"row {number}"} for number in range(5)]
    (tmp_path / "set").mkdir()
    jsonl(*rows, name="set/test.jsonl")
    data = load(f"hub:{tmp_path / 'set'}", split="test")
    assert fingerprint(data.shuffled) == fingerprint(load(jsonl(*rows[:3])).shuffled)
    assert "first 3 rows" in data.notes[0]
    with pytest.raises(BadInput, match=r"data.split=train.*test"):
        load(f"hub:{tmp_path / 'set'}")


def test_hub_settings_are_never_ignored(jsonl, load, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BadInput, match=r"\.\[hub\]"):
        load("hub:org/name")
    with pytest.raises(BadInput, match="are for data=hub:"):
        load(jsonl({"text": "a"}), split="test")


BAD_FILES = [
    ("a.xlsx", b"PK\x03\x04", "a workbook"),
    ("a.tar", b"a.jsonl".ljust(257, b"\0") + b"ustar  \0", "a tar archive"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
