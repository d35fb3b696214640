"""tracker=mlflow: the cells' runs are children of the report's."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from sweeper.records import Folder
from sweeper.records.tracking import Tracked
from sweeper.trackers.runs import Run

LONGEST_TEXT = 5000  # that every MLflow server takes as a tag or a parameter
LONGEST_NAME = 250
MOST_RUNS = 50_000  # that one search can return


def log(runs: list[Run], folder: Folder, tracked: Tracked) -> Iterator[None]:
    """Yield after each run. The store itself says what it has, so a repeat adds nothing, even after a kill."""
    client = MlflowClient()
    experiment = _experiment(client, tracked.tracker.project)
    found = client.search_runs([experiment], f"tags.`sweeper.sweep` = '{tracked.sweep}'", max_results=MOST_RUNS)
    earlier = {each.data.tags["sweeper.run"]: each for each in found}
    parent: dict[str, str] = {}
    for run in runs:
        old = earlier.get(run.key)
        # MLflow cannot take back a metric or a file, so a run that no longer holds, or is incomplete, is replaced.
        if old and old.data.tags.get("sweeper.attempt") != run.attempt:
            client.delete_run(old.info.run_id)
            old = None
        identity = {"sweeper.sweep": tracked.sweep, "sweeper.run": run.key}
        run_id = (old or client.create_run(experiment, tags=identity)).info.run_id
        digest = run.digest + "".join(parent.values())
        if not old or old.data.tags.get("sweeper.digest") != digest:
            _fill(client, run_id, run, folder, parent, is_new=not old)
            done = {"sweeper.attempt": run.attempt, "sweeper.digest": digest}
            client.log_batch(run_id, tags=[RunTag(*pair) for pair in done.items()], synchronous=True)
        parent = parent or {"mlflow.parentRunId": run_id}
        yield
    tracked.where = f"the MLflow experiment {client.get_experiment(experiment).name} at {client.tracking_uri}"


def _experiment(client: MlflowClient, project: str | None) -> str:
    name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return chosen
    found = client.get_experiment_by_name(name := name or "sweeper")
    return found.experiment_id if found else client.create_experiment(name)


def _fill(client: MlflowClient, run_id: str, run: Run, folder: Folder, parent: dict[str, str], is_new: bool) -> None:
    now_ms = int(1000 * time.time())
    metrics = [Metric(key, value, now_ms, 0) for key, value in run.metrics.items()]
    metrics += [Metric("loss", loss, now_ms, step) for step, loss in enumerate(run.losses if is_new else [], 1)]
    params = [Param(key, value[:LONGEST_TEXT]) for key, value in run.params.items()]
    tags = [RunTag(key, value[:LONGEST_TEXT]) for key, value in (run.tags | parent).items()]
    client.log_batch(run_id, metrics, params, tags, synchronous=True)
    for path in map(Path, run.files):
        client.log_artifact(run_id, str(folder.path / path), str(path.parent) if path.parent.name else None)
    client.update_run(run_id, name=run.name[:LONGEST_NAME])
    client.set_terminated(run_id, "FAILED" if run.failed else "FINISHED")
