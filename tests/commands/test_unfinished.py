"""A sweep that was stopped says so wherever its winner is shown."""

import shutil
from pathlib import Path

import pytest
from command import report_in

from sweeper.cli import main
from sweeper.records import Folder
from sweeper.report import charts


@pytest.fixture
def stopped(tmp_path):
    """A tuned folder whose leader has not had its twin, since it trains in bf16."""
    folder = Folder(shutil.copytree(Path(__file__).parents[1] / "released/tuned", tmp_path / "out"))
    report = report_in(folder.path)
    shutil.rmtree(folder.cell(report.cell(report.winner).twin).path)
    return folder


def test_the_terminal_the_page_the_chart_the_export_and_the_run(stopped, capfd):
    path = str(stopped.path)
    for words in (["report", path], ["export", path, "--to", "trainer"], ["run", path, "--", "true"]):
        assert main(words) == 0
        said = " ".join("".join(capfd.readouterr()).split())
        assert "unfinished" in said.lower()
        assert "baseline stays" not in said
        assert "No setup beat" not in said
    assert (
        "Unfinished: the sweep has cells left to run. No setup is yet proven faster" in stopped.report_html.read_text()
    )
    report = report_in(stopped.path)
    assert report.unfinished == "stopped"
    assert "equivalent" not in {trace["name"] for trace in charts.speed_against_memory(report)["data"]}
