"""Telling where the user's job is not the one that a winner was found for."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.config import AdapterKind
from sweeper.errors import warn
from sweeper.models import quantized
from sweeper.records import Winner, files
from sweeper.user_code import resolve


def warn_of_differences(winner: Winner, model: Any) -> None:
    """`model` is the transformers model itself, with its adapters."""
    others = _size_differences if winner.script else _adapter_differences
    if found := [*_model_differences(winner, model), *others(winner, model)]:
        advice = "Its speed and memory may not hold here; sweep this job to be sure."
        warn(f"The winner was found for another job: {'; '.join(found)}. {advice}")
    if winner.sources and (changed := _changed_source(winner)):
        advice = "It is checked again here, but only briefly; sweep again for the full check."
        warn(f"{changed} has changed since the sweep. {advice}")


def _model_differences(winner: Winner, model: Any) -> Iterator[str]:
    swept, config = winner.workload.model, getattr(model, "config", None)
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


def _size_differences(winner: Winner, model: Any) -> Iterator[str]:
    assert winner.script
    if (own := sum(weight.numel() for weight in model.parameters() if weight.requires_grad)) != winner.script.trainable:
        yield f"{winner.script.trainable:,} trainable parameters, not {own:,}"


def _adapter_differences(winner: Winner, model: Any) -> Iterator[str]:
    swept, config = winner.workload.adapter, next(iter(getattr(model, "peft_config", {}).values()), None)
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
