"""The cells of a search for a script share one start of it."""

import json
import signal
import sys

import psutil
import pytest
from command import OUT, report_in, run, start, wait_for
from tuning import QUICK, TRAIN, tune

from sweeper.launch.processes import is_alive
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


def test_from_the_command_line_the_surveys_job_takes_all_cells_and_a_killed_driver_loses_none_of_its_cells(tmp_path):
    done = run("tune", OUT, *QUICK, NO_RETRIES, "--", sys.executable, TRAIN, "plain", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.glob("out/jobs/*"))
    assert "as written: ok" in done.stderr

    folder, before = Folder(tmp_path / "out"), report_in(tmp_path / "out")
    manifest = folder.read_manifest()
    (study,) = manifest.studies
    planned, study.cells = study.cells, study.cells[:2]
    folder.write_manifest(manifest)
    files.write(folder.planned_cells(study), planned)
    assert run("report", "out", cwd=tmp_path).returncode == 0
    assert report_in(folder.path).cells == before.cells


@pytest.mark.parametrize("kind", ["QLoRA", "DPO", "GRPO"])
def test_a_survey_leaves_the_trainer_as_a_new_start_has_it(tmp_path, kind):
    command = "--", sys.executable, TRAIN, kind
    done = run("tune", OUT, *QUICK, NO_RETRIES, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.glob("out/superseded/*"))
    assert tune(tmp_path, TRAIN, NO_RETRIES, arguments=[kind], out="apart") == 0

    def of_reference(name):
        return next(each for cell_id, each in fingerprints(tmp_path / name).items() if cell_id.startswith("reference"))

    assert of_reference("out") == of_reference("apart")


def test_an_interrupted_search_ends_the_surveys_command_and_resumes(tmp_path):
    with start("tune", OUT, *QUICK, "--", sys.executable, TRAIN, "plain", cwd=tmp_path) as driver:
        wait_for(lambda: list(tmp_path.glob("out/cells/reference*/result.json")))
        descendants = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGINT)
        driver.communicate()
    assert descendants
    assert not any(map(is_alive, descendants))
    assert run("resume", "out", cwd=tmp_path).returncode == 0
    assert report_in(tmp_path / "out").winner
