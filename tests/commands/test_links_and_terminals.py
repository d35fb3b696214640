"""Commands on a folder, through a link that moves and on a terminal that is ASCII."""

import shutil
from pathlib import Path

from command import report_in, run

from sweeper.cli import main
from sweeper.launch import stages

RELEASED = Path(__file__).parents[1] / "released"


def test_a_link_that_moves_meanwhile_changes_no_other_folder(tmp_path, monkeypatch):
    first, other = (shutil.copytree(RELEASED / name, tmp_path / name) for name in ("folder", "tuned"))
    link, before, own_build = tmp_path / "LATEST", (other / "report.json").read_bytes(), stages.judged
    link.symlink_to(first)

    def build(*args):
        link.unlink()
        link.symlink_to(other)
        return own_build(*args)

    monkeypatch.setattr(stages, "judged", build)
    assert main(["report", str(link), "select.memory_gb=7"]) == 0
    assert (other / "report.json").read_bytes() == before
    assert report_in(first).memory_limit_gb == 7


def test_a_report_prints_on_an_ascii_terminal(tmp_path):
    done = run("report", shutil.copytree(RELEASED / "folder", tmp_path / "dossier-é"), PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "-----" in done.stdout
    assert r"dossier-\xe9" in done.stdout
