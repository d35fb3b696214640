"""`tune` runs every check that a sweep of the built-in workload does."""

import json

import pytest
import safetensors.numpy
from command import report_in
from lab import row, rows
from tuning import TRAIN, tune

from sweeper.records import Folder

ADAM = json.dumps({"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1})


def test_the_update_and_the_packing_are_checked(tmp_path):
    assert tune(tmp_path, TRAIN, "batching=packed", "fusion=all", arguments=["plain", ADAM]) == 0
    cell = row(report_in(tmp_path / "out"))
    assert Folder(tmp_path / "out").cell(cell.id).read_result().update
    assert any("left its neighbours' losses unchanged" in proof for proof in cell.proofs)


def test_each_planted_fault_is_rejected_by_the_check_for_its_kind(tmp_path):
    checks = {"optimizer_steps_by_the_sign": "update", "cache_renewed_once_the_weights_have_moved_enough": "cache"}
    patches = ",".join(f"planted_patches.{name}" for name in checks)
    assert tune(tmp_path, TRAIN, f"kernels.patch={patches}", arguments=["every weight", ADAM]) == 0
    found = [(cell.verdict, cell.diagnosis.check) for cell in rows(report_in(tmp_path / "out"))]
    assert sorted(found) == sorted(("different", check) for check in checks.values())


def test_a_16_bit_cell_replays_the_references_routing(tmp_path):
    assert tune(tmp_path, TRAIN, "precision=bf16", "batching=packed", "check.logic=all", arguments=["experts"]) == 0
    report = report_in(tmp_path / "out")
    assert (row(report).verdict, row(report).logic) == ("equivalent", "passed"), row(report).reason
    assert safetensors.numpy.load_file(Folder(tmp_path / "out").cell(row(report, role="reference").id).routing)
    assert row(report).errors.grad < 0.03  # one flipped choice would move it further


@pytest.mark.slow
def test_the_reference_is_in_fp32_although_the_script_has_made_an_accelerator(tmp_path):
    assert tune(tmp_path, TRAIN, "batching=packed", "check.logic=all", arguments=["own accelerator"]) == 0
    cell = row(report := report_in(tmp_path / "out"))
    assert (cell.verdict, cell.logic, cell.options["precision"]) == ("equivalent", "passed", "bf16")
    assert report.cell(report.baseline).errors.grad > 1e-3
