"""`sweeper export`: print the winner as another trainer's settings on stdout, with remarks on stderr."""

import shlex
from pathlib import Path

import yaml

from sweeper import exports
from sweeper.config import Flag
from sweeper.errors import BadInput, unknown
from sweeper.records import CellReport, Folder, Report, Winner, WorkloadReport, files, group_of
from sweeper.records.winners import load_winner
from sweeper.redaction import Vault
from sweeper.report import wording
from sweeper.report.terminal import console, say

MIXIN = "To apply the whole winner in Trainer or SFTTrainer, use the mixin: sweeper.with_winner(Trainer, {path!r})"


def export(path: str, target: str, workload_id: str | None, flags_file: str | None) -> int:
    """Export the winner of the folder's last report, so any limits given to `sweeper report` apply."""
    folder = Folder.named(path)
    err = console(stderr=True)
    settings = folder.read_manifest().settings
    workload, winner_folder = _chosen(folder, workload_id)
    if not files.read_if_intact(winner_folder / "winner.yaml", Winner):
        say(err, f"{workload.name} has no winner to export. To see why: sweeper report {folder.path}", "red")
        return 1
    winner = load_winner(winner_folder)
    if workload.unfinished:
        say(err, f"Warning: {wording.conclusion(workload)}", "yellow")
    for warning in workload.warnings:
        say(err, f"Warning: {warning}", "yellow")
    row = workload.cell(winner.cell)
    if winner.as_written:
        say(err, f"{wording.none_faster(winner)}, so there is no setting to change.")
        print("" if target == "flags" else "{}")
        return 0
    if target == "flags":
        exports.validate_flags(mapping := _mapping(flags_file, settings.flags), row.options)
        print(exports.as_flags(mapping, winner.setup, winner.overrides))
        lost = exports.unmapped(mapping, winner.setup, winner.overrides)
        if lost:
            say(err, "No flag carries these parts of the winner, so your script decides them:", "yellow")
            say(err, "\n".join(f"  {part}" for part in lost))
        return 0
    if winner.workload.own_task:
        raise BadInput(f"The winner trains {winner.workload.own_task}, which {target} cannot. Try --to flags.")

    nearest = exports.export(winner, target)
    print(yaml.safe_dump(nearest.settings, sort_keys=False), end="")
    for remark in nearest.remarks:
        say(err, remark)
    if nearest.gaps:
        say(err, f"These are the nearest settings of {target}. Their speed and memory were not measured.", "yellow")
        for group, gap in nearest.gaps.items():
            option = row.options.get(group, "true")  # `deterministic` is a switch
            say(err, f"  {group}={option}: {gap}{_cost(group, option, workload)}")
        if winner.script:
            run = shlex.join(["sweeper", "run", str(winner_folder), "--", *winner.workload.command])
            say(err, f"To apply the whole winner: {run}")
        else:
            say(err, MIXIN.format(path=str(winner_folder / "winner.yaml")))
            say(err, "To measure what plain arguments give, sweep trainer=stock batching.size=...")
    return 0


def _chosen(folder: Folder, workload_id: str | None) -> tuple[WorkloadReport, Path]:
    report = files.read_if_intact(folder.report_json, Report)
    if not report:
        raise BadInput(f"{folder.path} has no report yet, or a damaged one. Run: sweeper report {folder.path}")
    report = files.mapped(report, Vault().hide)  # an older one holds its command as it was typed
    by_id = {workload.id: workload for workload in report.workloads}
    if workload_id and workload_id not in by_id:
        raise unknown("workload", workload_id, by_id)
    if len(by_id) == 1:
        return report.workloads[0], folder.path
    if not workload_id:
        listed = "".join(f"\n  --workload {key}  ({workload.name})" for key, workload in by_id.items())
        raise BadInput(f"{folder.path} has several workloads. Choose one:{listed}")
    return by_id[workload_id], folder.workload(workload_id)


def _mapping(name: str | None, from_sweep: dict[str, Flag]) -> dict[str, Flag]:
    mapping = files.read_if_there(Path(name), dict[str, Flag]) if name else from_sweep
    if not mapping:
        raise BadInput(f"{name} is missing or empty." if name else "The sweep maps no `flags`. Give --flags FILE.yaml.")
    return mapping


def _cost(group: str, option: str, workload: WorkloadReport) -> str:
    """A sentence on the speed lost without this option, if two timed cells differ only in its group."""
    timed = [row for row in workload.cells if row.competes and row.tokens_per_s and row.verdict == "equivalent"]
    # Packing also changes the attention, and a trainer without a token budget uses fixed batches.
    groups = {"batching": ("batching", "attention"), "budget": ("batching",)}.get(group, (group,))

    def rest(row: CellReport) -> set[str]:
        return {word for word in row.overrides if group_of(word) not in groups}

    def lacks(row: CellReport) -> bool:
        return row.options["batching"] == "fixed" if group == "budget" else row.options.get(group, option) != option

    for having in (row for row in timed if not lacks(row)):  # the fastest first
        other = next((row for row in timed if lacks(row) and rest(row) == rest(having)), None)
        if other:
            change = (other.tokens_per_s or 0) / (having.tokens_per_s or 1) - 1
            return f" In the sweep, {groups[0]}={other.options[groups[0]]} in its place was {change:+.0%} in speed."
    return ""
