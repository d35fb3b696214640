"""The worker that runs before any cell: it fetches each model and tokenises each data set, once.

Usage: python -m sweeper.worker.prepare ORDER REPLY FOLDER
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from sweeper import clock, user_code, versions
from sweeper.batching import prefixes
from sweeper.config import STEP_TOKENS, TIMED_STEPS, AdapterKind, DeviceKind, Lengths, Machine, ModelFacts, Workload
from sweeper.data import dataset
from sweeper.data.steps import halved, make_steps
from sweeper.errors import BadInput, install_advice, summary
from sweeper.options.budget import padded_tokens
from sweeper.records import Folder, Prepared, PrepareRequest, Request, files, fingerprint
from sweeper.runtime import machine as machines
from sweeper.runtime.process import enter_cwd, exit_now, quick_imports
from sweeper.workloads import quantization

LARGE_MODEL = 10**9  # weights; its default step takes a second in bf16, and ten in fp32
DRIVER_ONLY = ("cli.py", "commands", "launch", "plan", "report")  # a change there leaves results valid


def prepare_all(order: PrepareRequest, folder: Folder) -> list[Prepared]:
    if order.surveyed:
        for request, surveyed in zip(order.requests, order.surveyed, strict=True):
            _ask_plugins(request, surveyed)
        return order.surveyed
    versions.require_supported()
    # All that needs no torch comes first, so that most bad input is refused at once.
    inputs = [_find(request.workload, order) for request in order.requests]
    named = sorted({name for each in order.requests for choice in each.choices for name in choice.setup.user_code})
    for name in [] if order.settings.launcher.setup else named:  # a job's set-up lines may make them importable
        user_code.require_package(name)

    prepared = []
    with quick_imports():
        machine = _machine(order)
        for request, found in zip(order.requests, inputs, strict=True):
            workload = request.workload
            if workload.command:
                prepared.append(_draft(workload, machine, order))
                continue
            if request.on_cpu and machine.kind is DeviceKind.cpu:
                workload = request.on_cpu
                found = _find(request.on_cpu, order)
            loaded = _language_model(*found, order.began) if found else _own_task(workload, request)
            prepared.append(_prepare(loaded, machine, order, folder, is_search=bool(request.search)))
            _ask_plugins(request, prepared[-1])
    for name in [] if order.cluster else named:
        user_code.resolve(name)
    return prepared


@dataclass
class _Loaded:
    workload: Workload
    facts: ModelFacts
    data: dataset.Dataset
    finish: Callable[[list[Any]], list[Any]] = list  # completes the examples that the steps use


def _find(workload: Workload, order: PrepareRequest) -> tuple[dataset.Source, Workload, Path | None] | None:
    if workload.command:
        return None
    if workload.own_task:
        user_code.require_package(workload.own_task)
        return None
    from sweeper.workloads.fetch import fetch_workload

    extra = workload.task.keys() - {"_target_"}
    if extra:
        raise BadInput(f"task.{min(extra)} is a keyword of a task of your own, and task._target_ names none.")
    source = dataset.read(workload.data, workload.seed)
    return source, *fetch_workload(workload, order.presets, weights=not order.dry_run)


def _machine(order: PrepareRequest) -> Machine:
    if order.cluster:
        machine = machines.describe_software(order.cluster.kind, order.cwd)
    else:
        machine = machines.describe(order.settings.device, order.cwd)
    cap_gb = order.settings.memory_cap_gb
    if cap_gb:
        if machine.kind is DeviceKind.cpu:
            raise BadInput("memory_cap_gb caps a GPU's memory, and this sweep runs on a CPU.")
        machine.memory_gb = cap_gb
        machine.capped = True
    return machine


def _language_model(source: dataset.Source, workload: Workload, model: Path | None, began: datetime) -> _Loaded:
    from sweeper.workloads import saved_adapter
    from sweeper.workloads.model import inspect_model, load_config, load_tokenizer

    asked = workload.adapter
    saved = Path(workload.adapter.path) if workload.adapter.path else None
    if saved:
        workload = replace(workload, adapter=saved_adapter.settings_of(saved))
    facts = inspect_model(workload, model)
    workload = quantization.with_checkpoints_own(workload, load_config(workload, facts.folder))
    tokenizer_folder = saved if saved and saved_adapter.has_tokenizer(saved) else model
    tokenizer = load_tokenizer(workload, tokenizer_folder) if source.needs_tokenizer else None
    with patch(f"{clock.TEMPLATES}.datetime", clock.stopped_at(began)):
        data = dataset.encode(source, workload, tokenizer, facts.vocabulary, facts.context)
    if saved:
        facts.stamp = files.digest(facts.stamp, saved_adapter.digest(saved))
        data.notes.append(saved_adapter.describe(workload, asked))
    switch = facts.rope_switch
    lengths = list(map(len, data.shuffled + data.longest))
    if switch and min(lengths) <= switch < max(lengths):
        data.notes.append(
            f"RoPE takes other frequencies above {switch:,} tokens, so longer examples are batched apart from the "
            "rest. A trainer that mixes them gives the short ones those frequencies too."
        )
    if workload.quantization.active and facts.experts:
        data.notes.append("Experts that are stored as one tensor stay unquantised, as they do in transformers.")
    if model is None:
        data.notes.append("The weights are random, which can hide faults that a pretrained model would show.")
    return _Loaded(workload, facts, data)


def _own_task(workload: Workload, request: Request) -> _Loaded:
    from sweeper.workloads.task import digested, items_of, make_task

    assert workload.own_task
    kind = user_code.resolve(workload.own_task)
    try:
        task = make_task(kind, workload, request.baseline.setup.knobs)
        items: list[Any] = items_of(task, workload.seed)
        for choice in request.candidates:
            inspect.signature(kind).bind_partial(**choice.setup.knobs)
    except BadInput:
        raise
    except Exception as error:  # the user's code can raise anything
        raise BadInput(f"'{workload.own_task}' failed: {summary(error)}") from error
    stamp = files.file_digest(Path(inspect.getfile(kind))) or ""
    facts = ModelFacts(stamp, autograd=task.has_autograd, unit=task.unit)
    preview = [f"{len(items):,} examples of {min(map(len, items)):,} to {max(map(len, items)):,} {task.unit}."]
    return _Loaded(workload, facts, dataset.Dataset(items, [], [], preview), partial(digested, task))


def _prepare(loaded: _Loaded, machine: Machine, order: PrepareRequest, folder: Folder, is_search: bool) -> Prepared:
    quantization.require_possible(workload := loaded.workload)
    _try_optimizer(workload)
    data = loaded.data
    given = workload.step_tokens
    step_tokens = max(1, given // workload.shrink) if given else STEP_TOKENS[machine.kind]
    timed_steps = order.settings.timing.steps or TIMED_STEPS[machine.kind]
    steps = make_steps(data.shuffled, data.longest, step_tokens, timed_steps)
    if is_search and machine.kind is DeviceKind.cuda and not given and loaded.facts.parameters > LARGE_MODEL:
        steps = halved(steps, data.shuffled, step_tokens)

    workload = replace(workload, step_tokens=step_tokens)
    used = steps.check, steps.later, steps.lengths, *steps.timed
    examples = files.digest([fingerprint(loaded.finish(step)) for step in used])
    identity = _identity(machine, order, workload, loaded.facts, examples)
    lengths = Lengths(fmean(map(len, data.shuffled)), len(steps.lengths[-1]))
    folder.write_steps(identity, steps)
    notes = list(data.notes)
    if loaded.facts.linear_attention and machine.kind is DeviceKind.cuda and "fla-core" not in machine.versions:
        notes.append(f"Without fla, linear attention runs in plain torch, which is slow. {install_advice('fla')}")
    prepared = Prepared(identity, workload, loaded.facts, machine, examples, lengths, notes, data.preview)
    prepared.began = order.began
    prepared.padded_step = max(map(padded_tokens, (steps.check, *steps.timed)))
    if not workload.own_task:
        prepared.prefix_gain = prefixes.gain([[example.ids for example in set(step)] for step in steps.timed])
        prepared.has_dropout = bool(workload.adapter.dropout) and workload.adapter.kind is not AdapterKind.full
    return prepared


def _draft(workload: Workload, machine: Machine, order: PrepareRequest) -> Prepared:
    """A user's command, of which nothing is known until a job has started it."""
    identity = _identity(machine, order, workload)
    return Prepared(identity, workload, ModelFacts(""), machine, "", Lengths(0, 0), [], began=order.began)


