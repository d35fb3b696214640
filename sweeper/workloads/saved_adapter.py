"""A PEFT adapter that was saved to a folder: reading its settings, and putting it on its base model to train on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor

from sweeper.config import Adapter, Workload
from sweeper.errors import BadInput, summary
from sweeper.records import files

TUNE = "To measure it in your own trainer: sweeper tune -- COMMAND"
TEXT_TOWER = "language_model."
LORA_MATRICES = (".lora_A.", ".lora_embedding_A")
COPIES = (".modules_to_save.", ".token_adapter.")  # in names under which PEFT saves trained embeddings a second time
PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")  # these set the adapter's own weights, and nothing else


def settings_of(folder: Path) -> Adapter:
    """The adapter in our terms, for reports. Its layers are built from its own config, which can say much more."""
    config = _read_config(folder)
    adapter = Adapter(path=str(folder))
    if config.peft_type != "LORA":
        return adapter
    targets = sorted({name.rpartition(".")[2] for name in _adapted_modules(_read_weights(folder))})
    return replace(adapter, rank=config.r, alpha=config.lora_alpha, dropout=config.lora_dropout, targets=targets)


def describe(workload: Workload, asked: Adapter) -> str:
    """A note that says what is trained, and which of the user's `adapter` keys the saved settings have replaced."""
    own = workload.adapter
    keys = [key for key, value in vars(asked).items() if value not in (getattr(Adapter(), key), getattr(own, key))]
    replaced = f" They replace {', '.join(f'adapter.{key}' for key in keys)}." if keys else ""
    return f"The adapter {own.path} is trained on {workload.model.path}, with its own weights and settings.{replaced}"


def has_tokenizer(folder: Path) -> bool:
    """Trainers save the tokenizer beside the adapter, with any tokens or chat template that they added."""
    return (folder / "tokenizer_config.json").is_file()


def digest(folder: Path) -> str:
    return files.digest([files.file_digest(path) for path in sorted(folder.glob("adapter_*"))])


def grow_vocabulary(model: Any, folder: str | None) -> Any:
    """Give the model as many embeddings as the adapter has saved, if tokens were added for its training."""
    if not folder:
        return model
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    saved = _for_text_tower(_read_weights(Path(folder)), model)
    for key in saved.keys() & {f"{name}.{inner}weight" for inner in ("", "base_layer.", "token_adapter.base_layer.")}:
        model.resize_token_embeddings(len(saved[key]), mean_resizing=False)
    return model


def add_to(model: Any, folder: str) -> None:
    """Add the adapter's layers with its saved weights, all trainable as they were. A model without storage will do."""
    config = _read_config(Path(folder))
    every = _read_weights(Path(folder))
    saved = _for_text_tower(every, model)
    if saved.keys() != every.keys():  # its config names modules of the whole multimodal model
        config.target_modules = _adapted_modules(saved) or config.target_modules
    problem = f"The adapter {folder} does not fit its base model"
    try:
        inject_adapter_in_model(config, model)
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for weight in trainable.values():  # PEFT gave them the base model's dtype, which would round what is loaded
            weight.data = weight.data.float()
        if any(weight.is_meta for weight in model.parameters()):
            saved = {name: tensor.to("meta") for name, tensor in saved.items()}
        loaded = set_peft_model_state_dict(model, saved)
    except (ValueError, RuntimeError, KeyError) as error:
        raise BadInput(f"{problem}: {' '.join(str(error).split())[:400]}") from error
    extra = [name for name in loaded.unexpected_keys if not any(copy in name for copy in COPIES)]
    if extra:
        raise BadInput(f"{problem}: {len(extra)} of its tensors have no place there, such as {extra[0]}.")
    missing = [name for name in loaded.missing_keys if name in trainable and ".default" in name]
    if missing:
        raise BadInput(f"{problem}: it lacks {len(missing)} of the tensors that its config asks for: {missing[0]}.")


def _read_config(folder: Path) -> Any:
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise BadInput(f"PEFT cannot read {folder / 'adapter_config.json'}: {summary(error)}") from error
    why = _why_unsupported(config)
    if why:
        raise BadInput(f"The adapter {folder} {why}. {TUNE}")
    config.inference_mode = False  # PEFT saves every adapter as frozen
    if config.peft_type == "LORA":
        config.init_lora_weights = True
    return config


def _why_unsupported(config: Any) -> str | None:
    """The built-in workload has no PeftModel around it, so all that the adapter does must be inside its layers."""
    kind = getattr(config.peft_type, "value", None)
    tuner = PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type, object)
    if config.task_type not in (None, "CAUSAL_LM"):
        return f"was trained for {config.task_type}, not as a causal language model"
    in_layers = issubclass(tuner, BaseTuner) and tuner.forward is BaseTuner.forward
    if not in_layers or getattr(tuner, "uses_shared_state", False):
        return f"is of the type {kind}, which needs PEFT's own model around the layers"
    for key in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, key, None):
            return f"has {key}, which needs PEFT's own model around the layers"
    if kind == "LORA" and config.init_lora_weights not in PLAIN_INITS:
        return f"has init_lora_weights={config.init_lora_weights}, which changes the base model or what is trained"
    return None


def _read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        with torch.device("cpu"):
            saved = load_peft_weights(str(folder), device="cpu")
    except Exception as error:  # safetensors and pickle each raise classes of their own
        raise BadInput(f"The weights of the adapter {folder} are damaged or cut short ({summary(error)}).") from error
    return {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}


def _for_text_tower(saved: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Of a multimodal model's adapter, keep the text tower's tensors, under the names that they have in `model`."""
    if not any(TEXT_TOWER in name for name in saved):
        return saved
    kept = {name: tensor for name, tensor in saved.items() if TEXT_TOWER in name or name.startswith("lm_head.")}
    if any(TEXT_TOWER in name for name, _ in model.named_modules()):
        return kept
    return {name.replace(TEXT_TOWER, ""): tensor for name, tensor in kept.items()}


def _adapted_modules(saved: dict[str, Tensor]) -> set[str]:
    return {name.partition(matrix)[0] for name in saved for matrix in LORA_MATRICES if matrix in name}
