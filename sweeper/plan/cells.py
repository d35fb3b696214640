"""A workload's first cells: those asked for, and the reference, yardstick and baseline around them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from sweeper.config import DeviceKind, Settings, Timing
from sweeper.judge.results import StudyResults
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.kernels import Kernels
from sweeper.options.parallel import Parallel
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.plan import fitting, layouts, script
from sweeper.records import REPEAT, Cell, Choice, Prepared, Request, Role, Study, files

WEIGHTS_SHARE = 0.3  # of a GPU's memory; a reference whose weights take more checkpoints every example
ACTIVATIONS_SHARE = 0.05  # of it, for an example that the reference does not checkpoint


def plan_study(request: Request, prepared: Prepared, settings: Settings) -> Study:
    timed: dict[str, Cell] = {}
    named: dict[tuple[int, str | None], str] = {}
    wanted: list[tuple[Role, Choice]] = [("candidate", choice) for choice in request.candidates]
    baseline = script.as_written(prepared) if prepared.script else request.baseline
    if prepared.script and request.search and len(wanted) == 1 and wanted[0][1].setup == request.baseline.setup:
        wanted = []  # the search runs the plainest setup only if it has to start from there
    for role, choice in [] if request.control_of else [("baseline", baseline), *wanted]:
        new = make_cell(role, choice if choice.is_script else choice.resolved(prepared), prepared, settings.timing)
        new.after = named[choice.point, choice.when.equivalent] if choice.when else None
        alike = next((cell for cell in timed.values() if _differs_only_in_idle_budget(new, cell, prepared)), None)
        if alike:
            budgets = (each.choice.options["budget"] for each in (new, alike))
            note = "budget={} splits every step as budget={} does, so they are one cell.".format(*budgets)
            prepared.notes = list(dict.fromkeys([*prepared.notes, note]))
        cell = alike or timed.setdefault(new.id, new)
        cell.roles = list(dict.fromkeys(cell.roles + new.roles))
        cell.choice.name = cell.choice.name or choice.name
        named[choice.point, choice.name] = cell.id

    layout = layouts.of_reference(request, prepared, settings.shard_reference)
    study = Study(request, prepared, [_plain("reference", Dtype.fp32, layout, request, prepared), *timed.values()])
    repeated = [cell for cell in timed.values() if cell.choice.setup.deterministic]  # to see whether it is bit-exact
    study.cells += [replace(cell, id=cell.id + REPEAT, roles=["repeat"]) for cell in repeated]
    for choice in request.controls:
        control = make_cell("control", choice.resolved(prepared), prepared, timing=None)
        study.cells += [control] if all(cell.id != control.id for cell in study.cells) else []
    _add_yardstick(study, request.candidates if prepared.script and not wanted else ())
    return study


def _differs_only_in_idle_budget(new: Cell, cell: Cell, prepared: Prepared) -> bool:
    """Whether the two would run alike, since both budgets hold any step. A named setup keeps its own row."""
    own = new.choice.setup
    other = cell.choice.setup
    if new.choice.name or cell.after or own.budget == other.budget or replace(own, budget=other.budget) != other:
        return False
    return fitting.execution(own, prepared) == fitting.execution(other, prepared)


def carry_over(cells: list[Cell], study: Study) -> None:
    """Add the cells of another plan for the same workload. Its baseline comes as a mere candidate."""
    known = {cell.id for cell in study.cells}
    new = [cell for cell in cells if cell.id not in known]
    study.cells += [replace(cell, roles=["candidate"]) if cell.competes else cell for cell in new]
    _add_yardstick(study)


def _add_yardstick(study: Study, to_come: Sequence[Choice] = ()) -> None:
    choices = [cell.choice for cell in study.cells if cell.is_judged]
    choices += [choice.resolved(study.prepared) for choice in to_come]
    rounded = any(choice.setup != choice.setup.twin() for choice in choices)
    if not rounded or study.yardstick:
        return
    baseline = study.find("baseline")
    command = study.prepared.script
    if baseline and command and command.is_plain_bf16:
        baseline.roles.append("yardstick")
    else:
        study.cells.insert(1, make_yardstick(study))


def make_yardstick(study: Study) -> Cell:
    layout = study.cells[0].choice.setup.parallel  # the reference's
    return _plain("yardstick", Dtype.bf16, layout, study.request, study.prepared)


def make_retiming(cells: list[Cell], study_results: StudyResults, timing: Timing) -> Cell:
    """The next re-timing job of these cells. Its id changes if one of them is run again."""
    cell_ids = [cell.id for cell in cells]
    results = [study_results.result(cell) for cell in cells]
    runs = sorted((key, result.total_s, result.startup_s) for key, result in zip(cell_ids, results, strict=True))
    identity = files.digest(runs, len(study_results.retimings(cell_ids)))
    job = Cell(f"rematch-{identity[:8]}", ["rematch"], replace(cells[0].choice, name=None, when=None), timing)
    job.contenders = cell_ids
    job.ranks = cells[0].ranks
    memories = [result.memory for result in results if result.memory]
    peaks = [memory.allocated_gb for memory in memories]
    # Where it was not measured, a waiting cell holds no more than the smallest peak among them.
    resting_gb = max(memory.resting_gb or min(peaks) for memory in memories)
    machine = results[0].machine
    if machine and machine.kind is DeviceKind.cuda and machine.memory_gb:
        job.park = max(peaks) + (len(peaks) - 1) * resting_gb > 0.8 * machine.memory_gb
    job.host_gb = sum(memory.host_gb + job.park * resting_gb for memory in memories)
    return job


def make_sizing(cell: Cell, prepared: Prepared, limit_gb: float) -> Cell:
    """The job that finds how long an example could be, for this cell's setup to keep to the limit."""
    identity = files.digest(prepared.id, cell.choice.setup, limit_gb)
    choice = replace(cell.choice, name=None, when=None)
    return Cell(f"sizing-{identity[:8]}", ["sizing"], choice, cell.timing, limit_gb=limit_gb)


