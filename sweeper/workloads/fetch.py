"""Finding a model's files, on disk or on the Hub. Imports no torch, so that a wrong name is refused quickly."""

from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError

from sweeper.config import Model
from sweeper.errors import BadInput, summary

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


def fetch(model: Model, presets: list[str], weights: bool) -> Path | None:
    """The folder that holds the model; none for one that is built from a shape."""
    if bool(model.path) == bool(model.shape):
        raise BadInput("Set exactly one of model.path and model.shape. For a checkpoint, use model=ORG/NAME.")
    if not model.path:
        return None
    folder = Path(model.path).expanduser()
    if not folder.exists():
        folder = _download(model.path, model.revision, presets, weights)
    if not (folder / "config.json").is_file():
        raise BadInput(f"{model.path} is not a model's folder: it has no config.json.")
    if weights and not _has_weights(folder):
        raise BadInput(f"The model {model.path} has no weights: no *.safetensors, and no pytorch_model*.bin.")
    return folder.resolve()


def _download(name: str, revision: str | None, presets: list[str], weights: bool) -> Path:
    refusal = _ask_hub(name, revision)
    try:
        for large_files in (["model*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],):
            wanted: dict[str, Any] = {"allow_patterns": large_files + SMALL_FILES, "ignore_patterns": ["*/*"]}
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
    except Exception as error:  # the HTTP library, and so its errors, vary by version
        return summary(error)
    return None


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
