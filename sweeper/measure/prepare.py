"""The worker that runs before any cell: it fetches each model and tokenises each data set, once.

Usage: python -m sweeper.measure.prepare ORDER REPLY FOLDER
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from sweeper.data import dataset
from sweeper.data.steps import make_steps
from sweeper.errors import BadInput
from sweeper.measure import machine as machines
from sweeper.measure.process import leave, quick_imports
from sweeper.records import files
from sweeper.records.config import DeviceKind, Workload
from sweeper.records.examples import fingerprint
from sweeper.records.folder import Folder
from sweeper.records.machine import Machine
from sweeper.records.manifest import Order, Prepared
from sweeper.setups import user_code
from sweeper.workloads.fetch import fetch

STEP_TOKENS = {DeviceKind.cuda: 32_768, DeviceKind.cpu: 1_024}
TIMED_STEPS = {DeviceKind.cuda: 4, DeviceKind.cpu: 2}


def prepare_all(order: Order, folder: Folder) -> list[Prepared]:
    # All that needs no torch comes first, so that most bad input is refused at once.
    workloads = [request.workload for request in order.requests]
    sources = [dataset.read(workload.data, workload.seed) for workload in workloads]
    models = [fetch(workload.model, order.presets, weights=not order.dry_run) for workload in workloads]
    choices = [
        choice for request in order.requests for choice in (request.baseline, *request.candidates, *request.controls)
    ]
    patches = sorted({choice.setup.kernels.patch for choice in choices if choice.setup.kernels.patch})
    # A job's set-up lines may be what puts the user's code within reach.
    for patch in [] if order.settings.launcher.setup else patches:
        user_code.require_package(patch)

    with quick_imports():
        if order.cluster:
            machine = machines.describe_software(order.cluster.kind, order.cwd)
        else:
            machine = machines.describe(order.settings.device, order.cwd)
        if cap_gb := order.settings.memory_cap_gb:
            if machine.kind is DeviceKind.cpu:
                raise BadInput("memory_cap_gb caps a GPU's memory, and this sweep runs on a CPU.")
            machine.memory_gb, machine.capped = cap_gb, True
        prepared = [
            _prepare(workload, source, model, machine, order, folder)
            for workload, source, model in zip(workloads, sources, models, strict=True)
        ]
    for patch in [] if order.cluster else patches:
        user_code.resolve(patch)
    return prepared


def _prepare(
    workload: Workload, source: dataset.Source, model: Path | None, machine: Machine, order: Order, folder: Folder
) -> Prepared:
    from sweeper.workloads.inspect import inspect_model, load_tokenizer

    facts = inspect_model(workload, model)
    tokenizer = load_tokenizer(workload, model) if source.needs_tokenizer else None
    data = dataset.encode(source, workload, tokenizer, facts.vocabulary, facts.context)

    given = workload.step_tokens
    step_tokens = max(1, given // workload.shrink) if given else STEP_TOKENS[machine.kind]
    timed_steps = order.settings.timing.steps or TIMED_STEPS[machine.kind]
    steps = make_steps(data.shuffled, data.longest, step_tokens, timed_steps)
    notes = data.notes
    if model is None:
        notes.append("The weights are random, which can hide faults that a pretrained model would show.")

    workload = replace(workload, step_tokens=step_tokens)
    examples = files.digest([fingerprint(step) for step in (steps.check, steps.later, steps.lengths, *steps.timed)])
    place = (
        machine.kind,
        machine.device,
        machine.driver,
        machine.versions,
        order.cluster,
        order.settings.memory_cap_gb,
        _own_code(),
    )
    identity = files.digest(workload, facts, examples, place)[:10]
    folder.write_steps(identity, steps)
    return Prepared(identity, workload, facts, machine, examples, notes)


@cache
def _own_code() -> str:
    """The workers' source, since a checkout changes without its version changing."""
    root = Path(__file__).parents[1]
    paths = sorted(path for part in ("measure", "setups", "workloads") for path in (root / part).glob("*.py"))
    return files.digest([files.file_digest(path) for path in paths])


def main(order_path: str, reply_path: str, folder: str) -> None:
    order = files.read(Path(order_path), Order)
    sys.path.insert(0, order.cwd)
    try:
        files.write(Path(reply_path), prepare_all(order, Folder(Path(folder))))
    except BadInput as error:
        files.write(Path(reply_path), str(error))
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
