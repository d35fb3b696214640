"""What planning needs to know about a model, found without loading its weights."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoTokenizer

from sweeper.config.workload import Workload
from sweeper.data.byte_tokenizer import byte_tokenizer
from sweeper.errors import BadInput, summary
from sweeper.records import files
from sweeper.records.manifest import ModelFacts
from sweeper.workloads.adapter import add_adapter
from sweeper.workloads.model import has_linear_attention, load_config, skeleton


def inspect_model(workload: Workload, folder: Path | None) -> ModelFacts:
    location = str(folder) if folder else None
    name = workload.model.path or "model.shape"
    try:
        config = load_config(workload, location)
        _refuse_unfit(name, config)
        model = skeleton(workload.model, config)
        facts = _facts(model, folder)
    except BadInput:
        raise
    except Exception as error:  # config validation raises classes of its own, which vary by version
        if folder and not workload.model.trust_remote_code and _has_own_code(folder):
            raise BadInput(f"{name} needs to run its own code. To allow it: model.trust_remote_code=true") from None
        raise BadInput(f"{name} is not a causal language model that can be built: {summary(error)}") from error
    with torch.device("meta"):
        add_adapter(model, workload.adapter)  # refuses targets that the model lacks
    return facts


def _refuse_unfit(name: str, config: Any) -> None:
    """transformers builds a "causal" model of an encoder too, and of half of an encoder-decoder."""
    text, advice = config.get_text_config(), "Give it its own loss with task._target_."
    if getattr(config, "quantization_config", None):
        raise BadInput(f"{name} is quantised, so it has no fp32 reference. Use the unquantised checkpoint.")
    if config.is_encoder_decoder:
        raise BadInput(f"{name} is an encoder-decoder, not a causal language model. {advice}")
    decodes = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if encoder or both_ways or not getattr(text, "is_causal", True):
        raise BadInput(f"{name} is not a causal language model: its tokens see those that follow. {advice}")


def _facts(model: Any, folder: Path | None) -> ModelFacts:
    config = model.config.get_text_config()
    return ModelFacts(
        folder=str(folder) if folder else None,
        stamp=_stamp(folder),
        parameters=sum(weight.numel() for weight in model.parameters()),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocabulary=model.get_input_embeddings().num_embeddings,
        context=getattr(config, "max_position_embeddings", None),
        # transformers' sdpa drops a soft cap on attention scores without a word.
        takes_sdpa=model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None),
        linear_attention=has_linear_attention(model),
        experts=any(name.endswith(".experts") for name, _ in model.named_modules()),
    )


def load_tokenizer(workload: Workload, folder: Path | None) -> Any:
    if folder is None:
        return byte_tokenizer()
    problem = f"The tokenizer of {workload.model.path} cannot be used"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=workload.model.trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise BadInput(f"{problem}: {summary(error)}") from error
    if not tokenizer.is_fast:
        raise BadInput(f"{problem}: finding the answers in a text needs a tokenizer.json.")
    # Without its files, transformers makes an empty tokenizer of the model's usual class.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise BadInput(f"{problem}: the folder has no vocabulary. Save the tokenizer beside the model.")
    return tokenizer


def _has_own_code(folder: Path) -> bool:
    try:
        return "auto_map" in json.loads((folder / "config.json").read_bytes())
    except ValueError:
        return False


def _stamp(folder: Path | None) -> str:
    """Reading gigabytes would be slow, so files are known by size and time. Cells fingerprint the values."""
    paths = sorted(path for path in folder.iterdir() if path.is_file()) if folder else []
    return files.digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
