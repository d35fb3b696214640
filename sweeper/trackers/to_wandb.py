"""tracker=wandb: a sweep's runs form one group."""

from collections.abc import Iterator
from typing import Any

import wandb

from sweeper.records import Folder, files
from sweeper.records.tracking import Tracked
from sweeper.trackers.runs import Run

LONGEST_NAME = 128
# These would describe the process that logs, and not the cell.
QUIET: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def log(runs: list[Run], folder: Folder, tracked: Tracked) -> Iterator[None]:
    """Yield after each run. Its id is fixed, so W&B updates it; offline there is nobody to ask what is there."""
    settings = wandb.setup().settings
    if settings.mode == "disabled":
        raise RuntimeError("W&B is disabled here; see WANDB_MODE")
    project = tracked.tracker.project or settings.project or "sweeper"
    offline = settings.mode in ("offline", "dryrun")
    place = settings.wandb_dir if offline else settings.base_url
    for run in runs:
        run_id = files.digest(tracked.sweep, run.key)
        digest = files.digest(run, place, settings.entity, project)
        if tracked.logged.get(run_id) != digest:
            opened = wandb.init(
                project=project,
                id=run_id,
                resume=None if offline else "allow",
                name=run.name[:LONGEST_NAME],
                group=f"sweep-{tracked.sweep}",
                job_type="report" if run.files else "cell",
                config=run.params,
                settings=wandb.Settings(**QUIET),
            )
            _fill(opened, run, folder)
            tracked.logged[run_id] = digest
        yield
    where = f"offline in {place}; `wandb sync` uploads it" if offline else f"at {place}"
    tracked.where = f"the W&B project {project}, group sweep-{tracked.sweep}, {where}"


def _fill(opened: wandb.Run, run: Run, folder: Folder) -> None:
    for step, loss in enumerate(run.losses, 1):
        opened.log({"loss": loss}, step=step)  # a resumed run ignores the steps that it has
    opened.summary.update(run.tags | run.metrics)
    if run.files:
        opened.log({"page": wandb.Html(folder.report_html.read_text(), inject=False)})
        artifact = wandb.Artifact(f"report-{opened.id}", type="report")
        for name in run.files:
            artifact.add_file(str(folder.path / name), name)
        opened.log_artifact(artifact)
    opened.finish(exit_code=int(run.failed))
