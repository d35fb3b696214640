"""Predicting how many tokens' activations fit beside a user's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import psutil
import torch

from sweeper.config import LAYER_WIDTHS, ModelFacts
from sweeper.kernels import allocator, card
from sweeper.kernels.shards import local
from sweeper.models import families, quantized
from sweeper.models.attention import lacks_flash
from sweeper.models.traversal import trainable_weights
from sweeper.options.attention import LIKE_FLASH, Backend
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.shadow import install
from sweeper.shadow.sharding import is_sharded

USABLE_SHARE = 0.9  # of a device; the allocator strands some of the rest
KEPT_SHARE = {True: 0.9, False: 0.5}  # of what is predicted to fit, by whether a step can always be run again
GRAPH_COPIES = 2  # of the gradients: a CUDA graph's own, and the one that it hands out

HEADROOM = 1.5  # times the longest example so far
LEAST_BUDGET = 1024  # tokens; smaller micro-batches save next to nothing


@dataclass
class FusedWidths:
    """The values that a layer keeps of a token under our kernels."""

    besides_keys: int
    keys: int  # and as many values
    queries: int
    device: torch.device

    @classmethod
    def of(cls, layers: list[Any], model: ModelFacts) -> Self | None:
        """None for experts, and for an attention that is gated or that the kernels do not take."""
        attentions = [getattr(layer, "self_attn", layer) for layer in layers]
        if model.experts or not all(families.is_attention(each) and not families.is_gated(each) for each in attentions):
            return None
        attention = attentions[0]
        queries = attention.o_proj.in_features
        keys = queries // attention.num_key_value_groups
        norms = sum(map(families.is_norm, layers[0].children()))
        inputs = (norms + 2) * model.hidden  # of each norm, of the attention and of the MLP
        before_norms = queries + keys if hasattr(attention, "q_norm") else 0
        device = install.device_of(attention)
        return cls(inputs + before_norms + 2 * queries + 2 * model.mlp_width, keys, queries, device)

    def under(self, setup: Setup) -> int:
        """Their sum under this setup. On one sequence at a time, sdpa keeps the keys and values of each query head."""
        backend = setup.attention.backend
        is_one_call = backend is Backend.sdpa and lacks_flash(self.device, _value_dtype(setup))
        keeps_groups = backend in LIKE_FLASH or is_one_call
        return self.besides_keys + 2 * (self.keys if keeps_groups else self.queries)


@dataclass
class Room:
    """The memory that is left for a step, and what a step needs of it."""

    spare_bytes: float
    model: ModelFacts
    rebatches: bool  # otherwise the trainer sizes the micro-batches, and its loss has all their logits at once
    has_fused_layers: bool = False  # `fusion=triton` fits the model's layers
    can_run_again: bool = True  # a micro-batch that runs out of memory
    quantized_weights: int = 0  # in one layer
    fused_widths: FusedWidths | None = None

    @classmethod
    def beside(cls, model: Any, optimizer: Any, rebatches: bool, limit_gb: float | None) -> Self:
        """Call it between steps."""
        weights = trainable_weights(model)
        to_come = sum(local(weight).nbytes for weight in weights if weight.grad is None)
        if not optimizer.state:
            to_come += sum(2 * local(weight).nbytes for weight in weights)
        device = install.device_of(model)
        spare_bytes = usable_bytes(device, limit_gb) - held_bytes(device) - to_come
        facts = install.context_of(model, Setup()).model
        room = cls(spare_bytes, facts, rebatches, _has_fused_layers(model), rebatches and not is_sharded(model))
        layers = install.LoadedModel().layers(install.unwrapped(model))
        if layers:
            room.quantized_weights = sum(quantized.elements(each.weight) for each in quantized.layers_of(layers[0]))
        if room.has_fused_layers:
            room.fused_widths = FusedWidths.of(layers, facts)
            room.spare_bytes -= GRAPH_COPIES * sum(local(weight).nbytes for weight in weights)
        return room

    def keepable_tokens(self, setup: Setup, batch_tokens: int) -> int:
        """How many tokens of a micro-batch can do without checkpointing. Negative if it does not fit at all."""
        spare_bytes = self.spare_bytes - self.dequantised_bytes(setup) - self._working_bytes(setup, batch_tokens)
        return int(spare_bytes // self._kept_bytes(setup))

    def mergeable_tokens(self, setup: Setup, batch_tokens: int, can_run_again: bool) -> int:
        """How many tokens the layers can take at once, beside the head's work on a trainer's batch of this size."""
        spare_bytes = self.spare_bytes - self.dequantised_bytes(setup) - self._working_bytes(setup, batch_tokens)
        if setup.checkpointing.mode is CheckpointMode.full:
            per_token = max(1, self.model.hidden * _value_bytes(setup) * (self.model.layers + LAYER_WIDTHS))
            most = setup.budget_tokens
        else:
            per_token = int(self._kept_bytes(setup))
            most = kept_tokens(setup, setup.budget_tokens)  # merging must not cause recomputing
        return min(most, int(KEPT_SHARE[can_run_again] * spare_bytes / per_token))

    def dequantised_bytes(self, setup: Setup) -> int:
        return setup.fusion.dequantised * self.quantized_weights * _value_bytes(setup)

    def fitted(self, setup: Setup, step_tokens: int, longest: int) -> Setup:
        """The setup, or the nearest that fits a step of this size. `longest` is the most that cannot be split."""
        budget = min(setup.budget_tokens, step_tokens)
        if setup.fusion.dequantised and self.keepable_tokens(setup, max(budget, longest)) < max(budget, longest):
            setup = replace(setup, fusion=replace(setup.fusion, dequantised=0))
        while self.rebatches and budget > max(LEAST_BUDGET, longest) and self.keepable_tokens(setup, budget) < 0:
            budget = max(LEAST_BUDGET, budget // 2)
            setup = replace(setup, budget=Budget(budget))
        batch_tokens = max(budget, longest) if self.rebatches else longest
        keepable = self.keepable_tokens(setup, batch_tokens)
        if keepable >= kept_tokens(setup, batch_tokens):
            return setup
        if keepable * self.model.layers < batch_tokens:  # not one layer's worth
            return replace(setup, checkpointing=Checkpointing(CheckpointMode.full))
        return replace(setup, checkpointing=Checkpointing(CheckpointMode.partial, keepable))

    def fitted_for_long(self, setup: Setup, step_tokens: int, longest: int) -> Setup:
        """The same, but a setup that has to change makes room for longer examples too. Each change costs seconds."""
        if self.fitted(setup, step_tokens, longest) == setup:
            return setup
        return self.fitted(setup, step_tokens, int(HEADROOM * longest))

    def _kept_bytes(self, setup: Setup) -> float:
        kind = "Liger" if setup.kernels.liger else "plain"
        if setup.precision.keeps_wide_weights:
            kind = "wide adapters"
        elif setup.fusion.triton and self.has_fused_layers:
            kind = "ours"
        copies_keys = setup.prefix.active  # for each example that shares them
        if kind == "ours" and self.fused_widths and setup.packed and not copies_keys:
            return self.fused_widths.under(setup) * self.model.layers * _value_bytes(setup)
        return max(1, self.model.kept_values(kind) * _value_bytes(setup))

    def _working_bytes(self, setup: Setup, batch_tokens: int) -> float:
        """What a micro-batch needs with every layer checkpointed: each layer's input, one layer at work, and logits."""
        model = self.model
        value_bytes = _value_bytes(setup)
        rows = min(batch_tokens, setup.budget.loss_chunk) if self.rebatches else batch_tokens
        in_place = self.rebatches and setup.fusion.loss and setup.fusion.triton
        logits = rows * model.vocabulary * (2 * value_bytes if in_place else value_bytes + 12)
        return batch_tokens * model.hidden * value_bytes * model.layers + max(
            logits, batch_tokens * model.hidden * value_bytes * LAYER_WIDTHS
        )


