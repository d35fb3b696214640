import shutil

import pytest
from command import ROOT

from sweeper.launch import stages
from sweeper.records import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(shutil.copytree(ROOT / "tests/released/folder", tmp_path / "my out"))


@pytest.fixture
def report(folder):
    return stages.judged(folder, folder.read_manifest())
