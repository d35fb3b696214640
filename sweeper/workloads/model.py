"""The workload's causal LM: inspecting it, loading it or seeding it from a shape, and adding its adapter."""

import inspect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from sweeper.config import Adapter, AdapterKind, Model, ModelFacts, Workload
from sweeper.errors import BadInput, summary, unknown
from sweeper.kernels import noise
from sweeper.models import quantized
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.models.multimodal import auto_class, text_tower
from sweeper.models.recurrent import has_gated_delta
from sweeper.models.structure import expert_blocks, fits_flash, is_router, rope_switch
from sweeper.models.upcasting import as_stored
from sweeper.options.parallel.split_weights import Splitting
from sweeper.records import files
from sweeper.workloads import saved_adapter

SHRUNK_LAYERS = 4  # the fewest that show every kind of layer in a hybrid model
WEIGHT_STD = 0.02


def load_config(workload: Workload, folder: str | None) -> Any:
    if folder:
        return AutoConfig.from_pretrained(folder, trust_remote_code=workload.model.trust_remote_code)
    shape = dict(workload.model.shape)
    model_type = shape.pop("model_type", None)
    if model_type not in transformers.CONFIG_MAPPING:
        raise BadInput(f"model.shape.model_type must be a transformers model type, not {model_type!r}.")
    kind = transformers.CONFIG_MAPPING[model_type]
    defaults = kind()
    # A config keeps any key that it is given, so a misspelt one would do nothing.
    for key in shape:
        if not (hasattr(defaults, key) or key in getattr(kind, "__dataclass_fields__", ()) or _looks_for(kind, key)):
            raise unknown(f"key of a {model_type} shape", key, defaults.to_dict())
    if workload.shrink > 1 and "num_hidden_layers" in shape:
        shape["num_hidden_layers"] = min(shape["num_hidden_layers"], SHRUNK_LAYERS)
    return kind(**shape)


def _looks_for(kind: type, key: str) -> bool:
    """Whether the model reads a key that its config does not declare, as many do `head_dim`."""
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    return bool(model) and f'config, "{key}"' in inspect.getsource(sys.modules[model.__module__])


def skeleton(model: Model, config: Any) -> Any:
    """The model without any storage."""
    with torch.device("meta"):
        return text_tower(auto_class(config).from_config(config, trust_remote_code=model.trust_remote_code))


def load_model(workload: Workload, folder: str | None, device: torch.device, splitting: Splitting | None = None) -> Any:
    """The model as stored, in train mode. For a multimodal checkpoint, only its text tower.

    A checkpoint stays on the host: it may fit on the device only once it is cast. With `splitting`, this rank
    gets only its own rows of each matrix.
    """
    config = load_config(workload, folder)
    quantization = workload.quantization
    if folder:
        model = _from_checkpoint(workload, config, folder, device, splitting)
    else:
        home = torch.device("cpu") if quantization.active else device
        model = _seeded(skeleton(workload.model, config), workload.seed, device, home, splitting)
    if quantization.active and not quantized.layers_of(model):
        quantized.quantize(model, quantization.kind, quantization.double, device)
    return model.train()


def _from_checkpoint(
    workload: Workload, config: Any, folder: str, device: torch.device, splitting: Splitting | None
) -> Any:
    # transformers would take kernels from the Hub merely because their package is installed, in the reference too.
    options: dict[str, Any] = {"dtype": "auto", "use_kernels": False}
    options["trust_remote_code"] = workload.model.trust_remote_code
    is_quantized = bool(getattr(config, "quantization_config", None))
    if is_quantized:
        options["device_map"] = {"": device}
    with _one_tensor_at_a_time(splitting) if splitting else nullcontext():
        model, loading = auto_class(config).from_pretrained(folder, output_loading_info=True, **options)
    missing = sorted(loading["missing_keys"])
    if missing:
        raise BadInput(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    model = saved_adapter.grow_vocabulary(text_tower(model), workload.adapter.path)
    if is_quantized:  # as `quantized.quantize` leaves it; Trainer would look for a PeftModel around it
        model.is_loaded_in_4bit = True
        model.is_quantized = False
    return model


@contextmanager
def _one_tensor_at_a_time(splitting: Splitting) -> Iterator[None]:
    """transformers' loading threads would run ahead, and could hold the whole model."""
    with patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), splitting.on_arrival():
        yield


@torch.no_grad()
def _seeded(model: Any, seed: int, device: torch.device, home: torch.device, splitting: Splitting | None) -> Any:
    """The weights are drawn on `device`, and kept on `home`."""
    # Vectors and buffers have meanings (a norm's ones, RoPE's frequencies), so the model sets them itself,
    # on the CPU. Its initialiser passes over the matrices, which have no storage yet.
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not isinstance(tensor, nn.Parameter):
                setattr(module, name, torch.zeros_like(tensor, device="cpu"))
            elif tensor.ndim < 2:
                setattr(module, name, nn.Parameter(torch.zeros_like(tensor, device="cpu")))
    torch.manual_seed(seed)
    model.initialize_weights()

    seeded: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in seeded and splitting and weight.is_meta:
            seeded[weight] = nn.Parameter(splitting.seeded(weight, f"{seed}/{name}", WEIGHT_STD))
        elif weight not in seeded:
            values = noise.normal(f"{seed}/{name}", weight.shape, WEIGHT_STD, device)
            # Vectors get noise too: exact ones and zeros would hide a kernel that ignores them.
            seeded[weight] = nn.Parameter((values if weight.is_meta else values + weight.to(values)).to(home))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, seeded[weight])
    return model.to(home)


