"""Columns are matched to forms, and their values are converted."""

import pytest

from sweeper.errors import BadInput


def test_other_columns_are_one_setting(save, load, parts):
    path = save("rows.csv", "Kind,Body,Answer\ntext,Q,A\n")
    with pytest.raises(BadInput, match="line 1: found `Kind`, `Body`, `Answer`"):
        load(path)
    assert parts(load(path, columns={"prompt": "body"})) == ("<s>QA</s>", "A</s>")
    assert parts(load(path, columns={"text": "Body"}))[0] == "<s>Q</s>"
    with pytest.raises(BadInput, match="Did you mean 'prompt'"):
        load(path, columns={"promt": "Body"})
    with pytest.raises(BadInput, match="no form has together"):
        load(path, columns={"prompt": "Body", "text": "Kind"})


BAD_FILES = [
    ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
    ("a.jsonl", '{"text": true}', "must be a string, but is a boolean"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "two columns are named `text`"),
    ("a.jsonl", '{"messages": ["a"]}', "must be a list of objects"),
    ("a.csv", "messages\nhello", "list written as JSON"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
