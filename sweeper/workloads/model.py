"""Loading a causal language model, or seeding one from its shape."""

import inspect
import sys
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from sweeper.config.workload import Model, Workload
from sweeper.errors import BadInput, unknown
from sweeper.workloads import noise

SHRUNK_LAYERS = 4  # the fewest that show every kind of layer in a hybrid model
WEIGHT_STD = 0.02


def load_config(workload: Workload, folder: str | None) -> Any:
    if folder:
        return AutoConfig.from_pretrained(folder, trust_remote_code=workload.model.trust_remote_code)
    shape = dict(workload.model.shape)
    if (model_type := shape.pop("model_type", None)) not in CONFIG_MAPPING:
        raise BadInput(f"model.shape.model_type must be a transformers model type, not {model_type!r}.")
    kind = CONFIG_MAPPING[model_type]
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
    model = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    return bool(model) and f'config, "{key}"' in inspect.getsource(sys.modules[model.__module__])


def skeleton(model: Model, config: Any) -> Any:
    """The model without any storage."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=model.trust_remote_code)


def has_linear_attention(model: Any) -> bool:
    return "linear_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ())


def is_router(module: nn.Module) -> bool:
    """Some routers are linear layers by class, yet return their choices. What wraps or replaces one breaks it."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def load_model(workload: Workload, folder: str | None, device: torch.device) -> Any:
    """The model as stored, in train mode. Of a multimodal checkpoint, the text tower.

    A checkpoint stays on the host: it may fit on the device only once it is cast.
    """
    if not folder:
        return _seeded(skeleton(workload.model, load_config(workload, None)), workload.seed, device).train()
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", trust_remote_code=workload.model.trust_remote_code, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise BadInput(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model.train()


@torch.no_grad()
def _seeded(model: Any, seed: int, device: torch.device) -> Any:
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
        if weight not in seeded:
            values = noise.normal(f"{seed}/{name}", weight.shape, WEIGHT_STD, device)
            # Vectors get noise too: exact ones and zeros would hide a kernel that ignores them.
            seeded[weight] = nn.Parameter(values if weight.is_meta else values + weight.to(values))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, seeded[weight])
    return model.to(device)
