"""Sweeps logged to a real MLflow store, and to W&B offline."""

import json
import shutil
import socket
import struct
import sys
from collections import defaultdict

import pytest
from command import OUT, ROOT, report_in
from lab import QUICK, TASK, InProcess, row

from sweeper.records import Folder, Result, files

ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
SWEEP = *QUICK, TASK, OUT


@pytest.fixture
def run(run_here, tmp_path, monkeypatch):
    own = dict.fromkeys(("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))
    for name, value in (ENVIRONMENT | own | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sweeper.commands.sweep.LocalLauncher", lambda folder, *_: InProcess(folder))
    return run_here


@pytest.mark.slow
def test_mlflow_has_one_run_for_each_cell_however_often_the_sweep_goes_on(run, tmp_path):
    from mlflow import MlflowClient

    def stored():
        runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
        by_key = {each.data.tags["sweeper.run"]: each for each in runs}
        assert len(runs) == len(by_key) == 1 + len(report_in(tmp_path / "out").cells)
        return by_key.pop("report"), by_key

    done = run(*SWEEP, "tracker=mlflow", "tracker.project=mine", "checkpointing=none")
    assert "Logged to the MLflow experiment mine" in done.stderr
    client, workload = MlflowClient(), report_in(tmp_path / "out")
    (parent, cells), winner = stored(), workload.cell(workload.winner)
    logged = cells[winner.id]
    assert logged.data.metrics["tokens_per_s"] == parent.data.metrics["winner.tokens_per_s"] == winner.tokens_per_s
    assert (logged.data.params, logged.data.tags["winner"]) == (winner.options, "true")
    assert {each.path for each in client.list_artifacts(parent.info.run_id)} >= {"report.html", "winner.yaml"}

    again = row(workload, "checkpointing=none").id
    files.write(Folder(tmp_path / "out").cell(again).result, Result("crashed"))
    assert run("resume", "out", "--failed", "select.memory_gb=0.001").returncode == 1
    parent, later = stored()
    assert {key for key in cells if cells[key].info.run_id != later[key].info.run_id} == {again}
    assert {(each.data.tags["winner"], each.info.status) for each in later.values()} == {("false", "FINISHED")}
    assert {each.data.tags["mlflow.parentRunId"] for each in later.values()} == {parent.info.run_id}
    assert "winner.yaml" not in {each.path for each in client.list_artifacts(parent.info.run_id)}
    losses = client.get_metric_history(later[workload.baseline].info.run_id, "loss")
    assert [each.value for each in losses] == workload.cell(workload.baseline).losses != []


def records(path):
    """An offline run's records, by kind. Its file is a LevelDB log, of which a short run fills less than one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, found = path.read_bytes(), 7, defaultdict(list)
    while at < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, at)
        record = Record.FromString(content[at + 7 : (at := at + 7 + length)])
        found[kind := record.WhichOneof("record_type")].append(getattr(record, kind))
    return found


def test_wandb_has_one_run_for_each_cell_and_a_resume_adds_none(run, tmp_path):
    assert "`wandb sync` uploads it" in run(*SWEEP, "tracker=wandb").stderr
    assert "Logged to" in run("resume", "out").stderr
    workload, runs = report_in(tmp_path / "out"), list(map(records, tmp_path.glob("wandb/offline-run-*/*.wandb")))
    by_name = {each["run"][0].display_name: each for each in runs}
    assert len(runs) == len(by_name) == 1 + len(workload.cells)
    assert len({(each["run"][0].project, each["run"][0].run_group) for each in runs}) == 1

    winner = workload.cell(workload.winner)
    summary = {
        item.key: json.loads(item.value_json) for each in by_name[winner.label]["summary"] for item in each.update
    }
    assert summary.items() >= {"tokens_per_s": winner.tokens_per_s, "winner": "true", "verdict": "equivalent"}.items()
    items = (item for each in by_name[winner.label]["history"] for item in each.item)
    assert [float(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)] == winner.losses
    (artifact,) = by_name[workload.name]["artifact"]
    assert {each.path for each in artifact.manifest.contents} >= {"report.json", "winner.yaml"}


@pytest.mark.slow
def test_a_server_that_never_answers_costs_the_sweep_nothing(run, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        done = run(*SWEEP, "tracker=mlflow", "tracker.timeout_s=5")
    assert (done.returncode, (tmp_path / "out/winner.yaml").exists()) == (0, True)
    assert "did not answer in 5 s" in done.stderr
    assert "To try again: sweeper report out tracker=mlflow" in run("status", "out").stdout

    (tmp_path / "out/tracker.log").unlink()
    assert run("report", "out", "select.min_gain=0").returncode == 0
    assert not (tmp_path / "out/tracker.log").exists()  # `report` logs only when it is told to


def test_a_trackers_error_is_named_without_the_password(run, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/released/folder", tmp_path / "out")
    (tmp_path / "mlflow.py").write_text("raise SystemExit('a file in the current folder was imported')")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:hunter2hunter2@nowhere")
    done = run("report", "out", "tracker=mlflow")
    assert done.returncode == 0
    assert "logging it to mlflow failed: Unsupported" in done.stderr
    assert "hunter2" not in done.stderr + "".join(path.read_text() for path in tmp_path.glob("out/tracker.*"))


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_extra_is_named_before_anything_runs(run, name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    done = run(*SWEEP, f"tracker={name}")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert f'pip install ".[{name}]"' in done.stderr
