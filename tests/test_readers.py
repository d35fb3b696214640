"""Containers, forms and streams: what each gives, and what each refuses."""

import gzip
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from sweeper.config.workload import Data, Workload
from sweeper.data import dataset, decoding, hub, sampling, windows
from sweeper.data.byte_tokenizer import byte_tokenizer
from sweeper.data.json_values import MAX_DEPTH
from sweeper.errors import BadInput
from sweeper.records.examples import fingerprint

tokenizer = cache(byte_tokenizer)
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
TOOL_CHAT = {"messages": [USER, CALL, {"role": "tool", "content": "7"}, ANSWER], "tools": [{"name": "f"}]}
CHAT_TEXT = "<s>user:\nQ\nassistant:\nA</s>\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def jsonl(*rows, name="rows.jsonl"):
    return save(name, "".join(json.dumps(row) + "\n" for row in rows))


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


def load(path, vocabulary=260, context=1000, template=None, **settings):
    workload = Workload(data=Data(path, **settings))
    source = dataset.read(workload.data, 0)
    tokenizer().chat_template = template
    return dataset.encode(source, workload, tokenizer() if source.needs_tokenizer else None, vocabulary, context)


def parts(data):
    (example,) = data.shuffled
    return tokenizer().decode(example.ids), tokenizer().decode(example.ids[example.labelled])


