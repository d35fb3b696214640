"""A workload's first cells: those asked for, and the reference, yardstick and baseline around them."""

import re
from dataclasses import replace

from sweeper.config.settings import DeviceKind, Settings, Timing
from sweeper.judge.results import StudyResults, twin_of
from sweeper.plan.defaults import resolve
from sweeper.records import files
from sweeper.records.config.setup import SETUP_GROUPS, Budget, Dtype, Precision, Setup
from sweeper.records.manifest import REPEAT, Cell, Choice, Prepared, Request, Role, Study


def plan_study(request: Request, prepared: Prepared, settings: Settings) -> Study:
    timed: dict[str, Cell] = {}
    named: dict[tuple[int, str | None], str] = {}
    wanted: list[tuple[Role, Choice]] = [("candidate", choice) for choice in request.candidates]
    for role, choice in [] if request.control_of else [("baseline", request.baseline), *wanted]:
        new = make_cell(role, resolve(choice, prepared), prepared, settings.timing)
        new.after = named[choice.point, choice.when.equivalent] if choice.when else None
        cell = timed.setdefault(new.id, new)
        cell.roles = list(dict.fromkeys(cell.roles + new.roles))
        cell.choice.name = cell.choice.name or choice.name
        named[choice.point, choice.name] = cell.id

    study = Study(request, prepared, [_plain("reference", Dtype.fp32, request, prepared), *timed.values()])
    study.cells += [make_repeat(cell) for cell in timed.values() if cell.choice.setup.deterministic]
    for choice in request.controls:
        control = make_cell("control", resolve(choice, prepared), prepared, timing=None)
        study.cells += [control] if all(cell.id != control.id for cell in study.cells) else []
    _add_yardstick(study)
    return study


def carry_over(cells: list[Cell], study: Study) -> None:
    """Add the cells of another plan for the same workload. Its baseline comes as a mere candidate."""
    known = {cell.id for cell in study.cells}
    study.cells += [
        replace(cell, roles=["candidate"] if cell.competes else cell.roles) for cell in cells if cell.id not in known
    ]
    _add_yardstick(study)


def _add_yardstick(study: Study) -> None:
    rounded = any(cell.choice.setup != twin_of(cell.choice.setup) for cell in study.cells)
    if rounded and not study.find("yardstick"):
        study.cells.insert(1, _plain("yardstick", Dtype.bf16, study.request, study.prepared))


def make_twin(cell: Cell, prepared: Prepared) -> Cell:
    tweaks = [tweak for tweak in cell.choice.tweaks if not re.match(r"\+*(precision\.|kernels\.fla=)", tweak)]
    choice = Choice(twin_of(cell.choice.setup), cell.choice.options | {"precision": "fp32"}, tweaks)
    return make_cell("twin", choice, prepared, timing=None)


def make_repeat(cell: Cell) -> Cell:
    """The same run in another process, to see whether it is bit-exact."""
    return replace(cell, id=cell.id + REPEAT, roles=["repeat"])


def make_rematch(contenders: list[Cell], evidence: StudyResults, timing: Timing) -> Cell:
    """Their next heat. Its id changes if a contender is run again."""
    cell_ids, results = [cell.id for cell in contenders], [evidence.result(cell) for cell in contenders]
    runs = sorted((key, result.total_s, result.startup_s) for key, result in zip(cell_ids, results, strict=True))
    identity = files.digest(runs, len(evidence.retimings(cell_ids)))
    rematch = Cell(f"rematch-{identity[:8]}", ["rematch"], replace(contenders[0].choice, name=None, when=None), timing)
    rematch.contenders = cell_ids
    memories = [result.memory for result in results if result.memory]
    peaks = [memory.allocated_gb for memory in memories]
    # Where it was not measured, a waiting contender holds no more than the smallest peak among them.
    resting_gb = max(memory.resting_gb or min(peaks) for memory in memories)
    machine = results[0].machine
    if machine and machine.kind is DeviceKind.cuda and machine.memory_gb:
        rematch.park = max(peaks) + (len(peaks) - 1) * resting_gb > 0.8 * machine.memory_gb
    rematch.host_gb = sum(memory.host_gb + rematch.park * resting_gb for memory in memories)
    return rematch


def make_cell(role: Role, choice: Choice, prepared: Prepared, timing: Timing | None) -> Cell:
    """Its id is the same only for the same measurement, so an existing result can be trusted."""
    words = [choice.options[group] for group in ("precision", "kernels", "checkpointing", "budget")]
    stem = re.sub(r"[^\w.-]+", "_", "-".join(words) if timing else role, flags=re.ASCII)[:64]
    identity = files.digest(prepared.id, choice.setup, timing.extent if timing else role)
    return Cell(f"{stem}-{identity[:8]}", [role], choice, timing)


def _plain(role: Role, dtype: Dtype, request: Request, prepared: Prepared) -> Cell:
    """One example at a time, and no optional kernel. Built from the schema, which no override reaches."""
    setup = Setup(precision=Precision(dtype), budget=Budget(1), knobs=request.baseline.setup.knobs)
    setup.kernels.fla = False
    usual = {"checkpointing": "full", "budget": "1", "attention": "auto", "batching": "padded", "trainer": "loop"}
    choice = resolve(Choice(setup, dict.fromkeys(SETUP_GROUPS, "none") | usual | {"precision": dtype.value}), prepared)
    return make_cell(role, replace(choice, tweaks=[]), prepared, timing=None)
