"""Comparing output folders, and the HTML pages."""

import json
import pickle
import shutil

import pytest
from browser import opened
from lab import GLOBAL, Lab, retime, row

from sweeper.cli import main
from sweeper.records import files
from sweeper.records.folder import Folder

pytestmark = pytest.mark.xdist_group("compare")
HOSTILE = "=1+<a href='x'>b"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("compare"))
    lab.option("experiment", "named", {"setups": {HOSTILE: {}}}, GLOBAL)
    workload = lab.sweep("+experiment=named", "precision=fp32,bf16")
    lab.retime(workload.baseline, 1.0)
    lab.retime(row(workload, "precision=bf16").id, 0.5)
    return lab.folder, lab.report()


@pytest.fixture
def copy(original, tmp_path):
    return Folder(shutil.copytree(original[0].path, tmp_path / "copy"))


@pytest.fixture
def compare(original, capsys):
    def run(folder, *flags):
        status = main(["compare", str(original[0].path), str(folder.path), "--json", *flags])
        (workload,) = json.loads(capsys.readouterr().out)["sweeps"][0]["workloads"]
        return status, workload

    return run


def test_a_copy_differs_in_nothing(copy, compare):
    status, change = compare(copy, "--threshold", "0")
    assert (status, change["differences"], change["winner_changed"]) == (0, [], False)
    assert [cell["grad_distance"] for cell in change["cells"]] == [0, 0, 0]


def test_a_slower_cell_is_a_regression_only_past_the_threshold(original, copy, compare):
    retime(copy, original[1].winner, 1.25)
    status, change = compare(copy, "--threshold", "0.05")
    (slower,) = (cell for cell in change["cells"] if cell["regression"])
    assert (status, slower["regression"], change["winner_changed"]) == (1, "60% slower", True)
    assert slower["speed_interval"][0] < slower["speed_ratio"] == pytest.approx(0.4)
    assert compare(copy, "--threshold", "0.7")[0] == compare(copy)[0] == 0


def test_a_timing_under_cpu_contention_is_marked_and_does_not_let_a_regression_pass(original, copy, compare):
    retime(copy, original[1].winner, 1.25, crowded=True)
    status, change = compare(copy, "--threshold", "0.05")
    assert (status, [cell["regression"] for cell in change["cells"] if cell["crowded"]]) == (1, ["60% slower"])


def test_a_lost_verdict_is_a_regression_and_an_upgrade_is_named(original, copy, compare):
    place = copy.cell(original[1].winner)
    place.result.write_text('{"status": "crashed"}')
    baseline = copy.cell(original[1].baseline).read_result()
    baseline.machine.versions["torch"] = "9.9"
    files.write(copy.cell(original[1].baseline).result, baseline)
    status, change = compare(copy, "--threshold", "0.5")
    assert status == 1
    assert "was equivalent, and is crashed" in [cell["regression"] for cell in change["cells"]]
    assert [(found["what"], found["after"]) for found in change["differences"]] == [("torch", "9.9")]


def test_gradients_from_other_weights_are_not_compared(lab, compare):
    lab.sweep("seed=1")
    _, change = compare(lab.folder)
    assert {"seed", "weights", "data"} <= {found["what"] for found in change["differences"]}
    assert not any(cell["grad_distance"] for cell in change["cells"])


def test_a_guard_with_nothing_to_compare_does_not_pass(original, lab, capsys):
    lab.sweep("budget=77", "baseline.budget=77")
    assert main(["compare", str(original[0].path), str(lab.folder.path), "--threshold", "0.05"]) == 2
    assert "no setup in common" in capsys.readouterr().err


def test_a_strangers_folder_runs_no_code(copy, tmp_path, monkeypatch, capsys):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pickle, "load", None)
    monkeypatch.setenv("PRIVATE", "from our environment")
    text = copy.manifest.read_text().replace('"patch": null', '"patch": "trap.fn"')
    copy.manifest.write_text(text.replace("model=tiny", "${oc.env:PRIVATE}"))
    here = str(copy.path)
    for arguments in (["report", here, "select.min_gain=0"], ["status", here], ["compare", here, here]):
        assert main(arguments) == 0
        assert "${oc.env:PRIVATE}" in capsys.readouterr().out


def test_a_name_is_no_formula_in_the_spreadsheet(original):
    assert f",'{HOSTILE}" in (original[0].path / "report.csv").read_text()


def test_the_page_draws_sorts_and_keeps_names_as_text(original):
    with opened(original[0].path / "report.html") as page:
        assert "2.00x the baseline" in page.inner_text("h1")
        speed, layers = page.locator(".speed"), page.locator(".errors")
        assert speed.locator(".scatterlayer .point").count() == 2
        legend = " ".join(speed.locator(".legendtext").all_text_contents())
        assert "winner" in legend
        assert "limit" in legend
        assert not page.locator("svg a, td a").count()

        layers.locator("select").select_option("0")
        assert layers.locator(".legendtext").all_text_contents() == [f"{HOSTILE}: precision=bf16", "yardstick"]
        for expected in (["2,000", "1,000", "-", "-"], ["1,000", "2,000", "-", "-"]):
            page.get_by_role("button", name="tokens/s").click()
            assert page.locator(".sortable td:nth-child(2)").all_inner_texts() == expected


def test_compare_writes_a_page(original, copy, compare, tmp_path):
    retime(copy, original[1].winner, 1.25)
    compare(copy, "--threshold", "0.05", "--html", str(tmp_path / "change.html"))
    with opened(tmp_path / "change.html") as page:
        assert "60% slower" in page.inner_text("tr.regression")
        assert page.locator(".scatterlayer .point").count() == 2
