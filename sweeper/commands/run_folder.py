"""The output folder of a run that tunes itself. It is an ordinary one, with a cell for each setup that was tried."""

import shlex
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from sweeper.commands import places
from sweeper.config import Settings
from sweeper.errors import BadInput
from sweeper.launch import locks, stages, tracking
from sweeper.plan import script
from sweeper.plan.cells import make_cell
from sweeper.records import Choice, Folder, Job, Manifest, Memory, Prepared, Request, Result, Speed, Study, files
from sweeper.records.manifest import InRun
from sweeper.records.trainings import Training, Trial
from sweeper.redaction import Vault
from sweeper.report import outputs
from sweeper.step_times import as_passes

CHECKED = (
    "Each setup passed the start-up check in fp32, and was timed on real steps. `sweeper tune` gives the full verdict."
)
NOT_TIMED = Result("skipped", "timing it would have cost more than it could gain")


@dataclass
class RunFolder:
    """It is made only once there is something to write, since a script may empty outputs/ as it starts."""

    named: Path | None  # by the user; otherwise the clock names it
    settings: Settings
    typed: list[str]  # the words between `run` and `--`
    command: list[str]
    folder: Folder | None = None

    def __post_init__(self) -> None:
        self.began = datetime.now()
        self.cwd = Path.cwd()
        if not self.named:
            return
        folder = Folder(self.named)
        folder.require_no_foreign_files()
        folder.require_writable()
        if folder.manifest.exists() and not folder.read_manifest().is_of_run:
            advice = f"To use its winner: {shlex.join(['sweeper', 'run', str(self.named)])} -- COMMAND"
            raise BadInput(f"{self.named} holds a sweep, which a run would replace. {advice}")

    def write(self, trainings: list[Training]) -> None:
        """Write the output folder. Of several trainings of the same job, the last counts."""
        latest = {each.workload.id: each for each in trainings if each.workload}
        if not latest:
            return
        if not self.folder:
            dated = Path("outputs", self.began.strftime("%Y-%m-%d/%H-%M-%S"))
            self.folder = places.make_folder(self.named or dated, dated=not self.named)
            places.link_latest(self.folder)
        folder = self.folder
        vault = Vault()
        folder.path.mkdir(parents=True, exist_ok=True)
        command = vault.hide(self.command)
        studies = [_study(training, command, self.settings) for training in latest.values()]
        typed = vault.hide(["run", *self.typed, "--", *command])
        manifest = Manifest(typed, str(self.cwd), self.settings, [study for study, _ in studies], hides_secrets=True)
        with locks.driving(folder):
            folder.withdraw_reports()
            folder.write_manifest(manifest)
            folder.write_vault(vault)
            folder.rule.unlink(missing_ok=True)
            for study, results in studies:
                for cell in study.cells:
                    files.write(folder.cell(cell.id).config, Job(cell, study.prepared, manifest.cwd, reference=""))
                    files.write(folder.cell(cell.id).result, results[cell.id].redacted())
            outputs.write(folder, manifest, stages.judged(folder, manifest))

    def track(self) -> None:
        if self.folder:
            tracking.track(self.folder, self.settings.tracker)


def _study(training: Training, command: list[str], settings: Settings) -> tuple[Study, dict[str, Result]]:
    assert training.workload
    assert training.tuned
    tuned = training.tuned
    workload = replace(training.workload.workload, command=command)
    prepared = replace(training.workload, workload=workload, notes=[CHECKED, *training.workload.notes])
    baseline = make_cell("baseline", script.as_written(prepared), prepared, settings.timing)
    cells = [
        make_cell("candidate", trial.choice, prepared, settings.timing) if trial.choice else baseline
        for trial in tuned.trials
    ]
    results = {baseline.id: NOT_TIMED}
    for cell, trial in zip(cells, tuned.trials, strict=True):
        results[cell.id] = _result(trial, prepared)
        if trial.choice and trial.parent is not None:
            cell.parent = cells[trial.parent].id
    request = Request(workload, [shlex.join(command) or training.trainer], Choice.plain(), [])
    estimate = None if tuned.is_measured else tuned.gain
    in_run = InRun(cells[tuned.leader].id, tuned.settled, estimate, tuned.lower_precisions)
    return Study(request, prepared, list({cell.id: cell for cell in (baseline, *cells)}.values()), in_run), results


def _result(trial: Trial, prepared: Prepared) -> Result:
    """A trial as a cell's result, whose passes are its timed steps, each scaled to the mean size."""
    assert prepared.script
    if trial.failure or not trial.first_s:
        return Result("unsupported" if trial.failure else "skipped", trial.failure or "the training ended before it")
    tokens = max(1, round(prepared.script.step_tokens))
    passes = as_passes(trial, tokens)
    return Result(
        "ok",
        machine=prepared.machine,
        speed=Speed([tokens], passes[0], passes, padding=0),
        memory=Memory(trial.peak_gb, None),
        startup_s=max(0, trial.first_s - passes[0][0]),
        proofs=trial.proofs,
        left_out=trial.left_out,
    )
