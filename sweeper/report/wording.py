"""The text that the terminal and the HTML page share."""

import shlex
from collections.abc import Callable, Iterator

from sweeper.config import Check
from sweeper.records import CellReport, WorkloadReport
from sweeper.records.report import CellChange, Comparison, Winner, WorkloadChange

WORTH_ASKING = 1.1  # the estimated gain of a lower precision, below which it is not named
CHANGE_COLUMNS = ("setup", "tokens/s", "change (95% interval)", "peak GB", "grad distance", "verdict", "regression")


def status_word(row: CellReport) -> str:
    """The verdict column's word: the verdict, or the status of a cell that has none."""
    if row.status != "ok":
        return row.status
    if row.provisional:
        return "provisional"
    return row.verdict if row.competes or {"twin", "control"} & set(row.roles) else "-"


def reason(row: CellReport, workload: WorkloadReport) -> str:
    if row.id == workload.winner:
        return winners_word(workload)
    return "; ".join(filter(None, [row.reason, without_effect(row)]))


def without_effect(row: CellReport) -> str:
    """The options in the row's label that were left out, and why. Its figures and its verdict do not cover them."""
    named = {word.partition("=")[0] for word in row.label.split()}
    return "; ".join(f"{group} is left out: {why}" for group, why in row.left_out.items() if group in named)


def winners_word(workload: WorkloadReport) -> str:
    return "best so far" if workload.unfinished else "winner"


def title(row: CellReport) -> str:
    return f"{row.label} (baseline)" if "baseline" in row.roles else row.label


def conclusion(workload: WorkloadReport) -> str:
    if workload.unfinished:
        return _so_far(workload)
    if not workload.winner:
        return "No winner: no cell is equivalent, checked in fp32 and within the memory limit."
    return f"Winner: {_winner(workload)}."


def _so_far(workload: WorkloadReport) -> str:
    if workload.in_run and workload.winner:
        return f"Unfinished: the training ended before its search did. The best so far: {_winner(workload)}."
    cause = "has cells left to run" if workload.unfinished == "stopped" else "used up its minutes"
    sentences = [f"Unfinished: the sweep {cause}."]
    if not workload.winner:
        sentences.append("No setup is proven yet.")
    elif workload.winner == workload.baseline:
        sentences.append("No setup is yet proven faster than the baseline.")
    else:
        sentences.append(f"The best so far: {_winner(workload)}.")
    leader = next((row for row in workload.cells if row.provisional), None)
    if leader:
        gain = f", at {leader.speedup:.2f}x the baseline" if leader.speedup else ""
        sentences.append(f"Ahead, but not yet checked in fp32: {leader.label}{gain}.")
    return " ".join(sentences)


def _winner(workload: WorkloadReport) -> str:
    assert workload.winner
    row = workload.cell(workload.winner)
    figures = f"{row.tokens_per_s:,.0f} {workload.unit}/s in {row.peak_memory_gb:.3g} GB"
    figures += f", and {row.host_memory_gb:.3g} GB on the host" if row.host_memory_gb else ""
    if row.id == workload.baseline:
        return f"the baseline stays ({row.label}), at {figures}"
    if workload.estimated_speedup:
        return f"{row.label}, an estimated {workload.estimated_speedup:.1f}x the baseline, at {figures}"
    if not row.speedup_interval:
        return f"{row.label}, at {figures}"
    low, high = row.speedup_interval
    return f"{row.label}, {row.speedup:.2f}x the baseline ({low:.2f} to {high:.2f}), at {figures}"


def none_faster(winner: Winner) -> str:
    """What a winner means that is the tuned command itself."""
    if winner.unfinished:
        return "The search is unfinished, and no setup is yet proven faster than the command as written"
    return "No setup beat the command as written"


def overrides(workload: WorkloadReport) -> str | None:
    """The winner's, unless that is a user's command as it is written."""
    if not workload.winner or (workload.command and workload.winner == workload.baseline):
        return None
    return shlex.join(workload.cell(workload.winner).overrides)


