"""The cells of a search for a script share one start of it."""

import json
import sys

import pytest
from command import OUT, report_in, run
from tuning import QUICK, TRAIN, tune

from sweeper.records import Folder, files

pytestmark = pytest.mark.slow

NO_RETRIES = "launcher.retries=0"  # a cell that met other work on the cores would get a job of its own


def fingerprints(folder):
    found = Folder(folder)
    results = {cell.id: found.cell(cell.id).read_result() for cell in found.read_manifest().cells}
    return {cell_id: result.fingerprints for cell_id, result in results.items() if result.fingerprints}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("plain", {}), ("QLoRA", {"gradient_checkpointing": True}), ("DPO", {}), ("every weight", {"bf16": True})],
)
def test_each_cell_computes_to_the_bit_what_it_does_in_a_process_of_its_own(tmp_path, monkeypatch, kind, arguments):
    arguments = kind, json.dumps(arguments)
    assert tune(tmp_path, TRAIN, NO_RETRIES, arguments=arguments, out="shared") == 0
    assert not list(tmp_path.glob("shared/superseded/*"))
    assert len(list(tmp_path.glob("shared/cells/*/log.txt"))) == 1
    monkeypatch.setattr("sweeper.launch.stages.can_share_worker", lambda *_: False)
    assert tune(tmp_path, TRAIN, NO_RETRIES, arguments=arguments, out="apart") == 0
    shared, apart = (fingerprints(tmp_path / name) for name in ("shared", "apart"))
    common = shared.keys() & apart.keys()
    assert len(common) >= 3
    assert {cell_id: shared[cell_id] for cell_id in common} == {cell_id: apart[cell_id] for cell_id in common}


def test_a_trainer_that_may_keep_state_is_started_for_each_cell(tmp_path):
    assert tune(tmp_path, TRAIN, arguments=["model_init"]) == 0
    assert len(list(tmp_path.glob("out/cells/*/log.txt"))) == len(list(tmp_path.glob("out/cells/*"))) > 2


def test_from_the_command_line_it_is_one_job_and_a_killed_driver_loses_none_of_its_cells(tmp_path):
    done = run("tune", OUT, *QUICK, NO_RETRIES, "--", sys.executable, TRAIN, "plain", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(list(tmp_path.glob("out/jobs/*"))) == 1
    assert "as written: ok" in done.stderr

    folder, before = Folder(tmp_path / "out"), report_in(tmp_path / "out")
    manifest = folder.read_manifest()
    (study,) = manifest.studies
    planned, study.cells = study.cells, study.cells[:2]
    folder.write_manifest(manifest)
    files.write(folder.planned_cells(study), planned)
    assert run("report", "out", cwd=tmp_path).returncode == 0
    assert report_in(folder.path).cells == before.cells
