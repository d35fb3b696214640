"""The first two starts of a user's command: one to describe it, and one to see that it repeats itself."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from sweeper.config import STEP_TOKENS, TIMED_STEPS, Lengths
from sweeper.errors import Unsupported, is_out_of_memory, summary
from sweeper.hook import WORLD_SIZE
from sweeper.judge.precisions import advice_on_autocast
from sweeper.kernels.shards import local
from sweeper.loops import describing
from sweeper.loops.script import recorded
from sweeper.loops.script.batches import Batch
from sweeper.loops.script.longest import find_longest
from sweeper.loops.script.loop import GENERATES, ScriptLoop
from sweeper.loops.script.replay import LogProbs
from sweeper.loops.script.scan import Scan
from sweeper.loops.script.silence import users_callbacks
from sweeper.loops.script.started import Started
from sweeper.loops.sizes import prefix_gain
from sweeper.loops.trainer import rollouts, stock
from sweeper.loops.trainer.outline import outline_of
from sweeper.loops.trainer.steps import cores_of, models_of, shards
from sweeper.models.dropout import has_dropout
from sweeper.options.compile import graph_count
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.records import Item, Result, files
from sweeper.records.script import Script
from sweeper.records.survey import Survey
from sweeper.runtime import ranks
from sweeper.runtime.sources import imported_sources
from sweeper.shadow.install import unwrapped
from sweeper.shadow.precision import NARROW_DTYPES

LABELS = ("dir", "name", "hub", "token", "project", "trackio")  # in arguments that may differ between two starts
LOST_SHARE = 0.1  # of the trainable weights: if more cannot take an update, the user is warned


def survey(started: Started, columns: dict[str, Any]) -> Result:
    """Describe the command, and write the steps that its cells will use. `columns` are those that it precomputed."""
    job = started.job
    trainer = started.trainer
    args = started.trainer.args
    loader = started.epoch.loader
    assert job.cell.timing
    generated = recorded.record(trainer, loader) if rollouts.generates(trainer) else {}
    if generated:
        started.epoch.loader = recorded.as_loader(generated, args.device)
    loop = started.loop()
    device = job.prepared.machine.kind
    scan = Scan.of(trainer, started.epoch.loader)
    own_step, has_log_probs = _try_step(loop, scan.first_step)
    processes = int(os.environ.get(WORLD_SIZE, 1))
    warnings = list(_lost_updates(loop))
    run_steps, step_batches = _length_of_run(trainer, loader, processes / ranks.count())

    steps = replace(scan.steps(STEP_TOKENS[device], job.cell.timing.steps or TIMED_STEPS[device]), columns=columns)
    shares = [batch.padded // ranks.count() for batch in scan.batches]  # of one rank
    steps.rollouts = generated
    if generated:
        rows: list[int] = []
        longest: Batch | None = Batch.of(recorded.at_full_length(started.epoch.loader[0], args.max_completion_length))
    else:
        rows, longest = _longest(loader, run_steps * processes * trainer.get_total_train_batch_size(args), warnings)
    steps.lengths = [Item(row, 1, 1) for row in rows]
    if not ranks.own():
        started.folder.write_steps(job.prepared.id, steps)

    model = unwrapped(cores_of(trainer)[0])
    largest = max(*shares, longest.padded if longest else 1)
    outline = outline_of(trainer, Setup())
    script = outline.as_script(
        weights=started.weights,
        processes=processes,
        steps=run_steps,
        step_tokens=step_batches * fmean(map(len, scan.batches)) / ranks.count(),
        largest_batch_tokens=largest,
        new_shapes=scan.new_shapes(run_steps * step_batches),
        loader_s=scan.loader_s,
        own_step=own_step,
        replays=bool(own_step and has_log_probs),
        warnings=warnings,
        ranks=ranks.count(),
    )
    script.loader_workers = getattr(loader, "num_workers", 0)
    script.is_plain_bf16 = _is_plain_bf16(trainer, script)
    seen = [length for batch in scan.batches for length in batch.lengths]
    lengths = Lengths(fmean(seen), max(seen + (longest.lengths if longest else [])))
    step_tokens = largest if script.keeps_its_batches else max(largest, math.ceil(script.step_tokens))
    facts = replace(
        describing.facts_of_model(model), stamp=_stamp(started), unit="tokens" if scan.batches[0].shapes else "examples"
    )
    notes = list(_notes(trainer, script))
    found = Survey(
        script, facts, describing.path_of(model), describing.adapter_of(trainer.model), lengths, step_tokens, notes
    )
    found.prefix_gain = min(
        ranks.gather(prefix_gain([batch.inputs for batch in scan.first_step], not script.keeps_its_batches))
    )
    found.has_dropout = has_dropout(model)
    describing.predict_winner(outline, found, job.cell.limit_gb)
    return Result("ok", survey=found)


def repeat(started: Started) -> Result:
    started.fetch_steps()
    return Result("ok")


def _is_plain_bf16(trainer: Any, script: Script) -> bool:
    """Whether making the yardstick of it would cast no weight, and take no speed-up off."""
    precision = script.precision
    in_bf16 = precision.dtype is Dtype.bf16 and not (precision.keeps_wide_weights or script.frozen_fp32_gb)
    if not in_bf16 or shards(trainer) or trainer.args.use_liger_kernel or graph_count():
        return False
    return all(
        isinstance(model, PreTrainedModel)
        and model.config._attn_implementation in ("sdpa", "eager")
        and not getattr(model, "use_kernels", False)
        for model in map(unwrapped, models_of(trainer))
    )


def _try_step(loop: ScriptLoop, batches: list[Batch]) -> tuple[str | None, bool]:
    """Run one batch as written. Returns why the trainer keeps its step, and whether it uses log-probabilities."""
    trainer = loop.trainer
    log_probs = LogProbs(models_of(loop.trainer))
    if getattr(trainer.args, "use_vllm", False) and not rollouts.generates(trainer):  # it does, in another process
        raise Unsupported(GENERATES)
    try:
        with log_probs.of_step("trial"):
            loop.backward([[min(batches, key=lambda batch: batch.size)]])
    except Exception as error:
        if not is_out_of_memory(error) or ranks.count() > 1:  # a setup may make it fit, but ranks cannot go on
            raise
    loop.discard()
    why = stock.why_trainer_step(trainer, Setup(), list(loop.weights.values()), shards(trainer))
    if not why and not loop.examples_in(batches):
        why = "its batches are not token ids with next-token labels"
    if not why and trainer._get_num_items_in_batch([batch.inputs for batch in batches], trainer.args.device) is None:
        why = "its loss is no mean over a whole step's tokens"
    return why, bool(log_probs.recorded())


def _length_of_run(trainer: Any, loader: Any, times_more_ranks: float) -> tuple[int, float]:
    """The real run's optimizer steps, and a process's batches in the mean step: an epoch's last may have fewer."""
    args = trainer.args
    accumulation = trainer.args.gradient_accumulation_steps
    try:
        batches = math.ceil(len(loader) / times_more_ranks)
    except TypeError:  # a stream
        return args.max_steps, accumulation
    per_epoch = math.ceil(batches / accumulation)
    as_here = times_more_ranks == 1 or args.max_steps > 0
    steps = trainer.state.max_steps if as_here else math.ceil(args.num_train_epochs * per_epoch)
    epochs, rest = divmod(steps, per_epoch)
    return steps, (epochs * batches + rest * accumulation) / steps


