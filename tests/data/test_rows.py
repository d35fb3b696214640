"""Each form gives the right text and labels, and bad values are refused."""

import pytest

from sweeper.errors import BadInput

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


BAD_FILES = [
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