def make_cell(role: Role, choice: Choice, prepared: Prepared, timing: Timing | None) -> Cell:
    """A cell whose id is the same only for the same measurement, so that an existing result can be trusted."""
    words = [choice.options[group] for group in ("precision", "kernels", "checkpointing", "budget")]
    words = ["as-written"] if choice.is_script else words
    stem = re.sub(r"[^\w.-]+", "_", "-".join(words) if timing else role, flags=re.ASCII)[:64]
    identity = files.digest(prepared.id, choice.setup, timing.extent if timing else role)
    return Cell(f"{stem}-{identity[:8]}", [role], choice, timing, ranks=prepared.script.ranks if prepared.script else 1)


def _plain(role: Role, dtype: Dtype, layout: Parallel, request: Request, prepared: Prepared) -> Cell:
    """The reference or the yardstick: one example at a time, and no optional kernel.

    Built from the schema, which no override reaches.
    """
    if prepared.script:
        return make_cell(role, script.plain(prepared, dtype), prepared, timing=None)
    setup = Setup(Precision(dtype), Kernels(fla=False), budget=Budget(1), knobs=request.baseline.setup.knobs)
    usual = {"checkpointing": "full", "budget": "1", "attention": "auto", "batching": "padded", "trainer": "loop"}
    names = dict.fromkeys(SETUP_GROUPS, "none") | usual | {"precision": dtype.value}
    choice = Choice(setup, [f"{group}={name}" for group, name in names.items()])
    choice = choice.with_option("parallel", layout)
    choice = choice.with_option("checkpointing", _checkpointing(choice.setup, prepared))
    return make_cell(role, choice.resolved(prepared), prepared, timing=None)


def _checkpointing(plain: Setup, prepared: Prepared) -> Checkpointing:
    """On a GPU with room, short examples are not recomputed. Alone in a micro-batch, they wait for Python."""
    context = prepared.context(plain)
    gb_per_token = prepared.model.fp32_activations_gb(0, kept=1)
    memory_gb = context.machine.memory_gb if context.on_gpu and not plain.parallel.active else None
    if not (memory_gb and gb_per_token) or plain.parallel.state_gb(context) > WEIGHTS_SHARE * memory_gb:
        return Checkpointing()
    return Checkpointing(CheckpointMode.above, math.ceil(ACTIVATIONS_SHARE * memory_gb / gb_per_token))
