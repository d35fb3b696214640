"""What a workload needs of bitsandbytes: 4-bit frozen weights, or an 8-bit optimizer."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from sweeper.config import AdapterKind, Quantization, QuantizationKind, Workload
from sweeper.errors import BadInput, install_advice


def with_checkpoints_own(workload: Workload, config: Any) -> Workload:
    """The workload with the quantisation that its checkpoint already has, if any."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return workload
    name = workload.model.path
    method = stored.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not stored.get("load_in_4bit"):
        how = "to 8 bits" if method == "bitsandbytes" else f"with {method}"
        raise BadInput(
            f"{name} is quantised {how}, and only bitsandbytes' 4 bits have an fp32 reference here. "
            "Use the unquantised checkpoint, with quantization=nf4 if it does not fit."
        )
    kind = QuantizationKind(stored.get("bnb_4bit_quant_type", "fp4"))
    asked = workload.quantization
    if asked.active and asked.kind is not kind:
        raise BadInput(f"{name} is already quantised to {kind}, so it cannot be quantization={asked.kind}.")
    return replace(workload, quantization=Quantization(kind, bool(stored.get("bnb_4bit_use_double_quant"))))


def require_possible(workload: Workload) -> None:
    quantization = workload.quantization
    optimizer = workload.optimizer
    if quantization.active and workload.own_task:
        raise BadInput("quantization is for the built-in language model. A task of your own quantises in its `build`.")
    if quantization.active and workload.adapter.kind is AdapterKind.full:
        raise BadInput("4-bit weights cannot be trained, so a quantised model needs adapter=lora.")
    if (quantization.active or optimizer.in_8_bits) and not find_spec("bitsandbytes"):
        what = "A 4-bit model" if quantization.active else "An 8-bit optimizer"
        raise BadInput(f"{what} needs bitsandbytes, which is not installed. {install_advice('bnb')}")
