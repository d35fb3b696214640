"""The built-in workload: a transformers causal language model, trained on a token-mean cross entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.batching.inputs import Batch, collate, layout_of
from sweeper.config import AdapterKind, Workload
from sweeper.kernels import cross_entropy
from sweeper.models.flops import step_flops
from sweeper.models.structure import decoder_layers
from sweeper.models.trace import PROBE_TOKENS
from sweeper.models.traversal import trainable_weights
from sweeper.options.target import Target
from sweeper.records import Example
from sweeper.workloads.model import add_lora, load_model
from sweeper.workloads.task import Loss, Task


class CausalLM(Task):
    """The built-in language model.

    Its examples are tokenised once for all cells, so it has no `examples` of its own.
    """

    def __init__(self, workload: Workload | None = None, folder: str | None = None) -> None:
        """Without a workload, it serves a model that is already built and has its adapters."""
        self.workload = workload
        self.folder = folder
        self.adapter = workload.adapter if workload else None  # until it has been added

    def build(self) -> Any:
        assert self.workload
        model = load_model(self.workload, self.folder, self.device, self.splitting)
        return model.requires_grad_(self.workload.adapter.kind is AdapterKind.full)

    def layers(self, model: Any) -> list[torch.nn.Module]:
        return decoder_layers(model)

    def apply(self, target: Target) -> None:
        self.target = target
        target.head  # noqa: B018 - it is calibrated now, so that a model whose loss cannot be chunked is refused
        if self.adapter:
            add_lora(target.model, self.adapter)
            self.adapter = None

    def probe(self, target: Target) -> None:
        target.model(**collate([Example.all_labelled(np.arange(PROBE_TOKENS))], target).inputs, use_cache=False)

    def share(self, model: Any, batch: list[Example], step_terms: int, detailed: bool) -> Loss:
        target = self.target
        tensors = collate(batch, target)
        if target.sharing:
            target.sharing.count(sum(map(len, batch)), tensors.inputs["input_ids"].numel())
        if target.external_loss:
            inputs = tensors.inputs | {"labels": tensors.labels}
            return self._external(partial(target.external_loss, inputs, step_terms), tensors, detailed)
        head = target.head
        arguments = head, head.hidden_states(tensors.inputs)[tensors.positions], tensors.targets, target.loss_chunk
        if target.fused_cross_entropy and torch.is_grad_enabled():
            weights = trainable_weights(head.linear)
            scale = None
            if target.scaler and target.scaler.is_enabled():
                scale = target.scaler.scale(torch.full((), 1 / step_terms, device=arguments[1].device))
            total, by_token = cross_entropy.fused(
                *arguments, weights, self._observed(target.fused_cross_entropy), scale
            )
            return Loss(total / step_terms, by_token)
        by_token = cross_entropy.chunked(*arguments, self._observed(cross_entropy.plain))
        return Loss(by_token.sum() / step_terms, by_token.detach())

    def _observed(self, per_token: cross_entropy.CrossEntropy) -> cross_entropy.CrossEntropy:
        def observed(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            if self.target.on_logits:
                self.target.on_logits(logits.detach(), targets)
            return per_token(logits, targets)

        return observed

    def token_positions(self, batch: list[Example]) -> NDArray[np.int64]:
        return layout_of(batch, self.target).tokens

    def step_flops(self, model: Any, examples: list[Example]) -> float:
        return step_flops(model, list(map(len, examples)), sum(example.labels for example in examples))

    def _external(self, compute: Callable[[], torch.Tensor], batch: Batch, detailed: bool) -> Loss:
        """A loss that a patch or a trainer computes. Its per-token terms are recomputed from what the model produced.

        They come from the first of these that has the batch's shape: the head's input, the decoder's output (a fused
        loss never calls the head), and the logits (a patch may pad its input). With none, there are no terms.
        """
        if not detailed:
            return Loss(compute().float(), None)
        head = self.target.head
        model = head.model
        shape = batch.inputs["input_ids"].shape
        found: dict[str, torch.Tensor] = {}

        def keep(source: str, tensor: torch.Tensor | None) -> None:
            if tensor is not None and tensor.shape[:-1] == shape and not (source == "logits" and found):
                found.setdefault(source, tensor.detach())

        with (
            head.linear.register_forward_pre_hook(lambda _, args: keep("head", args[0])),
            model.get_decoder().register_forward_hook(lambda _, args, out: keep("decoder", out[0])),
            model.register_forward_hook(lambda _, args, out: keep("logits", getattr(out, "logits", None))),
        ):
            share = compute().float()
        source = next((each for each in ("head", "decoder", "logits") if each in found), None)
        if not source:
            return Loss(share, None)
        to_logits = torch.nn.Identity() if source == "logits" else head
        with torch.no_grad():
            rows = found[source].flatten(0, -2)[batch.positions]
            return Loss(share, cross_entropy.chunked(to_logits, rows, batch.targets, self.target.loss_chunk))
