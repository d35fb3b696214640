"""The built-in workload: a transformers causal language model, trained on a token-mean cross entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.config import AdapterKind, Workload
from sweeper.kernels import cross_entropy
from sweeper.kernels.varlen import BOUNDS, Bounds, placeholder_mask, to_device
from sweeper.models.flops import step_flops
from sweeper.models.structure import decoder_layers
from sweeper.models.trace import PROBE_TOKENS
from sweeper.options.target import Target
from sweeper.records import IGNORED, Example
from sweeper.workloads.model import add_lora, load_model
from sweeper.workloads.task import Loss, Task


@dataclass
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # that predict a label, in the flattened batch
    targets: torch.Tensor

    @property
    def labels(self) -> torch.Tensor:
        """The targets as transformers takes them: unshifted, and shaped like the ids."""
        labels = torch.full_like(self.inputs["input_ids"], IGNORED)
        labels.view(-1)[self.positions + 1] = self.targets
        return labels


def collate(examples: list[Example], target: Target, with_mask: bool = False) -> Batch:
    """Pack the examples into one row, or pad them on the right, as the target's setup says.

    Right padding needs no mask in a causal model, and attention with one costs four times as much. Padding is known by
    position, so the model needs no pad token, and EOS is never mistaken for one.
    """
    setup, device, real = target.setup, target.device, real_tokens(examples, target.setup.packed)
    ids, labelled = np.zeros(real.shape, dtype=np.int64), np.zeros_like(real)
    ids[real] = np.concatenate([example.ids for example in examples])
    labelled[real] = np.concatenate([example.labelled for example in examples])
    inputs = {"input_ids": to_device(ids, device), **target.keywords}
    lengths = [len(example) if setup.packed else real.shape[1] for example in examples]
    if setup.packed or target.attends_by_bounds:
        inputs[BOUNDS] = Bounds(lengths, device)
    if setup.packed:
        inputs["position_ids"] = to_device(np.concatenate(list(map(np.arange, lengths)))[None], device)
        if target.attends_by_bounds and not setup.kernels.patch:  # a patch may read the mask
            inputs["attention_mask"] = placeholder_mask(real.size, device)
    elif with_mask or setup.batching.name == "fixed":
        inputs["attention_mask"] = to_device(real.astype(np.int64), device)
    return Batch(inputs, to_device(np.flatnonzero(labelled) - 1, device), to_device(ids[labelled], device))


def real_tokens(examples: list[Example], packed: bool) -> NDArray[np.bool_]:
    """Mask of the non-padding positions in a batch."""
    lengths = np.array([len(example) for example in examples])
    return np.ones((1, lengths.sum()), dtype=np.bool_) if packed else np.arange(lengths.max()) < lengths[:, None]


class CausalLM(Task):
    """Its examples are tokenised once for all cells, before any starts, so it has no `examples` of its own."""

    with_head = True  # whether the loss is ours to compute

    def __init__(
        self,
        workload: Workload | None = None,
        folder: str | None = None,
        add_adapter: Callable[[Any], Any] | None = None,
    ) -> None:
        """Without a workload, it serves a model that a user has loaded."""
        self.workload, self.folder = workload, folder
        self.add_adapter = partial(add_lora, adapter=workload.adapter) if workload else add_adapter

    def build(self) -> Any:
        assert self.workload
        model = load_model(self.workload, self.folder, self.device, self.splitting)
        return model.requires_grad_(self.workload.adapter.kind is AdapterKind.full)

    def layers(self, model: Any) -> list[torch.nn.Module]:
        return decoder_layers(model)

    def apply(self, recipe: Target) -> None:
        self.target = recipe
        if self.with_head:
            self.head = recipe.head
        if self.add_adapter:
            self.add_adapter(recipe.model)
            self.add_adapter = None

    def probe(self, recipe: Target) -> None:
        recipe.model(**collate([Example.all_labelled(np.arange(PROBE_TOKENS))], recipe).inputs, use_cache=False)

    def share(self, model: Any, batch: list[Example], step_terms: int, detailed: bool) -> Loss:
        target, head = self.target, self.head
        tensors = collate(batch, target, target.with_mask)
        if target.external_loss:
            inputs = tensors.inputs | {"labels": tensors.labels}
            return self._external(partial(target.external_loss, inputs, step_terms), tensors, detailed)
        arguments = head, head.hidden_states(tensors.inputs)[tensors.positions], tensors.targets, target.loss_chunk
        if target.fused_cross_entropy and torch.is_grad_enabled():
            weights = [weight for weight in head.linear.parameters() if weight.requires_grad]
            total, by_token = cross_entropy.fused(*arguments, weights, self._observed(target.fused_cross_entropy))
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
        return np.flatnonzero(real_tokens(batch, self.target.setup.packed))

    def step_flops(self, model: Any, examples: list[Example]) -> float:
        return step_flops(model, list(map(len, examples)), sum(example.labels for example in examples))

    def _external(self, compute: Callable[[], torch.Tensor], batch: Batch, detailed: bool) -> Loss:
        """A loss that a patch or a trainer computes. Its per-token terms are recomputed from what the model produced.

        They come from the first of these that has the batch's shape: the head's input, the decoder's output (a fused
        loss never calls the head), and the logits (a patch may pad its input). With none, there are no terms.
        """
        if not detailed:
            return Loss(compute().float(), None)
        model, shape = self.head.model, batch.inputs["input_ids"].shape
        found: dict[str, torch.Tensor] = {}

        def keep(source: str, tensor: torch.Tensor | None) -> None:
            if tensor is not None and tensor.shape[:-1] == shape and not (source == "logits" and found):
                found.setdefault(source, tensor.detach())

        with (
            self.head.linear.register_forward_pre_hook(lambda _, args: keep("head", args[0])),
            model.get_decoder().register_forward_hook(lambda _, args, out: keep("decoder", out[0])),
            model.register_forward_hook(lambda _, args, out: keep("logits", getattr(out, "logits", None))),
        ):
            share = compute().float()
        if not (source := next((each for each in ("head", "decoder", "logits") if each in found), None)):
            return Loss(share, None)
        to_logits = torch.nn.Identity() if source == "logits" else self.head
        with torch.no_grad():
            rows = found[source].flatten(0, -2)[batch.positions]
            return Loss(share, cross_entropy.chunked(to_logits, rows, batch.targets, self.target.loss_chunk))
