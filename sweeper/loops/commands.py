"""What a cell does to the models of a user's command, whichever loop that has."""

from functools import update_wrapper
from typing import Any

import torch
from accelerate.utils import convert_to_fp32

from sweeper.cell import memory
from sweeper.errors import Unsupported
from sweeper.models.structure import checkpoints_itself, drop_hub_kernels, switch_own_checkpointing
from sweeper.options.setup import Setup
from sweeper.records import Job
from sweeper.shadow.copying import without_autocast
from sweeper.workloads.applied import AppliedSetup


def is_as_written(job: Job) -> bool:
    """Whether this is a survey or the baseline. Any other cell has a setup to impose."""
    return "survey" in job.cell.roles or bool(job.cell.choice.is_script and job.cell.timing)


def require_device(device: torch.device, job: Job) -> None:
    """Refuse any device but the sweep's, and apply the sweep's limit on memory."""
    machine = job.prepared.machine
    if device.type != machine.kind:
        raise Unsupported(f"it trains on the {device.type}, and the sweep on {machine.kind}. Set `device` to match")
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)


def require_own_options(job: Job, failed: dict[str, str]) -> None:
    """A cell is named after its options, so one that it asks for must run. A default that cannot is left out."""
    prepared = job.prepared
    setup = job.cell.choice.setup
    assert prepared.script
    defaults = {group: option.resolve(prepared.context(setup)) for group, option in Setup().options.items()}
    defaults["precision"] = prepared.script.precision if job.cell.timing else setup.precision
    for group, why in failed.items():
        if setup.options[group] != defaults.get(group):
            raise Unsupported(f"{group}: {why}")


def replace_autocast(model: Any, applied: AppliedSetup) -> None:
    """Run the model under the cell's autocast, or under none, even if the script has prepared it itself."""
    forward = without_autocast(model.forward)

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with applied.autocast():
            return convert_to_fp32(forward(*args, **kwargs))

    if not applied.setup.precision.exact:
        model.forward = update_wrapper(under_autocast, forward, updated=())
    elif forward != model.forward:
        model.forward = forward


def drop_speed_ups(applied: AppliedSetup) -> None:
    """Take compilation, Hub kernels and flash attention off the reference or the yardstick. A GPU checkpoints."""
    model = applied.model
    torch.compiler.set_stance("force_eager")
    drop_hub_kernels(model)
    if applied.causal_lm and model.config._attn_implementation != "eager":
        applied.apply("attention", applied.setup.attention)  # without flash, the mask keeps packed examples apart
    can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
    if applied.device.type == "cuda" and can_checkpoint and not checkpoints_itself(model):
        switch_own_checkpointing(model, on=True)
