"""Telling where the user's job is not the one that a winner was found for."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.config import AdapterKind
from sweeper.errors import warn
from sweeper.kernels import card
from sweeper.models import quantized
from sweeper.records import Winner, files
from sweeper.runtime import machine
from sweeper.shadow import install
from sweeper.user_code import resolve

SHAPING_LIBRARIES = ("torch", "transformers", "peft")


def warn_of_differences(winner: Winner, model: Any, args: Any = None) -> None:
    """`model` is the transformers model itself, with its adapters. `args` are its trainer's, if it has one."""
    others = _size_differences if winner.script else _adapter_differences
    found = [*_model_differences(winner, model), *others(winner, model), *_batch_differences(winner, args)]
    if found:
        advice = "Its speed and memory may not hold here; sweep this job to be sure."
        warn(f"The winner was found for another job: {'; '.join(found)}. {advice}")
    found = list(_machine_differences(winner, model))
    if found:
        warn(f"The winner was found on another machine: {'; '.join(found)}. Another setup may be faster here.")
    if winner.sources and (changed := _changed_source(winner)):
        advice = "It is checked again here, but only briefly; sweep again for the full check."
        warn(f"{changed} has changed since the sweep. {advice}")


def _model_differences(winner: Winner, model: Any) -> Iterator[str]:
    swept = winner.workload.model
    config = getattr(model, "config", None)
    if swept.path and Path(name := getattr(config, "name_or_path", "")).name != Path(swept.path).name:
        yield f"the model {swept.path}, not {name or type(model).__name__}"
    asked = winner.workload.quantization.kind
    kind = next((layer.weight.quant_type for layer in quantized.layers_of(model)), "none")
    if kind != asked and not winner.script:
        yield f"quantization={asked}, not {kind}"
    for key, value in swept.shape.items():
        if not isinstance(value, dict) and (own := getattr(config, key, None)) != value:
            yield f"a model with {key}={value}, not {own}"
            return


def _batch_differences(winner: Winner, args: Any) -> Iterator[str]:
    script = winner.script
    if not (script and args):
        return
    if script.batch_size != args.per_device_train_batch_size:
        yield f"batches of {script.batch_size} examples, not {args.per_device_train_batch_size}"
    if script.accumulation != args.gradient_accumulation_steps:
        yield f"{script.accumulation} batches in a step, not {args.gradient_accumulation_steps}"


def _machine_differences(winner: Winner, model: Any) -> Iterator[str]:
    """One processor is taken to be as good as another."""
    device = install.device_of(model)
    name = card.of(device).name if device.type == "cuda" else "a CPU"
    if winner.device and (winner.device_kind != device.type or (device.type == "cuda" and winner.device != name)):
        yield f"{winner.device}, not {name}"
    here = machine.versions() if winner.versions else {}
    for library in SHAPING_LIBRARIES:
        if library in winner.versions and here.get(library) != winner.versions[library]:
            yield f"{library} {winner.versions[library]}, not {here.get(library)}"


def _size_differences(winner: Winner, model: Any) -> Iterator[str]:
    assert winner.script
    own = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if own != winner.script.trainable:
        yield f"{winner.script.trainable:,} trainable parameters, not {own:,}"


def _adapter_differences(winner: Winner, model: Any) -> Iterator[str]:
    swept = winner.workload.adapter
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    kind = AdapterKind.full if config is None else config.peft_type.value.lower()
    if swept.path and kind not in tuple(AdapterKind):  # a saved adapter need not be LoRA
        return
    if kind != swept.kind:
        yield f"adapter={swept.kind}, not {kind}"
    elif config is not None:
        for key, own in {"rank": config.r, "dropout": config.lora_dropout}.items():
            if own != getattr(swept, key):
                yield f"adapter.{key}={getattr(swept, key)}, not {own}"
        names = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
        adapted = {names[name] for name, module in model.named_modules() if hasattr(module, "lora_A")}
        bare = (name for name, module in model.named_modules() if hasattr(module, "in_features") and ".layers." in name)
        linear = {names[name] for name in bare if "lora_" not in name} - {"base_layer"}
        if adapted != ({target.rpartition(".")[2] for target in swept.targets} or linear | adapted):
            yield f"adapter.targets={swept.targets or 'all linear layers'}, not {sorted(adapted)}"


def _changed_source(winner: Winner) -> str | None:
    """Files are known by their content, since the winner may have moved to another machine."""
    named = (Path(inspect.getfile(inspect.getmodule(resolve(name)) or inspect)) for name in winner.setup.user_code)
    for path in (*named, *map(Path, winner.sources)):
        if path.is_file() and files.file_digest(path) not in winner.sources.values():
            return str(path)
    return None