def add_lora(model: Any, adapter: Adapter) -> None:
    if adapter.kind is AdapterKind.full:
        return
    if adapter.path:
        saved_adapter.add_to(model, adapter.path)
        return
    modules = dict(model.named_modules())
    routers = [name for name, module in modules.items() if is_router(module)]
    grouped = [name for name, module in modules.items() if type(module).__name__.endswith("GroupedLinear")]
    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)}
    choices = sorted({name.rpartition(".")[2] for name in linear.difference(routers, grouped)})
    # PEFT only complains if no target at all matches.
    for target in adapter.targets:
        matches = {name for name in modules if f".{name}".endswith(f".{target}")}
        if not matches:
            raise unknown("adapter target", target, choices)
        if matches.intersection(routers):
            raise BadInput(f"The adapter target '{target}' is a router of experts, which cannot take LoRA.")
        if matches.intersection(grouped):
            raise BadInput(f"The adapter target '{target}' has a block-diagonal weight, which cannot take LoRA.")
    config = LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=adapter.targets or "all-linear",
        exclude_modules=routers + grouped or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        advice = f"Choose layers with adapter.targets, from: {', '.join(choices)}"
        raise BadInput(f"LoRA cannot be added to this model: {summary(error)}\n{advice}") from error


def inspect_model(workload: Workload, folder: Path | None) -> ModelFacts:
    location = str(folder) if folder else None
    name = workload.model.path or "model.shape"
    try:
        config = load_config(workload, location)
        _require_causal(name, config)
        model = saved_adapter.grow_vocabulary(skeleton(workload.model, config), workload.adapter.path)
        facts = facts_of(model, folder)
    except BadInput:
        raise
    except Exception as error:  # config validation raises classes of its own, which vary by version
        if folder and not workload.model.trust_remote_code and _has_own_code(folder):
            raise BadInput(f"{name} needs to run its own code. To allow it: model.trust_remote_code=true") from None
        raise BadInput(f"{name} is not a causal language model that can be built: {summary(error)}") from error
    with torch.device("meta"):
        add_lora(model, workload.adapter)  # refuses targets that the model lacks
    return facts


def _require_causal(name: str, config: Any) -> None:
    """Refuse other kinds of model: transformers would build a "causal" one of an encoder, or half of T5, too."""
    text = config.get_text_config()
    advice = "Give it its own loss with task._target_."
    if config.is_encoder_decoder:
        raise BadInput(f"{name} is an encoder-decoder, not a causal language model. {advice}")
    if config.model_type == "reformer":
        raise BadInput(f"{name} is a Reformer, which trains only on multiples of its chunk length. {advice}")
    decodes = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if encoder or both_ways or not getattr(text, "is_causal", True):
        raise BadInput(f"{name} is not a causal language model: its tokens see those that follow. {advice}")


def facts_of(model: Any, folder: Path | None = None) -> ModelFacts:
    config = model.config.get_text_config()
    if not hasattr(config, "num_hidden_layers"):
        raise BadInput(f"A {config.model_type} model is not one stack of layers. Give it a task with task._target_.")
    return ModelFacts(
        folder=str(folder) if folder else None,
        stamp=_stamp(folder),
        parameters=sum(weight.numel() for weight in model.parameters()),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocabulary=_vocabulary(model),
        context=getattr(config, "max_position_embeddings", None),
        # transformers' sdpa drops a soft cap on attention scores without a word.
        takes_sdpa=model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None),
        takes_flash=fits_flash(model),
        convolves=any(isinstance(module, torch.nn.Conv1d) for module in model.modules()),
        linear_attention=has_gated_delta(model),
        rope_switch=rope_switch(model),
        experts=bool(expert_blocks(model)),
        mlp_width=_mlp_width(config),
    )


def _mlp_width(config: Any) -> int:
    stated = (getattr(config, key, None) for key in ("moe_intermediate_size", "intermediate_size"))
    width = next((each for each in stated if isinstance(each, int)), 4 * config.hidden_size)
    chosen = getattr(config, "num_experts_per_tok", None)
    return chosen * (width + config.hidden_size // 2) if isinstance(chosen, int) else width


def _vocabulary(model: Any) -> int:
    """How many ids the model can both read and predict. Some embed special tokens that have no logit."""
    if model.main_input_name != "input_ids":  # a user's model of images or sound
        return 0
    with as_stored(table := model.get_input_embeddings()):
        embedded = len(table.weight)  # PEFT's wrappers have a weight, but no `num_embeddings`
    config = model.config.get_text_config()
    return min(embedded, getattr(config, "unpadded_vocab_size", None) or getattr(config, "vocab_size", embedded))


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
    """A digest of the files' sizes and times, since reading gigabytes would be slow. Cells fingerprint the values."""
    paths = sorted(path for path in folder.iterdir() if path.is_file()) if folder else []
    return files.digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
