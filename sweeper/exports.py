"""The winner as another trainer's settings, where each option supplies its part, or as flags of the user's script."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from sweeper.config import Adapter, DeviceKind, Flag, Lengths
from sweeper.errors import unknown
from sweeper.options.base import Destination, Export
from sweeper.options.batching import Batching, LayoutKind
from sweeper.options.plugin import Plugin
from sweeper.options.setup import SETUP_GROUPS, SETUP_KEYS, Setup
from sweeper.records import Winner, files, group_of


@dataclass
class Exported:
    settings: dict[str, Any]
    gaps: dict[str, str]  # what is lost, by group
    remarks: list[str]


def export(winner: Winner, trainer: str) -> Exported:
    to = _destination(winner, trainer)
    exported = Exported({}, {}, [])
    loading: dict[str, Any] = {}
    for group, option in winner.setup.options.items():
        part = option.full_export(to)
        if winner.script and group in ("batching", "budget"):  # their settings would change a script's steps
            in_use = group not in winner.left_out and (group == "budget" or winner.setup.packed)
            part = Export(gap="The script keeps its own batches, as they are." if in_use else None)
        exported.settings |= part.settings
        exported.gaps |= {group: part.gap} if part.gap else {}
        exported.remarks += part.remarks
        loading |= part.loading
    exported.remarks += [f"{group} did not run in the tuned command: {why}" for group, why in winner.left_out.items()]
    saved = winner.workload.adapter.path
    if saved:
        exported.remarks.append(f"Load the adapter {saved} onto {winner.workload.model.path}, as trainable.")
    quantization = winner.workload.quantization
    if quantization.active:
        exported.remarks.append(
            f"It was measured on 4-bit weights: load them with bitsandbytes, as {quantization.kind} and "
            f"{'with' if quantization.double else 'without'} double quantisation."
        )
    if trainer in ("trainer", "trl"):
        exported.settings["use_cpu"] = winner.device_kind is DeviceKind.cpu
    if trainer == "trl":
        exported.settings["model_init_kwargs"] = loading
    if trainer == "trainer":
        keywords = " and ".join(f"{key}={value!r}" for key, value in loading.items())
        exported.remarks.append(f"Load the model with {keywords}.")
    return exported


def _destination(winner: Winner, trainer: str) -> Destination:
    """A tuned command keeps its batches and the dtype of its trainable weights, so options plan for those."""
    script = winner.script
    if not script:
        return Destination(trainer, winner.setup, winner.workload, winner.lengths)
    setup = replace(winner.setup, batching=Batching(LayoutKind.fixed, size=1))
    workload = replace(winner.workload, adapter=Adapter()) if script.trains_in_16_bits else winner.workload
    return Destination(trainer, setup, workload, Lengths(script.largest_batch_tokens, script.largest_batch_tokens))


def validate_flags(mapping: dict[str, Flag], groups: Collection[str]) -> None:
    """`groups` are the sweep's option groups, the user's own among them."""
    keys = files.flatten(Setup())
    plugins = set(groups) - set(SETUP_KEYS)
    for name, flag in mapping.items():
        if flag.key and flag.key not in keys and group_of(flag.key) not in ("knobs", *plugins):
            raise unknown(f"key of the flag {name}:", flag.key, keys)
        if flag.when and ("=" not in flag.when or flag.when.partition("=")[0] not in (*SETUP_KEYS, *keys, *plugins)):
            raise unknown(f"condition of the flag {name}:", flag.when, [f"{key}=..." for key in SETUP_KEYS])


def as_flags(mapping: dict[str, Flag], setup: Setup, overrides: list[str]) -> str:
    values = files.flatten(replace(setup, checkpointing=replace(setup.checkpointing, threshold=setup.threshold_tokens)))
    values |= files.flatten({group: plugin.values for group, plugin in setup.plugins.items()})
    words = []
    for name, flag in mapping.items():
        value: Any = values.get(flag.key) if flag.key else True
        if _holds(flag.when, overrides) and value not in (flag.default, None, []) and value is not False:
            words.append(name if name.startswith("-") else f"--{name}")
            words += [] if isinstance(value, bool | list) else [str(value)]
    return shlex.join(words)


def unmapped(mapping: dict[str, Flag], setup: Setup, overrides: list[str]) -> list[str]:
    """The parts of a setup that no flag stands for, as overrides."""
    parts = files.flatten({"knobs": setup.knobs}) if setup.knobs else {}
    for group, option in setup.options.items():
        if isinstance(option, Plugin):
            parts |= files.flatten({group: {key: each for key, each in option.values.items() if key != "_target_"}})
            parts[group] = next(word.partition("=")[2] for word in overrides if word.startswith(f"{group}="))
        elif option.active:
            named = {option.named_by: getattr(option, option.named_by)} if option.named_by else {}
            parts |= files.flatten({group: named | option.changed}) if group in SETUP_GROUPS else {group: True}

    holding = [flag for flag in mapping.values() if _holds(flag.when, overrides)]
    mapped = {flag.key for flag in holding} | {flag.when.partition("=")[0] for flag in holding if flag.when}
    typed = {word.lstrip("+").partition("=")[0] for word in overrides}
    # A condition on a group's option stands for all that the option sets, but not for keys that were set besides.
    lost = (key for key in parts if key not in mapped and (key in typed or group_of(key) not in mapped))
    return [f"{key}={json.dumps(parts[key], ensure_ascii=False)}".replace('"', "") for key in lost]


def _holds(condition: str | None, overrides: list[str]) -> bool:
    """Whether the winner has the option that `condition` names. As in a grid, a comma lists alternatives."""
    key, _, options = (condition or "").partition("=")
    return not condition or any(f"{key}={option}" in overrides for option in options.split(","))
