"""Each trainer's nearest settings, and what it cannot say."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sweeper.config.settings import DeviceKind
from sweeper.config.workload import AdapterKind
from sweeper.export import nearest
from sweeper.records.arguments import liger_switches, precision_arguments, training_arguments
from sweeper.records.config.setup import Backend, Dtype, LigerKernel
from sweeper.records.report import Winner

Names = dict[Backend | None, str]

DTYPES: dict[Dtype | None, str] = {Dtype.bf16: "bfloat16", Dtype.fp16: "float16", Dtype.fp32: "float32"}
IN_TRANSFORMERS: Names = {
    Backend.sdpa: "sdpa",
    Backend.eager: "eager",
    Backend.flex: "flex_attention",
    Backend.flash2: "flash_attention_2",
    Backend.flash3: "flash_attention_3",
}
IN_AXOLOTL: Names = IN_TRANSFORMERS | {Backend.flash: "flash_attention_torch"}
IN_LLAMAFACTORY: Names = {Backend.sdpa: "sdpa", Backend.eager: "disabled", Backend.flash2: "fa2", Backend.flash3: "fa3"}


@dataclass
class Export:
    gaps: dict[str, str]  # by group: what is lost
    settings: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def attention(self, winner: Winner, names: Names) -> str:
        if (backend := winner.setup.attention.backend) in names:
            return names[backend]
        instead = names.get(Backend.flash, "sdpa") if backend is Backend.cudnn else "sdpa"
        self.gaps["attention"] = f"It has no {backend} attention by that name, so {instead} is written."
        return instead


def to_trainer(winner: Winner) -> Export:
    export = _from_arguments(winner, for_trl=False)
    attention = export.attention(winner, IN_TRANSFORMERS)
    export.remarks.append(f"Load the model with dtype={_weights(winner)!r} and attn_implementation={attention!r}.")
    return export


def to_trl(winner: Winner) -> Export:
    export = _from_arguments(winner, for_trl=True)
    attention = export.attention(winner, IN_TRANSFORMERS)
    export.settings |= {
        "padding_free": winner.setup.packed,
        "packing": False,  # which would change the examples of a step
        "max_length": None if winner.setup.packed else winner.lengths.longest,  # its default cuts at 1,024
        "model_init_kwargs": {"dtype": _weights(winner), "attn_implementation": attention},
    }
    if winner.setup.packed and attention in ("sdpa", "eager"):
        export.remarks.append(f"With {attention}, padding_free attends under a mask of tokens x tokens, which is slow.")
    return export


def to_axolotl(winner: Winner) -> Export:
    setup = winner.setup
    packs = setup.attention.backend in (Backend.flash, Backend.cudnn, Backend.flash2, Backend.flash3)
    export, (size, accumulation, checkpoints) = Export(nearest.gaps(setup, packs)), nearest.batch(winner, packs)
    export.settings = {
        **precision_arguments(setup),
        "bfloat16": setup.precision.pure,
        "gradient_checkpointing": checkpoints,
        "attn_implementation": export.attention(winner, IN_AXOLOTL),
        "batch_flattening": setup.packed and packs,
        "sample_packing": False,
        "pad_to_sequence_len": False,
        "micro_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "torch_compile": setup.compiled,
        "torch_compile_regional": setup.compiled,
        # It turns its own LoRA kernels on unless told, and no cell has checked those.
        **dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False),
    }
    if setup.kernels.liger:
        liger = liger_switches(setup.kernels.liger)
        export.settings |= {
            "plugins": ["axolotl.integrations.liger.LigerPlugin"],
            "liger_glu_activation": liger["swiglu"],
            **{f"liger_{name}": on for name, on in liger.items() if name not in ("swiglu", "geglu")},
        }
    return export


def to_llamafactory(winner: Winner) -> Export:
    setup = winner.setup
    export, (size, accumulation, checkpoints) = Export(nearest.gaps(setup, False)), nearest.batch(winner, False)
    if setup.kernels.liger and set(setup.kernels.liger) != set(LigerKernel):
        export.gaps["kernels"] = "Liger is all or nothing there, so kernels that the winner lacks come on too."
    export.settings = {
        **precision_arguments(setup),
        "pure_bf16": setup.precision.pure,
        "enable_liger_kernel": bool(setup.kernels.liger),
        "disable_gradient_checkpointing": not checkpoints,
        "flash_attn": export.attention(winner, IN_LLAMAFACTORY),
        "packing": False,
        "neat_packing": False,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "torch_compile": setup.compiled,
    }
    return export


TARGETS: dict[str, Callable[[Winner], Export]] = {
    "trainer": to_trainer,
    "trl": to_trl,
    "axolotl": to_axolotl,
    "llamafactory": to_llamafactory,
}


def _from_arguments(winner: Winner, for_trl: bool) -> Export:
    packs = for_trl  # Trainer cannot
    export, (size, accumulation, checkpoints) = Export(nearest.gaps(winner.setup, packs)), nearest.batch(winner, packs)
    padded = size > 1 and not (packs and winner.setup.packed)
    export.settings = training_arguments(winner.setup, for_trl) | {
        "gradient_checkpointing": checkpoints,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": "group_by_length" if padded else "random",
        "use_cpu": winner.device_kind is DeviceKind.cpu,
    }
    if padded:
        export.remarks.append("group_by_length keeps padding low, as the sweep did, but changes what makes up a step.")
    return export


def _weights(winner: Winner) -> str:
    """Weights that train stay in fp32, unless the winner is pure."""
    wide = winner.workload.adapter.kind is AdapterKind.full and not winner.setup.precision.pure
    return DTYPES[Dtype.fp32 if wide else winner.setup.precision.dtype]