@pytest.mark.parametrize(
    ("row", "whole"),
    [
        ({"question": "Q", "answer": "A"}, "<s>QA</s>"),
        ({"Input ": "Q", "OUTPUT": "A", "text": "other"}, "<s>QA</s>"),
        ({"prompt": 42, "completion": "A"}, "<s>42A</s>"),
        ({"instruction": "Q", "input": None, "output": "A"}, "<s>### Instruction:\nQ\n\n### Response:\nA</s>"),
        (
            {"instruction": "Q", "input": "I", "output": "A"},
            "<s>### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\nA</s>",
        ),
        ({"conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT_TEXT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWER]}, CHAT_TEXT),
        ({"messages": [{"content": "Q"}, {"content": "A"}]}, CHAT_TEXT),
        ({"prompt": [USER], "completion": [ANSWER]}, CHAT_TEXT),
        ({"messages": [USER, ANSWER], "system": "S"}, "<s>system:\nS\n" + CHAT_TEXT[3:]),
        ({"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER]}, CHAT_TEXT + CHAT_TEXT[3:]),
    ],
)
def test_each_form_has_its_loss_on_the_answer(row, whole):
    assert parts(load(jsonl(row))) == (whole, "A</s>")


def test_tool_calls_are_learned_whether_or_not_the_template_knows_them():
    template = (
        "{{ tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls %}x={{ call.function.arguments.x }}{% endfor %}</s>{% endfor %}"
    )
    assert parts(load(jsonl(TOOL_CHAT), template=template))[1] == "x=1</s>A</s>"
    unaware = load(jsonl(TOOL_CHAT), template="{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}")
    assert parts(unaware)[1] == '{"arguments": {"x": 1}, "name": "f"}</s>A</s>'
    assert "no place for tools" in unaware.notes[0]


def test_ready_ids_need_no_tokenizer_and_lose_their_padding():
    row = {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}
    assert load(jsonl(row)).preview[2].endswith(": 5 6 ⟦7⟧")
    with pytest.raises(BadInput, match="line 1: holds id 7, but the model has 7 ids"):
        load(jsonl(row), vocabulary=7)


def test_other_columns_are_one_setting():
    path = save("rows.csv", "Kind,Body,Answer\ntext,Q,A\n")
    with pytest.raises(BadInput, match="line 1: found `Kind`, `Body`, `Answer`"):
        load(path)
    assert parts(load(path, columns={"prompt": "body"})) == ("<s>QA</s>", "A</s>")
    assert parts(load(path, columns={"text": "Body"}))[0] == "<s>Q</s>"
    with pytest.raises(BadInput, match="Did you mean 'prompt'"):
        load(path, columns={"promt": "Body"})
    with pytest.raises(BadInput, match="no form has together"):
        load(path, columns={"prompt": "Body", "text": "Kind"})


def test_the_preview_and_the_count_of_dropped_rows():
    data = load(save("rows.csv", "prompt;completion\nQ\x1b;NA\n;\nlost;\n"))
    assert data.preview == [
        "rows.csv: CSV, holding prompt/completion",
        "2 rows: 6 to 6 tokens, median 6, 50% labelled",
        "An example, with the loss on ⟦this⟧: <s>Q\\x1b⟦NA</s>⟧",
    ]
    assert data.notes == [
        "1 of 2 rows were dropped: they have no answer to learn from. The first is rows.csv, line 4.",
        "The text is kept as typed, with its control characters.",
    ]


@pytest.mark.parametrize(
    "content",
    [
        'prompt, completion\nQ, "é"\n',
        'prompt,completion \nQ,"é" \n',
        "sep=;\nprompt;completion;\nQ;é;\n;;\n",
        "prompt,completion\n\ufeffprompt,completion\nQ,e\u0301",
        "prompt\tcompletion\nQ\té\n".encode("utf-16-be"),
    ],
)
def test_a_table_as_people_type_it(content):
    assert parts(load(save("rows.csv", content)))[0] == "<s>Qé</s>"


def test_shards_give_the_rows_of_one_file(tmp_path):
    rows = [{"text": f"row {number}"} for number in range(9)]
    (tmp_path / "parts").mkdir()
    jsonl(*rows[4:], name="parts/1.jsonl")
    jsonl(*rows[:4], name="parts/0.jsonl")
    save("parts/README.md", "About these")
    assert len({fingerprint(load(path).shuffled) for path in (jsonl(*rows), "parts", "parts/*.jsonl")}) == 1
    save("parts/notes.txt", "Prose")
    with pytest.raises(BadInput, match=r"mixes JSONL \(0.jsonl\) with plain text"):
        load("parts")
    with pytest.raises(BadInput, match="matches no file"):
        load("parts/*.csv")


@pytest.mark.parametrize(("context", "given", "length"), [(100, None, 100), (4096, None, 1024), (4096, 2000, 2000)])
def test_streams_are_cut_into_windows(context, given, length):
    for path in (save("prose.txt", "Some words.\n" * 4000), "bundled:shard.bin"):
        sizes = sorted(map(len, load(path, 50_257, context, max_length=given).shuffled))
        assert set(sizes[1:]) == {length}


def test_text_is_all_there_however_it_was_saved():
    text = "\n".join(f"Línea {number}" for number in range(5000))
    clean = load(save("a.txt", text), context=None, max_length=100_000)
    assert parts(clean) == (f"<s>{text}</s>", f"{text}</s>")
    saved = save("b.txt.gz", gzip.compress((text + "\n\n").replace("\n", "\r\n").encode("utf-16")))
    assert fingerprint(load(saved, context=None, max_length=100_000).shuffled) == fingerprint(clean.shuffled)


def test_every_layout_of_ids_gives_the_same_windows(monkeypatch):
    ids = list(range(250))
    contents = [shard(ids), shard(ids, 20240801, 7, "<u4"), np.array(ids, "<u2").tobytes(), gzip.compress(shard(ids))]
    for content in contents:
        data = load(save("ids.bin", content), max_length=100)
        assert sorted(example.ids.tolist() for example in data.shuffled) == [ids[:100], ids[100:200], ids[200:]]
    assert "wrapped" in load("ids.bin", vocabulary=100_000).notes[0]
    monkeypatch.setattr(windows, "MAX_TOKENS", 200)
    assert load("ids.bin", max_length=100).notes == ["Of 3 windows, a sample of 2 was used."]


BAD_FILES = [
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON: the array is never closed"),
    ("a.json", '[{"text": "a"} {"text": "b"}]', "expected a comma"),
    ("a.json", '["a"]', "found a string"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: holds a byte that is not UTF-8"),
    ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
    ("a.jsonl", '{"text": true}', "must be a string, but is a boolean"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "two columns are named `text`"),
    ("a.jsonl", "[" * 1_000_000, "limit of 64 levels"),
    ("a.jsonl", '{"text": "a", "b": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "limit of 64 levels"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "'image_url' has no text"),
    ("a.jsonl", '{"messages": [{"role": "user", "body": "a"}]}', "has `role`, `body`"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "No row of a.jsonl has an answer"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "unshifted"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [1]}', "1 items for 3 ids"),
    ("a.jsonl", '{"input_ids": [1, 2.5]}', "holds 2.5"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cut short"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: has 3 cells"),
    ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a cell's quotes"),
    ("a.csv", "prompt,completion\n", "is empty"),
    ("a.csv", "body\nOne\nTwo, three\n", "line 1: found `body`"),
    ("a.csv", "My rows\n\ntitle;body\na;b\n", "line 3: found `title`, `body`"),
    ("a.parquet", "PAR1 and no more", "damaged"),
    ("a.xlsx", b"PK\x03\x04", "a workbook"),
    ("a.dat", b"\x01\0\0\x02", "not plain text"),
    ("a.bin", shard([1, 2, 3])[:-2], "promises 3 ids"),
    ("a.bin", shard([1, 2], version=2), "version 2"),
    ("a.bin", shard([1, 300]), "holds id 300"),
    ("a.bin", shard([1]), "fewer than two"),
    ("a.bin", b"abc", "odd number"),
    ("a.bin", np.arange(70_000, 70_100, dtype="<u4").tobytes(), "wider than 16 bits"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(name, content, words):
    with pytest.raises(BadInput) as refusal:
        load(save(name, content))
    assert name in str(refusal.value)
    assert words in str(refusal.value)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_a_long_line_is_refused_before_its_end_is_read(monkeypatch, name, start):
    monkeypatch.setattr(decoding, "MAX_LINE_CHARACTERS", 200_000)
    with pytest.raises(BadInput, match="line 2: longer than the limit of 200,000"):
        load(save(name, start.encode() + b"a" * 2_000_000 + b"\xff"))


@pytest.mark.parametrize(
    ("answer", "named"),
    [("a\u00a0b", "no-break spaces"), ("it\u2019s", "curly quotes"), ("a\0", "control characters"), ("a ", "stray")],
)
def test_what_changes_the_tokens_is_kept_as_typed_and_named(answer, named):
    plain, odd = (load(jsonl({"prompt": "Q: ", "completion": text})) for text in ("a b", answer))
    assert not plain.notes
    assert f"kept as typed, with its {named}" in odd.notes[0]
    assert odd.shuffled[0].labels == len(answer.encode()) + 1  # its bytes, and EOS


def test_a_huge_row_is_truncated_like_a_small_one():
    huge, small = (load(jsonl({"prompt": "Q", "completion": "ab" * n}), max_length=50) for n in (2_000_000, 50))
    assert (parts(huge), huge.notes) == (parts(small), small.notes)


def test_the_longest_rows_are_held_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 1)
    monkeypatch.setattr(sampling, "MAX_LONG_CHARACTERS", 2000)
    assert list(map(len, sampling.sample(map(range, range(1000)), seed=0).longest)) == [998, 999]


def test_a_hub_data_set_is_streamed_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(hub, "MAX_ROWS", 3)
    rows = [{"text": f"row {number}"} for number in range(5)]
    (tmp_path / "set").mkdir()
    jsonl(*rows, name="set/test.jsonl")
    data = load(f"hub:{tmp_path / 'set'}", split="test")
    assert fingerprint(data.shuffled) == fingerprint(load(jsonl(*rows[:3])).shuffled)
    assert "first 3 rows" in data.notes[0]
    with pytest.raises(BadInput, match=r"data.split=train.*test"):
        load(f"hub:{tmp_path / 'set'}")


def test_hub_settings_are_never_ignored(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BadInput, match=r"sweeper\[hub\]"):
        load("hub:org/name")
    with pytest.raises(BadInput, match="are for data=hub:"):
        load(jsonl({"text": "a"}), split="test")


def test_reading_loads_no_heavy_library(pytestconfig):
    code = "import sys, sweeper.data.dataset; assert not {'torch', 'transformers', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)
