import shutil

import pytest
from command import ROOT

from sweeper.records import Folder
from sweeper.report import outputs


@pytest.fixture
def folder(tmp_path):
    return Folder(shutil.copytree(ROOT / "tests/released/folder", tmp_path / "my out"))


@pytest.fixture
def report(folder):
    return outputs.build(folder, folder.read_manifest())
