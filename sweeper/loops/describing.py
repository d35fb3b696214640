"""What a running loop shows of its job: for the search, and for the output folder of a run that tunes itself."""

import math
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from sweeper.config import Adapter, AdapterKind, DeviceKind, Lengths, Model, ModelFacts, Workload
from sweeper.judge.precisions import advice_on_autocast
from sweeper.loops import fitting
from sweeper.models.dropout import has_dropout
from sweeper.models.flops import step_flops
from sweeper.models.structure import checkpoints_itself
from sweeper.models.traversal import trainable_weights
from sweeper.options.precision import Dtype, Precision
from sweeper.options.prefix import dropout_advice
from sweeper.options.setup import Setup
from sweeper.records import Choice, Move, Prepared, files
from sweeper.records.script import Script
from sweeper.records.survey import Survey
from sweeper.runtime import machine, ranks
from sweeper.search import any_module, prediction
from sweeper.search.job import Blocks, JobFacts, matmul_rate, suits_liger
from sweeper.shadow import install
from sweeper.shadow.check import attempt
from sweeper.shadow.precision import NARROW_DTYPES, as_written
from sweeper.shadow.recovery import CHEAP_ELEMENTS
from sweeper.shadow.room import Room
from sweeper.workloads.applied import busy_tokens

PREDICTED = (
    "precision",
    "batching",
    "attention",
    "fusion",
    "kernels",
    "checkpointing",
    "budget",
    "graphs",
    "generation",
)


@dataclass
class Outline:
    """What a trainer, or a loop that a script owns, shows of its job."""

    name: str
    models: list[Any]  # the main one first
    optimizer: Any  # of the main model
    device: torch.device
    autocast: Dtype | None
    compiles: bool  # the script does
    batch_size: int
    accumulation: int
    steps: int  # of the whole run; 0 if it does not say
    loader_workers: int = 0
    loader_length: int | None = None
    is_sharded: bool = False
    rebatches: bool = False  # its step can be replaced
    merges: bool = False  # its own batches can be computed together
    owns_loop: bool = False  # the script does
    generates: bool = False  # its batches, with the model's own `generate`
    steps_per_generation: float = 1
    processes: int = field(default_factory=ranks.count)

    @property
    def model(self) -> Any:
        return self.models[0]

    @property
    def precision(self) -> Precision:
        return as_written(self.model, self.autocast)

    @property
    def checkpoints(self) -> bool:
        model = install.unwrapped(self.model)
        return isinstance(model, PreTrainedModel) and checkpoints_itself(model)

    @property
    def frozen_fp32_gb(self) -> float:
        """The size of the frozen fp32 weights of which a 16-bit setup makes copies."""
        models = [model for model in self.models if install.reads_tokens(install.unwrapped(model))]
        weights = (weight for model in models if not self.is_sharded for weight in model.parameters())
        return sum(each.nbytes for each in weights if each.dtype is torch.float32 and not each.requires_grad) / 1e9

    def as_script(self, **measured: Any) -> Script:
        """`measured` are the fields that only its steps show."""
        trained = trainable_weights(self.model)
        known: dict[str, Any] = {"weights": "", "new_shapes": 0, "loader_s": 0, "replays": False}
        known |= {"processes": self.processes, "steps": self.steps}
        return Script(
            trainer=self.name,
            trainable=sum(weight.numel() for weight in trained),
            precision=self.precision,
            trains_in_16_bits=any(weight.dtype in NARROW_DTYPES for weight in trained),
            checkpointing=self.checkpoints,
            batch_size=self.batch_size,
            accumulation=self.accumulation,
            loader_workers=self.loader_workers,
            frozen_fp32_gb=self.frozen_fp32_gb,
            merges=self.merges and self.accumulation > 1,
            owns_loop=self.owns_loop,
            generates=self.generates,
            **known | measured,
        )


def facts_for_search(outline: Outline, setup: Setup, pinned: list[str], limit_gb: float | None) -> JobFacts:
    """`setup` has the user's own choices."""
    model = install.unwrapped(outline.model)
    device = outline.device
    precision = setup.precision if setup.precision.dtype else outline.precision
    room = Room.beside(outline.model, outline.optimizer, outline.rebatches, limit_gb)
    room.spare_bytes = min(ranks.gather(room.spare_bytes))
    if outline.merges and outline.processes == 1:  # a library's step, which is run again from copies of the gradients
        room.can_run_again |= sum(map(torch.numel, trainable_weights(outline.model))) <= CHEAP_ELEMENTS
    per_token, per_pair = _flops(model)
    on_gpu = device.type == "cuda"
    rate = min(ranks.gather(matmul_rate(device, precision)))
    script_rate = min(ranks.gather(matmul_rate(device, outline.precision))) if setup.precision.dtype else rate
    return JobFacts(
        context=install.context_of(outline.model, setup),
        room=room,
        pinned=pinned,
        precision=outline.precision,
        checkpoints=outline.checkpoints,
        compiles=outline.compiles,
        has_dropout=has_dropout(model),
        accumulation=outline.accumulation,
        merges=outline.merges,
        generates=outline.generates,
        copies_bytes=0 if precision.dtype is Dtype.fp32 else int(outline.frozen_fp32_gb * 1e9 / 2),
        busy_tokens=busy_tokens(install.LoadedModel().layers(model), device) if room.model.layers else 0,
        suits_liger=on_gpu and bool(room.model.layers) and not room.has_fused_layers and suits_liger(model),
        flops_per_token=per_token,
        attention_flops=per_pair,
        flops_per_s=rate,
        script_flops_per_s=script_rate,
        blocks=Blocks.of(model, install.LoadedModel().layers(model)),
    )