def _identity(machine: Machine, order: PrepareRequest, *trained: object) -> str:
    place = machine.kind, machine.device, machine.driver, machine.versions, order.cluster, order.settings.memory_cap_gb
    return files.digest(*trained, place, source_digest(Path(__file__).parents[1]))[:10]


def _ask_plugins(request: Request, prepared: Prepared) -> None:
    """Record the answers of the user's own options, each beside the baseline's other options."""
    context = prepared.context(request.baseline.resolved(prepared).setup)
    plugins = {plugin.key: plugin for choice in request.choices for plugin in choice.setup.plugins.values()}
    prepared.plugins = {key: plugin.with_answers(context, prepared.lengths) for key, plugin in plugins.items()}


def _try_optimizer(workload: Workload) -> None:
    import torch

    from sweeper.cell.optimizers import make_optimizers

    make_optimizers({"matrix": torch.zeros(2, 2, requires_grad=True)}, workload.optimizer)


@cache
def source_digest(package: Path) -> str:
    """Digest of all the source that a worker may run, since a checkout changes without its version changing."""
    paths = sorted(path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in DRIVER_ONLY)
    return files.digest([files.file_digest(path) for path in paths])


def main(order_path: str, reply_path: str, folder: str) -> None:
    order = files.read(Path(order_path), PrepareRequest)
    enter_cwd(order.cwd)
    try:
        files.write(Path(reply_path), prepare_all(order, Folder(Path(folder))))
    except BadInput as error:
        files.write(Path(reply_path), str(error))
    exit_now()


if __name__ == "__main__":
    main(*sys.argv[1:])
