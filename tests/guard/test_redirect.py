"""Redirected, Python sees what it would see on a copy of the files, and the files themselves stay as they are."""

import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

import pyarrow
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.guard import redirect

paths = st.lists(st.sampled_from(["a", "b", "file", "link"]), min_size=1, max_size=3).map("/".join)


def append(path, _):
    with open(path, "a") as file:  # noqa: PTH123
        file.write("more")


def write_from_inside(path, _):
    start = Path.cwd()
    os.chdir(path)
    Path("../file").write_text(Path.cwd().name)
    os.chdir(start)


ACTS = {
    "write": lambda path, _: Path(path).write_text("new"),
    "append": append,
    "create": lambda path, _: Path(path).touch(exist_ok=False),
    "truncate": lambda path, _: os.truncate(path, 1),
    "chmod": lambda path, _: Path(path).chmod(0o751) if Path(path).is_file() else None,
    "unlink": lambda path, _: Path(path).unlink(),
    "mkdir": lambda path, _: Path(path).mkdir(),
    "makedirs": lambda path, _: Path(path).mkdir(parents=True, exist_ok=True),
    "rmdir": lambda path, _: Path(path).rmdir(),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "replace": lambda path, other: Path(path).replace(other),
    "copy": shutil.copy2,
    "symlink": lambda path, _: Path(path).symlink_to("a"),
    "chdir": write_from_inside,
}


def plant(folder):
    (folder / "a/b").mkdir(parents=True)
    for name in ("file", "a/file", "a/b/file"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("a/b")


def tree(folder):
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in folders + names):
            content = path.readlink() if path.is_symlink() else path.is_dir() or (path.read_text(), path.stat().st_mode)
            found[str(path.relative_to(folder))] = content
    return found


def in_process(work, folder, changes):
    def run():
        os.chdir(folder)
        libraries = redirect.install(str(changes), str(changes)) if changes else {}
        sender.send(work(libraries))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


@settings(max_examples=120, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(ACTS)), paths, paths), max_size=12))
def test_any_operations_give_what_they_would_on_a_copy(acts):
    def work(_):
        outcomes, start = [], Path.cwd()
        for name, path, other in acts:
            try:
                ACTS[name](path, other)
                outcomes.append(True)
            except OSError:
                outcomes.append(False)
                os.chdir(start)
        return outcomes, tree(start)

    with tempfile.TemporaryDirectory() as name:
        own, copy = Path(name, "own"), Path(name, "copy")
        plant(own)
        plant(copy)
        before = tree(own)
        assert in_process(work, own, Path(name, "changes")) == in_process(work, copy, None)
        assert tree(own) == before


def test_weights_and_data_sets_that_it_saves_can_be_loaded(tmp_path):
    def work(libraries):
        libraries["torch.serialization"](torch.serialization)
        libraries["safetensors"](safetensors)
        libraries["pyarrow"](pyarrow)
        torch.save(torch.ones(1), "file")
        safetensors.torch.serialize_file = safetensors.serialize_file  # as if it were imported only now
        safetensors.torch.save_file({"one": torch.ones(1)}, "a/file")
        Path("a/b/file").write_bytes(b"table")
        with safetensors.safe_open("a/file", "pt") as file:
            return torch.load("file").item(), file.get_tensor("one").item(), pyarrow.memory_map("a/b/file").read()

    plant(own := tmp_path / "own")
    before = tree(own)
    assert in_process(work, own, tmp_path / "changes") == (1, 1, b"table")
    assert tree(own) == before
