"""The preview and the notes say what was found and changed."""

import subprocess
import sys

import pytest

from sweeper.errors import BadInput


def test_the_preview_and_the_count_of_dropped_rows(save, load):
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


def test_truncated_and_dropped_rows_are_counted(jsonl, load):
    rows = [{"text": "a" * 50}, {"prompt": "p" * 50, "completion": "c"}, {"text": "b"}]
    data = load(jsonl(*rows), max_length=20)
    assert sorted(map(len, data.shuffled)) == [3, 20]
    assert [note.split(" rows were ")[0] for note in data.notes] == ["2 of 3", "1 of 3"]
    with pytest.raises(BadInput, match="within its first 20 tokens"):
        load(jsonl(rows[1]), max_length=20)


@pytest.mark.parametrize(
    ("answer", "named"),
    [("a\u00a0b", "no-break spaces"), ("it\u2019s", "curly quotes"), ("a\0", "control characters"), ("a ", "stray")],
)
def test_what_changes_the_tokens_is_kept_as_typed_and_named(jsonl, load, answer, named):
    plain, odd = (load(jsonl({"prompt": "Q: ", "completion": text})) for text in ("a b", answer))
    assert not plain.notes
    assert f"kept as typed, with its {named}" in odd.notes[0]
    assert odd.shuffled[0].labels == len(answer.encode()) + 1  # its bytes, and EOS


def test_such_characters_are_counted_in_every_part_of_a_chat(jsonl, load):
    turns = [{"role": "user", "content": [{"text": None}]}, {"role": "assistant", "content": "a\u00a0b"}]
    notes = load(jsonl({"messages": turns, "tools": [{"name": "f", "description": "c\u00a0d"}]})).notes
    assert "The text is kept as typed, with its no-break spaces (2)." in notes


def test_reading_loads_no_heavy_library(pytestconfig):
    code = "import sys, sweeper.data.dataset; assert not {'torch', 'transformers', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)
