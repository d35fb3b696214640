"""The commands that act on an existing output folder: `report`, `status` and `cancel`."""

import shlex
import time
from collections import Counter
from dataclasses import replace

from sweeper.commands import Outcome
from sweeper.config import Tracker, TrackerKind
from sweeper.errors import BadInput, is_disk_full
from sweeper.judge.study import assess_all
from sweeper.launch import locks, stages, tracking
from sweeper.launch.progress import outcome, phase
from sweeper.launch.slurm import SlurmLauncher
from sweeper.launch.time_left import time_left
from sweeper.plan.stages import next_stage
from sweeper.records import UNFINISHED, Folder, Manifest, files, group_of
from sweeper.records.tracking import Tracked
from sweeper.report import outputs, summary
from sweeper.report.outputs import gather
from sweeper.report.terminal import STATUS_STYLES, console, new_table, say, show_table, text

RULE_KEYS = ("select", "check", "price_per_gpu_hour")


def report(path: str, overrides: list[str], verbose: bool = False) -> Outcome:
    folder = Folder.named(path)
    manifest = folder.read_manifest()
    if overrides:
        from sweeper.plan.composer import override  # OmegaConf is slow to import

        # A folder may be a stranger's, so only this command's own words choose a tracker.
        untracked = replace(manifest.settings, tracker=Tracker())
        manifest.settings = override(untracked, overrides, (*RULE_KEYS, "tracker"))
        if manifest.settings.tracker.kind is TrackerKind.none and manifest.settings.tracker != Tracker():
            raise BadInput("tracker.* needs tracker=mlflow or tracker=wandb here.")
        tracking.require_installed(manifest.settings.tracker)
    outcome = conclude(folder, manifest, verbose, new_rule=any(group_of(word) in RULE_KEYS for word in overrides))
    if overrides:
        tracking.track(folder, manifest.settings.tracker)
    return outcome


def conclude(folder: Folder, manifest: Manifest, verbose: bool = False, new_rule: bool = False) -> Outcome:
    """Judge the folder, and write and print its report."""
    if not new_rule:  # one may have been given while the sweep ran
        manifest.settings = folder.with_last_rule(manifest.settings)
    judged = stages.judged(folder, manifest)
    succeeded = all(workload.winner and not workload.blind for workload in judged.workloads)
    try:
        outputs.write(folder, manifest, judged, new_rule)
    except OSError as error:  # a read-only folder can still be judged
        warning = f"Warning: the report's files, winner.yaml included, are not up to date: {error}"
        say(console(stderr=True), warning, "yellow")
        succeeded &= not is_disk_full(error)
    summary.show(judged, folder.path, verbose)
    return Outcome(0 if succeeded else 1, judged, folder.path)


def status(path: str) -> int:
    """Print each cell's state. Writes nothing to the folder except cached distances."""
    folder = Folder.named(path)
    out = console()
    manifest = folder.read_manifest()
    slurm = SlurmLauncher(folder, manifest.settings)
    jobs = slurm.live_jobs() if slurm.may_have_jobs else {}
    is_running = locks.has_driver(folder) or slurm.record.follow_up in jobs

    counts: Counter[str] = Counter()
    waiting = []
    more_to_plan = False
    for study in manifest.studies:
        results = gather(folder, study)
        table = new_table("cell", "state", "detail")
        rows = assess_all(results, manifest.settings)
        for cell in study.cells:
            cell_folder = folder.cell(cell.id)
            job = slurm.record.cells.get(cell.id)
            state = str(rows[cell.id].status)
            detail = ""
            result = cell_folder.read_result()
            if result:
                detail = outcome(result, study.prepared.model.unit)
            elif state == "pending" and (job in jobs or (is_running and not job)):
                waiting.append(cell.id)
                detail = phase(cell_folder)
                state = "running" if detail else "queued"
                detail = detail or (jobs[job].reason.removesuffix("None") if job else "")
                detail += f" (job {job})" if job else ""
            counts[state] += 1
            table.add_row(text(rows[cell.id].label), text(state, STATUS_STYLES.get(state)), text(detail.strip()))
        say(out, study.name, "bold")
        show_table(out, table)
        more_to_plan |= bool(next_stage(results, manifest.settings))

    say(out, ", ".join(f"{count} {state}" for state, count in counts.items()))
    if slurm.record.refusal:
        say(out, f"The next stage could not be submitted from a compute node. {slurm.record.refusal}", "yellow")
    tracked = files.read_if_intact(folder.tracked, Tracked)
    if tracked and tracked.failure:
        say(out, tracking.explain_failure(folder, tracked), "yellow")
    if is_running:
        left = time_left(folder, manifest, waiting, counts["running"])
        say(out, f"The sweep is running, with {left}." if left else "The sweep is running.")
    elif jobs or more_to_plan or counts.keys() & set(UNFINISHED):
        resume = shlex.join(["sweeper", "resume", path])
        say(out, f"The sweep stopped before finishing. To complete it: {resume}", "yellow")
    else:
        say(out, f"The sweep has finished. To see it: {shlex.join(['sweeper', 'report', path])}")
    return 0


def cancel(path: str) -> int:
    folder = Folder.named(path)
    folder.read_manifest()
    folder.require_writable()
    running = locks.has_driver(folder)
    folder.stop.touch()
    with locks.driving(folder, wait=True):
        manifest = folder.read_manifest()
        slurm = SlurmLauncher(folder, manifest.settings)
        if slurm.may_have_jobs:
            running = True
            slurm.cancel()
            while slurm.poll():
                time.sleep(slurm.poll_s)
        if running:
            conclude(folder, manifest)
    say(console(), "The sweep is stopped, and its finished cells are kept." if running else "Nothing was running.")
    return 0