def kept_tokens(setup: Setup, batch_tokens: int) -> int:
    """The most tokens whose activations are kept, in a micro-batch of at most this size."""
    if setup.checkpointing.mode is CheckpointMode.full:
        return 0
    return min(batch_tokens, setup.threshold_tokens) if setup.checkpointing.depends_on_size else batch_tokens


def usable_bytes(device: torch.device, limit_gb: float | None = None, share: float = USABLE_SHARE) -> float:
    """All that this process may hold, beside other processes and within the user's limit."""
    if device.type == "cuda":
        card_bytes = card.of(device).memory_bytes
        most = min(allocator.reservable_bytes(device), card_bytes)
    else:
        most = held_bytes(device) + psutil.virtual_memory().available
    return min(share * most, limit_gb * 1e9 if limit_gb else most)


def fits_at_peak(device: torch.device, limit_gb: float | None, more_bytes: int) -> bool:
    """Whether there would have been room for this much more, when the process held the most."""
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else held_bytes(device)
    return peak + more_bytes <= usable_bytes(device, limit_gb)


@contextmanager
def limited(device: torch.device, limit_gb: float | None) -> Iterator[None]:
    """In this block, torch allocates no more than this on a GPU."""
    if not limit_gb or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(before, limit_gb * 1e9 / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def held_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _has_fused_layers(model: Any) -> bool:
    """Whether our kernels take the norms and the MLP, which they do only with LoRA."""
    layers = install.LoadedModel().layers(install.unwrapped(model))
    if install.device_of(model).type != "cuda" or not (layers and find_spec("triton")):
        return False
    parts = families.gated_mlp(getattr(layers[0], "mlp", layers[0]))
    has_adapters = parts and all(hasattr(each, "lora_A") for each in parts.projections)
    has_experts = any(map(families.is_experts, layers[-1].modules()))
    return bool(has_adapters or has_experts) and any(map(families.is_norm, layers[0].children()))


def _value_dtype(setup: Setup) -> torch.dtype:
    """Any 16-bit dtype takes the same memory."""
    return torch.float32 if setup.precision.dtype is Dtype.fp32 else torch.float16


def _value_bytes(setup: Setup) -> int:
    return _value_dtype(setup).itemsize
