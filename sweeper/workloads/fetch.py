"""Finding a model's files, on disk or on the Hub. Imports no torch, so that a wrong name is refused quickly."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from sweeper.config import AdapterKind, Model, Workload
from sweeper.errors import BadInput, summary

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]


def fetch_workload(workload: Workload, presets: list[str], weights: bool) -> tuple[Workload, Path | None]:
    """The workload and its model's folder. If `model` names a PEFT adapter, the workload names its base instead."""
    folder = fetch(workload.model, presets, weights)
    saved = None
    if workload.adapter.path:
        saved = fetch(Model(workload.adapter.path), presets, weights)
        if not (folder and saved and _is_adapter(saved)) or _is_adapter(folder):
            raise BadInput(
                f"adapter.path needs a folder with {ADAPTER_CONFIG}, and model= its base model's checkpoint."
            )
    elif folder and _is_adapter(folder):
        saved = folder
        base, folder = _fetch_base(workload.model, folder, presets, weights)
        workload = replace(workload, model=base)
    if saved and workload.adapter.kind is AdapterKind.full:
        raise BadInput(f"adapter=full trains no adapter, but {saved} is one. Merge it into its base model first.")
    return replace(workload, adapter=replace(workload.adapter, path=str(saved) if saved else None)), folder


def fetch(model: Model, presets: list[str], weights: bool) -> Path | None:
    """The folder that holds the model or adapter; none for one that is built from a shape."""
    if bool(model.path) == bool(model.shape):
        raise BadInput("Set exactly one of model.path and model.shape. For a checkpoint, use model=ORG/NAME.")
    if not model.path:
        return None
    folder = Path(model.path).expanduser()
    if not folder.exists():
        folder = _download(model.path, model.revision, presets, weights)
    if _is_adapter(folder):
        if not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
            raise BadInput(f"The adapter {model.path} has no weights: no {' and no '.join(ADAPTER_WEIGHTS)}.")
    elif not (folder / "config.json").is_file():
        raise BadInput(f"{model.path} is not a model's folder: it has no config.json, and no {ADAPTER_CONFIG}.")
    elif weights and not _has_weights(folder):
        raise BadInput(f"The model {model.path} has no weights: no *.safetensors, and no pytorch_model*.bin.")
    return folder.resolve()


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _fetch_base(adapter: Model, folder: Path, presets: list[str], weights: bool) -> tuple[Model, Path]:
    advice = f"To name the base model yourself: model=BASE adapter.path={adapter.path}"
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        name = config.get("base_model_name_or_path")
        revision = config.get("revision")
    except (OSError, ValueError, AttributeError) as error:
        raise BadInput(f"{folder / ADAPTER_CONFIG} cannot be read: {summary(error)}") from error
    if not name or not isinstance(name, str):
        raise BadInput(f"The adapter {adapter.path} names no base model. {advice}")
    base = replace(adapter, path=name, revision=revision)
    try:
        found = fetch(base, presets, weights)
    except BadInput as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"The base model of the adapter {adapter.path} is missing. {cause}\n{advice}") from error
    if not found or _is_adapter(found):
        raise BadInput(f"The base of the adapter {adapter.path}, {name}, is itself an adapter. {advice}")
    return base, found


def _download(name: str, revision: str | None, presets: list[str], weights: bool) -> Path:
    refusal = _ask_hub(name, revision)
    try:
        for large_files in (["model*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],):
            patterns = large_files + SMALL_FILES + ADAPTER_WEIGHTS  # a dry run reads an adapter's shapes too
            wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
            folder = Path(snapshot_download(name, revision=revision, local_files_only=bool(refusal), **wanted))
            if _has_weights(folder):
                break
    except (OSError, ValueError) as error:
        raise BadInput(
            f"The model '{name}' is not a preset or a folder, and the Hub did not give it: "
            f"{refusal or summary(error)}\nPresets: {', '.join(presets)}"
        ) from error
    return folder


def _ask_hub(name: str, revision: str | None) -> str | None:
    """The Hub's refusal, if any. Asked once, since a download without a network retries for half a minute."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
    except GatedRepoError:
        return f"it is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
    except EntryNotFoundError:  # the repository is there, and may hold an adapter
        return None
    except Exception as error:  # the HTTP library, and so its errors, vary by version
        return summary(error)
    return None


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
