"""Outside the supported versions, the message names the one that is needed."""

import tomllib
from types import SimpleNamespace

import pytest
from command import ROOT

from sweeper import versions
from sweeper.errors import BadInput


def test_the_range_is_the_one_that_pip_is_given():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for library, oldest in versions.OLDEST.items():
        assert f"{library}>={oldest}" in [each.partition(",")[0] for each in dependencies]
    assert f"transformers=={versions.NEWEST_TESTED}" in (ROOT / "scripts/constraints.txt").read_text().split()


@pytest.mark.parametrize(
    ("library", "version", "needed"),
    [
        ("transformers", "4.46.3", "'transformers>=4.57.1,<6'"),
        ("transformers", "6.0.0.dev0", "'transformers>=4.57.1,<6'"),
        ("accelerate", "1.1.1", "'accelerate>=1.3'"),
        ("torch", "2.9.1+cu128", "'torch>=2.11'"),
    ],
)
def test_another_version_is_refused(library, version, needed, monkeypatch):
    versions.require_supported()
    found = [SimpleNamespace(version=version)]
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: found if name == library else [])
    with pytest.raises(BadInput, match=f"pip install {needed}"):
        versions.require_supported()
