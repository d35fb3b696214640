"""A setup in the words of transformers' TrainingArguments. Exports write them, and stock trainers' cells run them."""

from typing import Any

from sweeper.records.config.setup import CheckpointMode, CompileMode, Dtype, LigerKernel, Setup


def precision_arguments(setup: Setup) -> dict[str, bool]:
    mixed = not setup.precision.pure
    dtype = setup.precision.dtype
    return {"bf16": mixed and dtype is Dtype.bf16, "fp16": mixed and dtype is Dtype.fp16, "tf32": setup.precision.tf32}


def training_arguments(setup: Setup, for_trl: bool) -> dict[str, Any]:
    """False values too: defaults differ between trainers, and `torch_compile` turns TF32 on unless told."""
    arguments: dict[str, Any] = {
        **precision_arguments(setup),
        "gradient_checkpointing": setup.checkpointing.mode is not CheckpointMode.none,
        "torch_compile": setup.compiled,
        "full_determinism": setup.deterministic,
        "use_liger_kernel": bool(setup.kernels.liger),
    }
    if setup.compile.mode is CompileMode.autotune:
        arguments["torch_compile_mode"] = "max-autotune-no-cudagraphs"
    if setup.kernels.liger:
        arguments["liger_kernel_config"] = liger_switches(setup.kernels.liger)
        if for_trl:  # its own loss is always fused
            arguments["liger_kernel_config"]["fused_linear_cross_entropy"] = False
    return arguments


def liger_switches(kernels: list[LigerKernel]) -> dict[str, bool]:
    """Liger patches most of these by default, so each has to be switched off by name."""
    gated = LigerKernel.swiglu in kernels  # one kernel, whether the gate is SiLU or GELU
    return {
        "rms_norm": LigerKernel.rms_norm in kernels,
        "swiglu": gated,
        "geglu": gated,
        "rope": LigerKernel.rope in kernels,
        "layer_norm": False,
        "cross_entropy": False,
        "fused_linear_cross_entropy": LigerKernel.cross_entropy in kernels,
    }
