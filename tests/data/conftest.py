"""Fixtures that save small data files in a temporary folder and load them."""

import json
from pathlib import Path

import pytest

from sweeper.config import Data, Workload
from sweeper.data import dataset
from sweeper.errors import BadInput
from sweeper.models.byte_tokenizer import byte_tokenizer


@pytest.fixture(autouse=True)
def _in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def save():
    def save(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return save


@pytest.fixture(scope="session")
def jsonl(save):
    return lambda *rows, name="rows.jsonl": save(name, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="session")
def load(tokenizer):
    def load(path, vocabulary=260, context=1000, template=None, **settings):
        workload = Workload(data=Data(path, **settings))
        source = dataset.read(workload.data, 0)
        tokenizer.chat_template = template
        return dataset.encode(source, workload, tokenizer if source.needs_tokenizer else None, vocabulary, context)

    return load


@pytest.fixture(scope="session")
def parts(tokenizer):
    """The whole text and the labelled text of a data set's only example."""

    def parts(data):
        (example,) = data.shuffled
        return tokenizer.decode(example.ids), tokenizer.decode(example.ids[example.labelled])

    return parts


@pytest.fixture(scope="session")
def refusal(save, load):
    """The message with which a file is refused. It must name the file."""

    def refusal(name, content):
        with pytest.raises(BadInput) as raised:
            load(save(name, content))
        assert name in str(raised.value)
        return str(raised.value)

    return refusal
