"""CSV and Parquet files are read as people save them."""

import pytest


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
def test_a_table_as_people_type_it(save, load, parts, content):
    assert parts(load(save("rows.csv", content)))[0] == "<s>Qé</s>"


BAD_FILES = [
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: has 3 cells"),
    ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a cell's quotes"),
    ("a.csv", "prompt,completion\n", "is empty"),
    ("a.csv", "body\nOne\nTwo, three\n", "line 1: found `body`"),
    ("a.csv", "My rows\n\ntitle;body\na;b\n", "line 3: found `title`, `body`"),
    ("a.parquet", "PAR1 and no more", "damaged"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
