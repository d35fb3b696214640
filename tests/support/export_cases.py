"""Winners to export: every pair of options from two groups."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations, product
from unittest import mock

from sweeper.config import Adapter, AdapterKind, DeviceKind, Lengths, Workload
from sweeper.exports import export
from sweeper.options.attention import Attention, Backend
from sweeper.options.batching import Batching, LayoutKind
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.compile import Compile, CompileMode
from sweeper.options.kernels import Kernels, LigerKernel
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup
from sweeper.records.report import Winner

USUAL = Setup(Precision(Dtype.bf16), budget=Budget(8192), attention=Attention(Backend.sdpa))
OPTIONS = {
    "precision": [*map(Precision, Dtype), Precision(Dtype.bf16, pure=True), Precision(Dtype.fp32, tf32=True)],
    "kernels": [Kernels(), Kernels([LigerKernel.rms_norm, LigerKernel.swiglu]), Kernels(list(LigerKernel))],
    "checkpointing": list(map(Checkpointing, CheckpointMode)),
    "attention": list(map(Attention, Backend)),
    "batching": list(map(Batching, LayoutKind)),
    "compile": list(map(Compile, CompileMode)),
    "deterministic": [False, True],
}


def winner_of(setup, longest=3000, adapter=AdapterKind.lora):
    unmeasured = dict.fromkeys(("tokens_per_s", "speedup", "peak_memory_gb", "device"))
    job = {"lengths": Lengths(1000, longest), "workload": Workload(adapter=Adapter(adapter), step_tokens=32768)}
    return Winner(cell="", overrides=[], setup=setup, device_kind=DeviceKind.cuda, **job, **unmeasured)


def exported_settings(trainer):
    """Each distinct export to this trainer."""
    found = {}
    for (one, firsts), (other, seconds) in combinations(OPTIONS.items(), 2):
        for first, second, longest in product(firsts, seconds, (3000, 9000)):
            settings = export(winner_of(replace(USUAL, **{one: first, other: second}), longest), trainer).settings
            found[repr(settings)] = settings
    return list(found.values())


@contextmanager
def as_on_a_gpu():
    """TrainingArguments refuses bf16 and TF32 on a machine without one."""
    with (
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        mock.patch("transformers.training_args.is_torch_tf32_available", return_value=True),
        mock.patch("transformers.training_args.enable_tf32"),
        mock.patch.dict("os.environ"),
    ):
        yield