def whole_run(workload: WorkloadReport) -> Iterator[str]:
    """Yield the sentences on a tuned command's whole run: its time, its cost, and when tuning pays back."""
    found = workload.estimate
    runs = {"as written": (found.baseline_hours, found.baseline_cost)}
    runs |= {"with the winner": (found.winner_hours, found.winner_cost)} if overrides(workload) else {}
    parts = [
        f"{duration(hours)} {how}" + (f" (cost {cost:,.2f})" if cost else "")
        for how, (hours, cost) in runs.items()
        if hours
    ]
    if parts:
        gpus = f" on {found.gpus} devices" if (found.gpus or 1) > 1 else ""
        whole = "The training alone" if workload.in_run else "The whole run"  # only `tune` times the script's start
        yield f"{whole}, {found.steps:,} steps and about {found.tokens:,} {workload.unit}{gpus}: {', '.join(parts)}."
    steps = found.pays_back_after_steps
    if steps and found.tuning_hours and found.baseline_step_s:
        length = f"{steps:,} steps ({duration(steps * found.baseline_step_s / 3600)} as written, without start-up)"
        yield f"Tuning took {duration(found.tuning_hours)}, and pays back in a run of {length}."
    if workload.in_run:
        yield from filter(None, [estimated_precisions(workload.lower_precisions)])
    elif workload.lower_precisions:
        yield _lower_precisions(workload.lower_precisions)


def estimated_precisions(gains: dict[str, float]) -> str | None:
    worthwhile = {name: gain for name, gain in gains.items() if gain > WORTH_ASKING}
    if not worthwhile:
        return None
    speeds = " and ".join(f"{gain:.1f}x from precision={name}" for name, gain in worthwhile.items())
    return f"The script trains in fp32, and stays so. It might gain about {speeds}; `tune` measures how much."


def _lower_precisions(gains: dict[str, float]) -> str:
    speeds = " and ".join(f"{name} runs at {gain:.2f}x" for name, gain in gains.items())
    best = max(gains, key=gains.__getitem__)
    advice = f" To check and use it, tune with: +experiment=auto precision={best}" if gains[best] > 1 else ""
    return f"The script trains in fp32, and the winner keeps that. Against it, {speeds}.{advice}"


def duration(hours: float) -> str:
    return (
        f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} min" if 60 * hours >= 1 else f"{3600 * hours:.0f} s"
    )


def findings(workload: WorkloadReport, verbose: bool = True) -> Iterator[str]:
    """Yield one sentence for each notable result besides the winner."""
    winner = workload.cell(workload.winner) if workload.winner else None
    winning_rate = (winner and winner.tokens_per_s) or 0
    for row in workload.cells:
        if row.competes and row.verdict == "different" and (row.tokens_per_s or 0) > winning_rate:
            passes = f"it would pass at {' '.join(row.would_pass)}" if row.would_pass else "no tolerance would pass it"
            yield f"Faster but different: {row.label}, at {row.tokens_per_s:,.0f} {workload.unit}/s; {passes}."
        if row.competes and len(row.rank_peaks_gb) > 1 and (verbose or row is winner):
            yield f"Peak GB of each rank: {', '.join(map(gigabytes, row.rank_peaks_gb))} ({row.label})."
        if row.bit_exact is not None:
            exact = "Bit-exact" if row.bit_exact else "NOT bit-exact"
            yield f"{exact} in two processes{_cost_of_determinism(row)}: {row.label}."
    if winner and not workload.command and (tokens := workload.pays_off_after_tokens):
        length = duration(tokens / (winner.tokens_per_s or 1) / 3600)
        yield f"The winner starts slower, and pays off after {tokens:,.0f} {workload.unit} ({length})."
    if winner and winner.left_out:
        yield f"Left out of the winner in this script: {'; '.join(map(': '.join, winner.left_out.items()))}."
    if winner and winner.uncovered:
        yield f"Limits of the winner's logic check: {'; '.join(winner.uncovered)}."


