"""Running the planted cases through the product, beside the plain rule that a user might write."""

from dataclasses import dataclass

import planted
import planted_patches

from sweeper.config import Check
from sweeper.judge.distances import grad_error, later_steps, tensor_errors
from sweeper.report.outputs import gather

PLAIN_FACTOR = 1.5
CASES = planted.CASES | planted_patches.CASES


@dataclass
class Outcome:
    name: str
    faulty: bool
    ours: str | None  # the check that rejected it
    plain_rejects: bool
    fp32_change: float | None  # of the twin's worst tensor, where there was a twin
    rounding_ratio: float | None  # its gradient's error over the yardstick's
    reason: str | None


def run_cases(lab, model_type, *overrides, names=planted.CASES):
    """As controls, which are checked like any cell but not timed."""
    cases = {name: CASES[name] for name in names if model_type in (CASES[name].models or [model_type])}
    controls = {
        name: {"use": ["precision=bf16", f"budget={planted.BUDGET}", *case.overrides]} for name, case in cases.items()
    }
    lab.option("experiment", "planted", {"controls": controls}, "# @package _global_\n")
    workload = lab.sweep("+experiment=planted", "step_tokens=700", *overrides)
    gathered = [gather(lab.folder, study) for study in lab.manifest.studies]
    for row in workload.cells:
        if "control" not in row.roles:
            continue
        assert row.verdict != "unchecked", (row.name, row.status, row.reason)
        evidence = next(evidence for evidence in gathered if row.id in evidence.distances)
        own, plain = (evidence.distances[key] for key in (row.id, evidence.study.find("yardstick").id))
        ratio = grad_error(own) / grad_error(plain)
        rejects = bool(own.non_finite) or ratio > PLAIN_FACTOR or own.loss > PLAIN_FACTOR * plain.loss
        twin = evidence.distances.get(row.twin)
        steps = [twin, *(step for _, step in later_steps(twin))] if twin else []
        change = max((tensor_errors(step, Check(), exact=True).max() for step in steps), default=None)
        check = row.diagnosis and row.diagnosis.check
        yield Outcome(row.name, cases[row.name].faulty, check, rejects, change, ratio, row.reason)
