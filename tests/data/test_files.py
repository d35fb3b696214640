"""Folders, patterns, compression, encodings and the line limit."""

import gzip
from pathlib import Path

import pyarrow
import pytest

from sweeper.data import files
from sweeper.errors import BadInput
from sweeper.records.examples import fingerprint


def zstd(content):
    """Two frames, as parallel compressors write."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:1], content[1:]))


def test_shards_give_the_rows_of_one_file(save, jsonl, load, tmp_path):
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


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_a_long_line_is_refused_before_its_end_is_read(save, load, monkeypatch, name, start):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 200_000)
    with pytest.raises(BadInput, match="line 2: longer than the limit of 200,000"):
        load(save(name, start.encode() + b"a" * 2_000_000 + b"\xff"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd])
def test_encoding_and_compression_are_recognised_whatever_the_name(save, encoding, pack):
    assert files.read_head(Path(save("a.txt", pack("a\r\né😀".encode(encoding))))) == "a\né😀"


BAD_FILES = [
    ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: holds a byte that is not UTF-8"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cut short"),
    ("a.jsonl.zst", zstd(b'{"text": "a"}\n' * 99)[:-9], "Truncated"),
    ("a.jsonl.zst", zstd(b'{"text": "a"}\n{"text": "caf\xe9"}'), "line 2: holds a byte that is not UTF-8"),
    ("a.txt", "Прилив в шесть".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ("a.txt", "潮は六時です\n".encode("utf-16-be"), "UTF-16 without a byte-order mark"),
    ("a.csv", "Приливы\n\ntext\na".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ("a.csv", b"text\n" + b"a\r\n" * 40_000 + b"\xe9\n", "line 40002: holds a byte that is not UTF-8"),
    ("a.json", b"[\n" + b" " * 200_000 + b'\n"\xe9"]', "line 3: holds a byte that is not UTF-8"),
    ("a.txt", "a\nb\ud800c".encode("utf-16", "surrogatepass"), "line 2: holds a byte that is not UTF-16"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