def _cost_of_determinism(row: CellReport) -> str:
    if row.determinism_cost is None or not row.determinism_cost_interval:
        return ""
    least, most = row.determinism_cost_interval
    return f", at {-row.determinism_cost:+.0%} in speed ({-most:+.0%} to {-least:+.0%})"


def heading(workload: WorkloadReport) -> str:
    limit = f", memory limit {workload.memory_limit_gb:.3g} GB" if workload.memory_limit_gb else ""
    return f"{workload.name} on {workload.machine.device or workload.machine.kind}{limit}"


def number(value: float | None, pattern: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{pattern}}{unit}"


def gigabytes(value: float | None) -> str:
    return number(value, ".1f" if (value or 0) >= 10 else ".2f")


def number_columns(workload: WorkloadReport, check: Check) -> dict[str, Callable[[CellReport], str]]:
    """A formatter for each numeric column, leaving out the columns that do not apply to this workload."""
    columns: dict[str, Callable[[CellReport], str]] = {}
    columns[f"{workload.unit}/s"] = lambda row: number(row.tokens_per_s, ",.0f")
    if any(row.processes > 1 for row in workload.cells):
        columns["per device"] = lambda row: number(row.tokens_per_s_per_gpu, ",.0f")
    if any(row.scaling for row in workload.cells):
        columns["scaling"] = lambda row: number(row.scaling, ".0%")
    if any(row.generating_s for row in workload.cells):
        columns["generating s"] = lambda row: number(row.generating_s, ".3g")
        columns["training s"] = lambda row: number(row.training_s, ".3g")
    columns["speed-up"] = lambda row: number(row.speedup, ".2f", "x")
    if any(row.share_of_peak for row in workload.cells):
        columns["MFU"] = lambda row: number(row.share_of_peak, ".0%")
    columns["peak GB"] = lambda row: gigabytes(row.peak_memory_gb)
    if any(row.host_memory_gb for row in workload.cells):
        columns["host GB"] = lambda row: gigabytes(row.host_memory_gb)
    columns["grad error"] = lambda row: number(row.errors.grad if row.errors else None, ".2g")
    if check.min_cosine is not None:
        columns["cosine"] = lambda row: number(row.errors.cosine if row.errors else None, ".5f")
    return columns


def change_row(cell: CellChange) -> list[str]:
    """A row of the comparison table, with one string for each of CHANGE_COLUMNS."""

    def both(describe: Callable[[CellReport], str]) -> str:
        was, now = (describe(row) if row else "absent" for row in (cell.before, cell.after))
        return was if was == now else f"{was} -> {now}"

    speed = "-"
    if cell.speed_ratio and cell.speed_interval:
        low, high = cell.speed_interval
        speed = f"{cell.speed_ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})"
        speed += ", under CPU contention" * cell.crowded
    rates = both(lambda row: number(row.tokens_per_s, ",.0f"))
    memory = both(lambda row: gigabytes(row.peak_memory_gb))
    distance = number(cell.grad_distance, ".2g")
    return [cell.label, rates, speed, memory, distance, both(status_word), cell.regression or ""]


def winners(workload: WorkloadChange) -> str:
    if not workload.winner_changed:
        return f"The winner is the same: {workload.winner_after or 'none'}"
    return f"The winner changed: {workload.winner_before or 'none'} -> {workload.winner_after or 'none'}"


def regressions(comparison: Comparison) -> str:
    found = ("Regression" if comparison.regressed else "No regression") + " in speed" * comparison.speed_only
    workloads = (workload for sweep in comparison.sweeps for workload in sweep.workloads)
    apart = [each.name for each in workloads if all(cell.grad_limit is None for cell in each.cells)]
    caveat = f" The gradients of {apart[0]} were not compared: that needs the same weights and data." if apart else ""
    return f"{found} at a threshold of {comparison.threshold:.0%}.{'' if comparison.speed_only else caveat}"
