"""Looking in on a running sweep, and stopping it."""

import shlex
import time
from collections import Counter
from pathlib import Path

from sweeper.commands.report import conclude
from sweeper.judge.study import assess_all
from sweeper.judge.verdicts import labels
from sweeper.launch import locks
from sweeper.launch.progress import outcome, phase
from sweeper.launch.slurm import SlurmLauncher
from sweeper.plan.stages import next_stage
from sweeper.records.folder import Folder
from sweeper.records.results import UNFINISHED
from sweeper.report.console import STATUS_STYLES, console, new_table, say, show_table, text
from sweeper.report.gather import gather


def status(path: str) -> int:
    """Changes nothing in the folder but the kept distances."""
    folder, out = Folder(Path(path)), console()
    manifest = folder.read_manifest()
    slurm = SlurmLauncher(folder, manifest.settings)
    jobs = slurm.live_jobs() if slurm.record.cells else {}
    driven = locks.has_driver(folder) or slurm.record.follow_up in jobs

    counts: Counter[str] = Counter()
    more_to_plan = False
    for study in manifest.studies:
        evidence = gather(folder, study)
        table, names = new_table("cell", "state", "detail"), labels(study)
        statuses = {row.id: row.status for row in assess_all(evidence, manifest.settings).values()}
        for cell in study.cells:
            place, job = folder.cell(cell.id), slurm.record.cells.get(cell.id)
            state, detail = str(statuses[cell.id]), ""
            if result := place.read_result():
                detail = outcome(result, study.prepared.model.unit)
            elif state == "pending" and (job in jobs or (driven and not job)):
                detail = phase(place)
                state = "running" if detail else "queued"
                detail += f" (job {job})" if job else ""
            counts[state] += 1
            table.add_row(text(names[cell.id]), text(state, STATUS_STYLES.get(state)), text(detail.strip()))
        say(out, study.name, "bold")
        show_table(out, table)
        more_to_plan |= bool(next_stage(evidence, manifest.settings))

    say(out, ", ".join(f"{count} {state}" for state, count in counts.items()))
    if slurm.record.refusal:
        say(out, f"The next stage could not be submitted from a compute node. {slurm.record.refusal}", "yellow")
    if driven:
        say(out, "The sweep is running.")
    elif jobs or more_to_plan or counts.keys() & set(UNFINISHED):
        say(out, f"The sweep has stopped short. To complete it: {shlex.join(['sweeper', 'resume', path])}", "yellow")
    else:
        say(out, f"The sweep has finished. To see it: {shlex.join(['sweeper', 'report', path])}")
    return 0


def cancel(path: str) -> int:
    folder = Folder(Path(path))
    folder.read_manifest()
    running = locks.has_driver(folder)
    folder.stop.touch()
    with locks.driving(folder, wait=True):
        manifest = folder.read_manifest()
        slurm = SlurmLauncher(folder, manifest.settings)
        if slurm.record.cells:
            running = True
            slurm.cancel()
            while slurm.poll():
                time.sleep(slurm.poll_s)
        if running:
            conclude(folder, manifest)
    say(console(), "The sweep is stopped, and its finished cells are kept." if running else "Nothing was running.")
    return 0
