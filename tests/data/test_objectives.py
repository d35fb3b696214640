"""Data for another objective is refused, with a pointer to `sweeper tune`."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from sweeper.errors import BadInput

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT, PAIR = {"messages": [USER, ANSWER]}, {"prompt": "Q", "completion": "A"}


def asking(part):
    return {"messages": [{"role": "user", "content": [part]}, ANSWER]}


OTHERS = [
    ("preference pairs", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    ("preference pairs", CHAT | {"chosen": ANSWER, "rejected": ANSWER}),
    ("preference pairs", {"instruction": "Q", "output": "A", "Chosen Response": "A", "rejected_response": "B"}),
    ("preference pairs", {"input": {"messages": [USER]}, "preferred_output": "A", "non_preferred_output": "B"}),
    ("KTO", PAIR | {"label": False}),
    ("KTO", PAIR | {"label": 1}),
    ("KTO", CHAT | {"kto_tag": True}),
    ("process reward", {"prompt": "Q", "completions": ["A"], "labels": [True]}),
    ("GRPO", {"prompt": [USER]}),
    ("images", CHAT | {"images": ["a.jpg"]}),
    ("images", {"image": "a.jpg", "text": "A caption."}),
    ("sound", CHAT | {"audios": ["a.wav"]}),
    ("images", {"messages": [USER | {"images": ["a.jpg"]}, ANSWER]}),
    ("images", asking({"type": "image"})),
    ("images", asking({"image": {"format": "png"}})),
    ("images", asking({"inlineData": {"mimeType": "image/png"}})),
]


@pytest.mark.parametrize(("what", "row"), OTHERS)
def test_another_objective_is_refused_in_any_container(jsonl, load, what, row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([json.loads(as_uniform(row))]), "rows.parquet")
    for path in (jsonl(row), "rows.parquet"):
        with pytest.raises(BadInput, match=rf"(?s){what}.*sweeper tune"):
            load(path)


def as_uniform(row):
    """Parquet needs all contents to have one type."""
    has_parts = isinstance(row.get("messages", [USER])[0]["content"], list)
    return json.dumps({"messages": row["messages"][:1]} if has_parts else row)


def test_a_table_is_refused_too(refusal):
    assert "KTO" in refusal("a.csv", "prompt,completion,label\nQ,A,FALSE\n")
    assert "preference pairs" in refusal("a.csv", "prompt,chosen,rejected\nQ,A,B\n")


@pytest.mark.parametrize(
    ("row", "columns", "unused"),
    [
        ({"text": "A", "label": 1}, {}, "`label`"),
        (PAIR | {"label": "maths", "rejected": False}, {}, "`label`, `rejected`"),
        (CHAT | {"images": []}, {}, "`images`"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}, "`rejected`"),
    ],
)
def test_what_only_looks_like_one_is_read_and_so_are_named_columns(jsonl, load, row, columns, unused):
    assert f"Columns that are not used: {unused}." in load(jsonl(row), columns=columns).notes
