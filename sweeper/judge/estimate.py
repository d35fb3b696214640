"""What the measured speeds mean for a user's whole run: its hours, its cost, and when tuning has paid for itself."""

import math
from typing import NamedTuple

from sweeper.judge.results import StudyResults
from sweeper.records import CellReport, Estimate, Result, Speed
from sweeper.records.script import Script

HOUR_S = 3600
CAPTURING_STEPS = 8  # CUDA graphs have eight sizes per doubling of tokens, so about as many steps meet new ones


class _Pace(NamedTuple):
    startup_s: float  # all that happens once: imports, loading, the start-up check, compilation
    compute_s: float  # of the mean step
    step_s: float  # the same, with the wait for its batches


def estimate(results: StudyResults, baseline: CellReport, winner: CellReport | None, price: float | None) -> Estimate:
    """Everything is unknown unless the workload is a user's command, since only that says how long the run is."""
    script = results.study.prepared.script
    if not (script and script.steps):
        return Estimate()
    own, best = (_pace(script, results, row) if row and row.tokens_per_s else None for row in (baseline, winner))
    tuning_s = script.ranks * (script.survey_s + sum(result.total_s or 0 for result in results.by_cell.values()))
    tokens = round(script.steps * script.step_tokens * script.processes)
    found = Estimate(tokens, steps=script.steps, gpus=script.processes, tuning_hours=tuning_s / HOUR_S)
    found.loader_step_s = script.loader_s

    def whole_run(pace: _Pace) -> tuple[float, float | None]:
        hours = (pace.startup_s + script.steps * pace.step_s) / HOUR_S
        return hours, price and hours * script.processes * price

    if own:
        found.baseline_hours, found.baseline_cost = whole_run(own)
        found.baseline_startup_s = own.startup_s
        found.baseline_step_s = own.step_s
    if best:
        found.winner_hours, found.winner_cost = whole_run(best)
        found.winner_startup_s = best.startup_s
        found.winner_step_s = best.step_s
        found.loader_bound = script.loader_s > best.compute_s
    if own and best and own.step_s > best.step_s:
        spent_s = tuning_s / script.processes + best.startup_s - own.startup_s  # the run has all GPUs at once
        found.pays_back_after_steps = max(1, math.ceil(spent_s / (own.step_s - best.step_s)))
    return found


def _pace(script: Script, results: StudyResults, row: CellReport) -> _Pace:
    speed = results.by_cell[row.id].speed
    cells = results.study.cells
    assert speed
    assert row.tokens_per_s
    setup = next(cell.choice.setup for cell in cells if cell.id == row.id)
    # The real run finds its kernels compiled. So did the cells that a search tried on top of this one.
    heirs = [cell for cell in cells if cell.parent == row.id and cell.choice.setup.compile == setup.compile]
    alike = map(results.by_cell.get, [row.id, *(cell.id for cell in heirs if not setup.trainer.active)])
    startup_s = min(_startup_s(result) for result in alike if result and result.speed)
    compute_s = script.step_tokens * script.ranks / row.tokens_per_s
    if setup.graphs.active:
        startup_s += min(script.steps, CAPTURING_STEPS) * _new_shapes_s(speed)
    # Workers prepare the next batches during a step. Without any, the step waits for them.
    step_s = max(compute_s, script.loader_s) if script.loader_workers else compute_s + script.loader_s
    return _Pace(startup_s, compute_s, step_s)


def _startup_s(result: Result) -> float:
    """A cell's start-up time, with what the first pass over the timed steps took longer than the others."""
    speed = result.speed
    assert speed
    return (result.startup_s or 0) + max(0, sum(speed.first_pass_s) - speed.timed_s / len(speed.passes_s))


def _new_shapes_s(speed: Speed) -> float:
    """What capturing graphs adds to a step. The least of any step, so that no one-off counts."""
    settled = map(max, zip(*speed.passes_s, strict=True))
    return max(0, min(first - later for first, later in zip(speed.first_pass_s, settled, strict=True)))