def _longest(loader: Any, most_rows: int, warnings: list[str]) -> tuple[list[int], Batch | None]:
    advice = "so a later batch may need more memory. Leave room with select.memory_gb."
    try:
        found = find_longest(loader, most_rows)
    except Exception as error:  # a loader of the user's own need have no data set and no collator
        warnings.append(f"Only the first batches were searched for long examples ({summary(error)}), {advice}")
        return [], None
    if found.scanned:
        warnings.append(f"There was time to search only the first {found.scanned:,} examples for long ones, {advice}")
    return found.rows, found.batch


@torch.no_grad()
def _lost_updates(loop: ScriptLoop) -> Iterator[str]:
    """Adam moves a weight by about the learning rate, which 16 bits may round away."""
    rate = loop.trainer.args.learning_rate
    weights = list(map(local, loop.weights.values()))
    lost = sum(int((weight + rate == weight).sum()) for weight in weights if weight.dtype in NARROW_DTYPES)
    share = lost / max(1, sum(weight.numel() for weight in weights))
    if share > LOST_SHARE:
        yield (
            f"The script trains weights in 16 bits, where an update of {rate:g} is rounded away for {share:.0%} of "
            "them. Every setup keeps that. To train them all, load the trainable weights in fp32."
        )


def _stamp(started: Started) -> str:
    """Changes with the script's code, its trainer's arguments and its model's settings, wherever they came from."""
    trainer = started.trainer
    arguments = {key: value for key, value in trainer.args.to_dict().items() if not set(key.split("_")) & set(LABELS)}
    plain = {key: value for key, value in arguments.items() if isinstance(value, bool | int | float | str)}
    attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", None)
    return files.digest(sorted(imported_sources(started.job).values()), plain, attention, trainer.state.max_steps)


def _notes(trainer: Any, script: Script) -> Iterator[str]:
    yield from advice_on_autocast(script.precision)
    callbacks = users_callbacks(trainer)
    if callbacks:
        yield f"Cells call no callback, so the figures lack what {', '.join(callbacks)} may take or change."
    if rollouts.generates(trainer):
        lacks = "the rewards" if rollouts.calls_generate(trainer) else "generating and the rewards"
        yield f"Cells train on the first step's rollouts. The figures lack the time of {lacks}, and longer prompts."
    if trainer.args.eval_strategy != "no" or trainer.args.save_strategy != "no":
        yield "The whole run's estimate leaves out evaluations and checkpoints."
    if script.processes > script.ranks:
        share = f"{script.ranks} of its {script.processes} processes"
        yield f"Cells ran {share}, so exchanging gradients with the others is not in the figures."
