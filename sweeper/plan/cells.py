"""A workload's first cells: those asked for, and the reference, yardstick and baseline around them."""

import re
from dataclasses import replace

from sweeper.judge.evidence import twin_of
from sweeper.plan.defaults import resolve
from sweeper.records import files
from sweeper.records.config import Budget, Dtype, Precision, Settings, Setup, Timing
from sweeper.records.manifest import Cell, Choice, Prepared, Request, Role, Study


def plan_study(request: Request, prepared: Prepared, settings: Settings) -> Study:
    timed: dict[str, Cell] = {}
    named: dict[tuple[int, str | None], str] = {}
    wanted: list[tuple[Role, Choice]] = [("candidate", choice) for choice in request.candidates]
    for role, choice in [("baseline", request.baseline), *wanted]:
        new = make_cell(role, resolve(choice, prepared), prepared, settings.timing)
        new.after = named[choice.point, choice.when.equivalent] if choice.when else None
        cell = timed.setdefault(new.id, new)
        cell.roles = list(dict.fromkeys(cell.roles + new.roles))
        cell.choice.name = cell.choice.name or choice.name
        named[choice.point, choice.name] = cell.id

    study = Study(request, prepared, [_plain("reference", Dtype.fp32, prepared), *timed.values()])
    _add_yardstick(study)
    return study


def carry_over(cells: list[Cell], study: Study) -> None:
    """Add the cells of another plan for the same workload. Its baseline comes as a mere candidate."""
    known = {cell.id for cell in study.cells}
    study.cells += [
        replace(cell, roles=["candidate"] if cell.timing else cell.roles) for cell in cells if cell.id not in known
    ]
    _add_yardstick(study)


def _add_yardstick(study: Study) -> None:
    rounded = any(cell.choice.setup != twin_of(cell.choice.setup) for cell in study.cells)
    if rounded and not study.find("yardstick"):
        study.cells.insert(1, _plain("yardstick", Dtype.bf16, study.prepared))


def make_twin(cell: Cell, prepared: Prepared) -> Cell:
    tweaks = [tweak for tweak in cell.choice.tweaks if not re.match(r"\+*(precision\.|kernels\.fla=)", tweak)]
    choice = Choice(twin_of(cell.choice.setup), cell.choice.options | {"precision": "fp32"}, tweaks)
    return make_cell("twin", choice, prepared, timing=None)


def make_cell(role: Role, choice: Choice, prepared: Prepared, timing: Timing | None) -> Cell:
    """Its id is the same only for the same measurement, so an existing result can be trusted."""
    words = [choice.options[group] for group in ("precision", "kernels", "checkpointing", "budget")]
    stem = re.sub(r"[^\w.-]+", "_", "-".join(words) if timing else role, flags=re.ASCII)[:64]
    identity = files.digest(prepared.id, choice.setup, timing or role)
    return Cell(f"{stem}-{identity[:8]}", [role], choice, timing)


def _plain(role: Role, dtype: Dtype, prepared: Prepared) -> Cell:
    """One example at a time, and no optional kernel. Built from the schema, which no override reaches."""
    setup = Setup(precision=Precision(dtype), budget=Budget(1))
    setup.kernels.fla = False
    options = {"precision": dtype.value, "kernels": "none", "checkpointing": "full", "budget": "1"}
    choice = resolve(Choice(setup, options | {"attention": "auto"}), prepared)
    return make_cell(role, replace(choice, tweaks=[]), prepared, timing=None)