def likely_winner(outline: Outline, job: JobFacts, given: Choice) -> Choice | None:
    """`given` has the user's own choices. None if the script is likely to be as fast."""
    choice = prediction.first_options(given, job) if job.is_of_text else any_module.first_options(given, job)
    if not choice:
        return None
    if not given.setup.precision.dtype:
        choice = choice.with_option("precision", replace(job.precision, **given.setup.precision.changed))
    choice = choice.as_setup(fitting.on_device(choice.setup, outline.model, job.precision, asked=True))
    return prediction.sized(prediction.with_shared_prefixes(choice, job), job) if job.is_of_text else choice


def predict_winner(outline: Outline, found: Survey, limit_gb: float | None) -> None:
    """Add the setup that `run --` would start from to a survey."""

    def predict() -> None:
        plain = Choice.plain()
        script = found.script
        job = facts_for_search(outline, plain.setup, [], limit_gb)
        job.room.rebatches &= not script.own_step
        job.unsplittable = found.lengths.longest if job.room.rebatches else script.largest_batch_tokens
        job.lengths = [found.lengths.longest]
        job.step_tokens = [math.ceil(script.step_tokens)]
        job.compiles = False  # a table has rows even for a script that is likely to win
        likely = likely_winner(outline, job, plain)
        assert likely
        found.likely = Move(list(PREDICTED), prediction.with_graphs(likely, job) if job.is_of_text else likely)

    why = attempt(predict)
    if why:
        found.notes.append(f"No setup could be predicted, so a search starts from its first move: {why}.")


def facts_of_model(model: Any) -> ModelFacts:
    return install.context_of(model, Setup()).model


def identity(outline: Outline, chosen: object) -> str:
    """The same for the same job on the same card, wherever it starts from and whatever it names its outputs."""
    model = install.unwrapped(outline.model)
    weights = [
        (name, *weight.shape, str(weight.dtype), weight.requires_grad) for name, weight in model.named_parameters()
    ]
    batches = outline.batch_size, outline.accumulation, ranks.count(), outline.loader_length
    device = machine.device_name(outline.device), machine.versions()
    script = str(Path(sys.argv[0]).resolve()), outline.name, outline.precision, outline.checkpoints, outline.compiles
    optimizer = type(getattr(outline.optimizer, "optimizer", outline.optimizer)).__name__
    return files.digest(type(model).__name__, weights, batches, device, script, optimizer, chosen)


def workload_of(outline: Outline, job: JobFacts, name: str, own_step: str | None, setup: Setup) -> Prepared:
    """The run as a workload, with the sizes of the steps that the search has seen.

    `setup` has the user's own choices.
    """
    script = outline.as_script(
        step_tokens=fmean(job.step_tokens), largest_batch_tokens=max(1, job.largest_batch), own_step=own_step
    )
    workload = Workload(Model(path_of(outline.model)), adapter=adapter_of(outline.model))
    workload.step_tokens = max(job.step_tokens)
    facts = replace(job.context.model, unit="tokens" if job.largest_batch else "examples")
    here = machine.of_process(DeviceKind(outline.device.type), outline.device)
    lengths = Lengths(fmean(job.lengths), max(job.lengths))
    notes = dropout_advice(job.prefix_gain) if job.has_dropout and not setup.prefix.with_dropout else []
    notes += [] if setup.precision.dtype else advice_on_autocast(job.precision)
    return Prepared(name[:10], workload, facts, here, "", lengths, notes, script=script)


def path_of(model: Any) -> str | None:
    return getattr(getattr(install.unwrapped(model), "config", None), "name_or_path", None) or None


def adapter_of(model: Any) -> Adapter:
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_alpha"):
        return Adapter(AdapterKind.lora if config else AdapterKind.full)
    return Adapter(AdapterKind.lora, config.r, config.lora_alpha, config.lora_dropout)  # type: ignore[union-attr]


def _flops(model: Any) -> tuple[float, float]:
    """A step's FLOPs per token, and per pair of tokens in an example.

    For a model without a head, a rough figure from its size.
    """
    if not (install.reads_tokens(model) and model.get_output_embeddings()):
        return 6 * sum(weight.numel() for weight in model.parameters()), 0
    apart = step_flops(model, [1, 1], 2)
    together = step_flops(model, [2], 2)
    return apart / 2, together - apart
