"""Plain text and token shards are cut into windows."""

import gzip

import numpy as np
import pytest

from sweeper.data import streams
from sweeper.records.examples import fingerprint


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


@pytest.mark.parametrize(("context", "given", "length"), [(100, None, 100), (4096, None, 1024), (4096, 2000, 2000)])
def test_streams_are_cut_into_windows(save, load, context, given, length):
    for path in (save("prose.txt", "Some words.\n" * 4000), "bundled:shard.bin"):
        sizes = sorted(map(len, load(path, 50_257, context, max_length=given).shuffled))
        assert set(sizes[1:]) == {length}


def test_text_is_all_there_however_it_was_saved(save, load, parts):
    text = "\n".join(f"Línea {number}" for number in range(5000))
    clean = load(save("a.txt", text), context=None, max_length=100_000)
    assert parts(clean) == (f"<s>{text}</s>", f"{text}</s>")
    saved = save("b.txt.gz", gzip.compress((text + "\n\n").replace("\n", "\r\n").encode("utf-16")))
    assert fingerprint(load(saved, context=None, max_length=100_000).shuffled) == fingerprint(clean.shuffled)


def test_every_layout_of_ids_gives_the_same_windows(save, load, monkeypatch):
    ids = list(range(250))
    contents = [shard(ids), shard(ids, 20240801, 7, "<u4"), np.array(ids, "<u2").tobytes(), gzip.compress(shard(ids))]
    for content in contents:
        data = load(save("ids.bin", content), max_length=100)
        assert sorted(example.ids.tolist() for example in data.shuffled) == [ids[:100], ids[100:200], ids[200:]]
    assert "wrapped" in load("ids.bin", vocabulary=100_000).notes[0]
    monkeypatch.setattr(streams, "MAX_TOKENS", 200)
    assert load("ids.bin", max_length=100).notes == ["Of 3 windows, a sample of 2 was used."]


BAD_FILES = [
    ("a.dat", b"\x01\0\0\x02", "not plain text"),
    ("a.bin", shard([1, 2, 3])[:-2], "promises 3 ids"),
    ("a.bin", shard([1, 2], version=2), "version 2"),
    ("a.bin", shard([1, 300]), "holds id 300"),
    ("a.bin", shard([1]), "fewer than two"),
    ("a.bin", b"abc", "odd number"),
    ("a.bin", np.arange(70_000, 70_100, dtype="<u4").tobytes(), "wider than 16 bits"),
    ("a.dat", np.array([40, 716, 11, 290, 262], "<u2").tobytes(), "must end in .bin"),
    ("a.txt", "a line\nb\0", "line 2: holds a zero byte"),
    ("a.txt", "一个 example".encode("utf-16-le"), "no byte-order mark"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    assert words in refusal(name, content)
