"""Each form gives the right text and labels, and bad values are refused."""

import pyarrow.parquet
import pytest

from sweeper.errors import BadInput
from sweeper.records.examples import fingerprint

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT_TEXT = "<s>user:\nQ\nassistant:\nA</s>\n"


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
        (
            {"instruction": "Q", "context": "I", "response": "A"},
            "<s>### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\nA</s>",
        ),
        ({"instruction": "Q", "output": "A", "history": []}, "<s>### Instruction:\nQ\n\n### Response:\nA</s>"),
        ({"instruction": "Q", "output": "A", "system": "S"}, "<s>system:\nS\n" + CHAT_TEXT[3:]),
        ({"prompt": "Q", "completion": [ANSWER]}, CHAT_TEXT),
        ({"conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT_TEXT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWER]}, CHAT_TEXT),
        ({"messages": [{"content": "Q"}, {"content": "A"}]}, CHAT_TEXT),
        ({"prompt": [USER], "completion": [ANSWER]}, CHAT_TEXT),
        ({"messages": [USER, ANSWER], "system": "S"}, "<s>system:\nS\n" + CHAT_TEXT[3:]),
        ({"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER]}, CHAT_TEXT + CHAT_TEXT[3:]),
    ],
)
def test_each_form_has_its_loss_on_the_answer(jsonl, load, parts, row, whole):
    assert parts(load(jsonl(row))) == (whole, "A</s>")


def test_ready_ids_need_no_tokenizer_and_lose_their_padding(jsonl, load):
    row = {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}
    assert load(jsonl(row)).preview[2].endswith(": 5 6 ⟦7⟧")
    with pytest.raises(BadInput, match="line 1: holds id 7, but the model has 7 ids"):
        load(jsonl(row), vocabulary=7)


def test_one_alpaca_row_with_a_history_makes_chats_of_all(jsonl, load):
    rows = (
        {"instruction": "Q", "input": "I", "output": "A", "history": [["P", "B"]]},
        {"instruction": "Q", "output": "A"},
    )
    chats = [USER | {"content": "P"}, ANSWER | {"content": "B"}, USER | {"content": "Q\nI"}, ANSWER], [USER, ANSWER]
    expected = load(jsonl(*({"messages": chat} for chat in chats)))
    assert fingerprint(load(jsonl(*rows)).shuffled) == fingerprint(expected.shuffled)


def test_a_packed_row_is_its_examples_again(jsonl, load):
    data = load(jsonl({"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 1, True, True], "seq_lengths": [3, 2]}))
    assert sorted((each.ids.tolist(), each.ids[each.labelled].tolist()) for each in data.shuffled) == [
        ([1, 2, 3], [3]),
        ([4, 5], [5]),
    ]


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ({"messages": [USER, ANSWER], "id": 7, "source": None, "tools": None}, "`id`, `source`"),
        ({"messages": [{"role": "system", "content": "S"}, USER, ANSWER], "system": "Other"}, "`system`"),
        ({"prompt": "Q", "completion": "A", "tools": [{"name": "f"}], "text": "QA"}, "`text`, `tools`"),
        ({"input_ids": [1, 2], "labels": [1, 2], "assistant_masks": [0, 1]}, "`assistant_masks`"),
    ],
)
def test_columns_that_play_no_part_are_named(jsonl, load, row, unused):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "rows.parquet")
    for path in (jsonl(row), "rows.parquet"):
        assert f"Columns that are not used: {unused}." in load(path).notes


BAD_FILES = [
    ("a.jsonl", '{"instruction": "Q", "output": "A", "history": [["Q"]]}', "must hold pairs"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "assistant_masks": [1]}', "`assistant_masks` has 1 items"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "seq_lengths": [2]}', "must add up to the 3 ids"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "'image_url' has no text"),
    ("a.jsonl", '{"messages": [{"role": "user", "body": "a"}]}', "has `role`, `body`"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "No row of a.jsonl has an answer"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "unshifted"),
    ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [1]}', "1 items for 3 ids"),
    ("a.jsonl", '{"input_ids": [1, 2.5]}', "(Expected `int`, got `float` - at `$[1]`"),
    ("a.jsonl", '{"input_ids": [1, -2]}', "cannot be negative"),
    ("a.jsonl", '{"input_ids": [1, 99999999999999999999]}', "too large"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
