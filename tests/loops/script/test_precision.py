"""A script's precision is lowered only when that is asked for."""

import json

import pytest
import torch
from command import report_in
from lab import retime, row
from tuning import TRAIN, TUNED, make_winner, python, run, tune

from sweeper.cli import main
from sweeper.records import Folder

NOTING_MATMULS = """
import torch
import train
from torch.utils._python_dispatch import TorchDispatchMode


class Noting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[0].shape[1] == 4:  # the adapters' rank
            print("The adapters multiplied in", args[0].dtype)
        return function(*args, **(kwargs or {}))


with Noting():
    train.main("in bf16")
"""


def apart_under_run(home, *arguments):
    updates = []
    for start in (python, run):
        status, output = start(home, TRAIN, *arguments)
        assert status == 0, output
        updates.append(torch.load(home / "update.pt"))
    return (updates[1] - updates[0]).norm() / updates[0].norm()


def test_an_fp32_script_stays_so_and_is_told_what_bf16_would_gain(tmp_path, capfd):
    assert tune(tmp_path, TRAIN, *TUNED, arguments=["plain"]) == 0
    folder = Folder(tmp_path / "out")
    (preview,) = (cell for cell in folder.read_manifest().cells if "preview" in cell.roles)
    assert (preview.choice.setup.precision.dtype, preview.choice.setup.packed) == ("bf16", True)

    make_winner(folder.path)  # whose steps take 0.1 s
    retime(folder, preview.id, 0.04)
    capfd.readouterr()
    assert main(["report", str(folder.path)]) == 0
    report = report_in(folder.path)
    assert report.cell(report.winner).options["precision"] == "fp32"
    assert report.lower_precisions == {"bf16": pytest.approx(2.5)}
    said = " ".join(capfd.readouterr().out.split())
    assert "bf16 runs at 2.50x. To check and use it, tune with: +experiment=auto precision=bf16" in said


def test_typing_bf16_is_asking_and_the_report_advises_loading_in_it(tmp_path):
    assert tune(tmp_path, TRAIN, *TUNED, "precision=bf16", "check.logic=all", arguments=["plain"]) == 0
    report = make_winner(tmp_path / "out")
    assert (report.winner, report.lower_precisions) == (row(report).id, {})
    assert any("Loading the model in bf16 would save" in note for note in report.notes)
    assert 1e-3 < apart_under_run(tmp_path, "plain") < 0.05


@pytest.mark.slow
def test_a_script_that_has_left_bf16_since_it_was_tuned_trains_in_fp32(tmp_path):
    assert tune(tmp_path, TRAIN, *TUNED, "check.logic=all", arguments=["plain", json.dumps({"bf16": True})]) == 0
    assert row(make_winner(tmp_path / "out")).options["precision"] == "bf16"
    assert apart_under_run(tmp_path, "plain") < 1e-4


@pytest.mark.slow
def test_the_search_drops_the_16_bit_copies_when_memory_is_short(tmp_path):
    search = "+experiment=auto", "search.moves=[[memory]]", "search.savers=[['precision.copies=false']]"
    limits = "select.memory_gb=0.001", "search.budgets=[1k]"
    assert tune(tmp_path, TRAIN, *search, *limits, arguments=["plain", json.dumps({"bf16": True})]) == 1
    cell = row(report_in(tmp_path / "out"), "precision.copies=false", "checkpointing=full")
    assert (cell.verdict, cell.options["precision"]) == ("equivalent", "bf16")


@pytest.mark.parametrize("overrides", [[], ["precision=bf16"]])
def test_fp32_adapters_on_bf16_weights_multiply_in_fp32_unless_autocast_is_asked_for(overrides, tmp_path):
    script = tmp_path / "noting.py"
    script.write_text(NOTING_MATMULS)
    status, output = run(tmp_path, script, out=None, overrides=["fusion=all", *overrides])
    assert status == 0, output
    assert ("The adapters multiplied in torch.bfloat16" in output) == bool(overrides)
    assert ("precision=bf16 lifts that" in " ".join(output.split())) != bool(overrides)


def test_a_plain_bf16_script_is_its_own_yardstick(tmp_path):
    assert tune(tmp_path, TRAIN, *TUNED, arguments=["in bf16", json.dumps({"bf16": True})]) == 0
    report = report_in(tmp_path / "out")
    assert [cell.id for cell in report.cells if "yardstick" in cell.roles] == [report.baseline]
    assert (row(report).verdict, report.cell(report.baseline).verdict) == ("equivalent", "equivalent")


def test_it_gets_another_yardstick_if_it_runs_out_of_memory(tmp_path):
    assert tune(tmp_path, TRAIN, *TUNED, arguments=["small card in bf16", json.dumps({"bf16": True})]) == 0
    report = report_in(tmp_path / "out")
    assert (report.cell(report.baseline).status, report.winner) == ("oom", row(report).id)
