"""What a running trainer shows of its job: for the search, and for the output folder of a run that tunes itself."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from sweeper.config import Adapter, AdapterKind, DeviceKind, Lengths, Model, Workload
from sweeper.judge.precisions import advice_on_autocast
from sweeper.loops.trainer import fitting, stock
from sweeper.loops.trainer.steps import autocast_of, models_of, shards
from sweeper.models.dropout import has_dropout
from sweeper.models.flops import step_flops
from sweeper.models.structure import checkpoints_itself
from sweeper.options.precision import Dtype
from sweeper.options.prefix import dropout_advice
from sweeper.options.setup import Setup
from sweeper.records import Choice, Prepared, files
from sweeper.records.script import Script
from sweeper.runtime import machine, ranks
from sweeper.search import prediction
from sweeper.search.job import JobFacts, matmul_rate, suits_liger
from sweeper.shadow import install
from sweeper.shadow.copying import uncompiled
from sweeper.shadow.precision import NARROW_DTYPES, as_written
from sweeper.shadow.room import Room
from sweeper.workloads.applied import busy_tokens


def facts_for_search(trainer: Any, setup: Setup, pinned: list[str], limit_gb: float | None) -> JobFacts:
    """`setup` has the user's own choices."""
    model, device = install.unwrapped(trainer.model), trainer.args.device
    own_precision = as_written(trainer.model, autocast_of(trainer))
    precision = setup.precision if setup.precision.dtype else own_precision
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    rebatches = not stock.why_trainer_step(trainer, setup, trained, shards(trainer))
    room = Room.beside(trainer.model, trainer.optimizer, rebatches, limit_gb)
    room.spare_bytes = min(ranks.gather(room.spare_bytes))
    per_token, per_pair = _flops(model)
    on_gpu = device.type == "cuda"
    return JobFacts(
        context=install.context_of(trainer.model, setup),
        room=room,
        pinned=pinned,
        precision=own_precision,
        checkpoints=getattr(model, "supports_gradient_checkpointing", False) and checkpoints_itself(model),
        compiles=bool(trainer.args.torch_compile) or uncompiled(trainer.model) is not trainer.model,
        has_dropout=has_dropout(model),
        accumulation=trainer.args.gradient_accumulation_steps,
        merges=stock.can_merge_batches(trainer, trained, shards(trainer)),
        copies_bytes=0 if precision.dtype is Dtype.fp32 else int(frozen_fp32_gb(trainer) * 1e9 / 2),
        busy_tokens=busy_tokens(install.LoadedModel().layers(model), device) if room.model.layers else 0,
        suits_liger=on_gpu and bool(room.model.layers) and not room.has_fused_layers and suits_liger(model),
        flops_per_token=per_token,
        attention_flops=per_pair,
        flops_per_s=min(ranks.gather(matmul_rate(device, precision))),
    )


def likely_winner(trainer: Any, job: JobFacts, given: Choice) -> Choice | None:
    """`given` has the user's own choices. None for a model that no option is meant for."""
    if not (job.context.model.layers and install.reads_tokens(install.unwrapped(trainer.model))):
        return None
    choice = prediction.first_options(given, job)
    if not given.setup.precision.dtype:
        choice = choice.with_option("precision", replace(job.precision, **given.setup.precision.changed))
    setup = fitting.on_device(choice.setup, trainer.model, job.precision, asked=True)
    return prediction.sized(prediction.with_shared_prefixes(choice.as_setup(setup), job), job)


def identity(trainer: Any, job: JobFacts, chosen: object) -> str:
    """The same for the same job on the same card, wherever it starts from and whatever it names its outputs."""
    args, model = trainer.args, install.unwrapped(trainer.model)
    loader = trainer.callback_handler.train_dataloader
    weights = [
        (name, *weight.shape, str(weight.dtype), weight.requires_grad) for name, weight in model.named_parameters()
    ]
    batches = args.per_device_train_batch_size, args.gradient_accumulation_steps, ranks.count(), _length(loader)
    device = machine.device_name(args.device), machine.versions()
    script = str(Path(sys.argv[0]).resolve()), type(trainer).__name__, job.precision, job.checkpoints, job.compiles
    return files.digest(type(model).__name__, weights, batches, device, script, str(args.optim), chosen)


def workload_of(trainer: Any, job: JobFacts, name: str, own_step: str | None, setup: Setup) -> Prepared:
    """With the sizes of the steps that the search has seen. `setup` has the user's own choices."""
    args, model = trainer.args, install.unwrapped(trainer.model)
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    script = Script(
        trainer=type(trainer).__name__,
        weights="",
        trainable=sum(weight.numel() for weight in trained),
        precision=job.precision,
        trains_in_16_bits=any(weight.dtype in NARROW_DTYPES for weight in trained),
        checkpointing=job.checkpoints,
        batch_size=args.per_device_train_batch_size,
        accumulation=job.accumulation,
        processes=ranks.count(),
        steps=trainer.state.max_steps,
        step_tokens=fmean(job.step_tokens),
        largest_batch_tokens=max(1, job.largest_batch),
        new_shapes=0,
        loader_s=0,
        loader_workers=args.dataloader_num_workers,
        own_step=own_step,
        replays=False,
        frozen_fp32_gb=frozen_fp32_gb(trainer),
    )
    path = getattr(getattr(model, "config", None), "name_or_path", None) or None
    workload = Workload(Model(path), adapter=adapter_of(trainer.model), step_tokens=max(job.step_tokens))
    facts = replace(job.context.model, unit="tokens" if job.largest_batch else "examples")
    here = machine.of_process(DeviceKind(args.device.type), args.device)
    lengths = Lengths(fmean(job.lengths), max(job.lengths))
    notes = dropout_advice(job.prefix_gain) if job.has_dropout and not setup.prefix.with_dropout else []
    notes += [] if setup.precision.dtype else advice_on_autocast(job.precision)
    return Prepared(name[:10], workload, facts, here, "", lengths, notes, script=script)


def adapter_of(model: Any) -> Adapter:
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_alpha"):
        return Adapter(AdapterKind.lora if config else AdapterKind.full)
    return Adapter(AdapterKind.lora, config.r, config.lora_alpha, config.lora_dropout)  # type: ignore[union-attr]


def frozen_fp32_gb(trainer: Any) -> float:
    """Of the frozen weights, those of which a 16-bit setup makes copies."""
    weights = (weight for model in models_of(trainer) if not shards(trainer) for weight in model.parameters())
    return sum(each.nbytes for each in weights if each.dtype is torch.float32 and not each.requires_grad) / 1e9


def _flops(model: Any) -> tuple[float, float]:
    """Per token, and per pair of tokens in an example. For a model without a head, a rough figure from its size."""
    if not (hasattr(model, "get_output_embeddings") and model.get_output_embeddings()):
        return 6 * sum(weight.numel() for weight in model.parameters()), 0
    apart, together = step_flops(model, [1, 1], 2), step_flops(model, [2], 2)
    return apart / 2, together - apart


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream
        return None
