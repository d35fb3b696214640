"""The built-in workload: a transformers causal language model, with the options that only such a model takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.config.workload import AdapterKind, Workload
from sweeper.errors import Unsupported
from sweeper.records.config.setup import Fusion, Layout, LoraPath
from sweeper.records.examples import Example
from sweeper.setups import batching, fp8, kernels, lora, loss, patch, recurrent
from sweeper.setups.attention import Attention
from sweeper.setups.head import Head
from sweeper.setups.layers import decoder_layers
from sweeper.setups.recipe import Recipe
from sweeper.setups.trace import PROBE_TOKENS
from sweeper.workloads import adapter
from sweeper.workloads.model import has_linear_attention, load_model
from sweeper.workloads.task import Loss, Task


class CausalLM(Task):
    """Its examples are tokenised once for all cells, before any starts, so it has no `examples` of its own."""

    def __init__(
        self,
        workload: Workload | None = None,
        folder: str | None = None,
        add_adapter: Callable[[Any], Any] | None = None,
    ) -> None:
        """Without a workload, it serves a model that a user has loaded."""
        self.workload, self.folder = workload, folder
        self.add_adapter = partial(adapter.add_adapter, adapter=workload.adapter) if workload else add_adapter
        self.own_loss = False
        self.with_mask = False  # give padded batches the attention mask that other trainers would

    def build(self) -> Any:
        assert self.workload
        model = load_model(self.workload, self.folder, self.device)
        return model.requires_grad_(self.workload.adapter.kind is AdapterKind.full)

    def layers(self, model: Any) -> list[torch.nn.Module]:
        return decoder_layers(model)

    def apply(self, recipe: Recipe) -> None:
        model, setup, proofs = recipe.model, recipe.setup, recipe.proofs
        self.setup, self.device = setup, recipe.device
        self.attention = Attention(model, setup, recipe.stand_ins)
        if has_linear_attention(model) and (setup.packed or setup.kernels.fla):
            proofs.append(recurrent.apply(model, setup, recipe.stand_ins))
        if setup.kernels.liger:
            proofs.append(kernels.apply_liger(model, setup.kernels.liger))
        if setup.precision.fp8:
            proofs.append(fp8.apply(self.layers(model)))
        with recipe.autocast():
            self.head = Head(model, self.device)
        if setup.kernels.patch:
            self._patch(recipe, setup.kernels.patch)
        if self.add_adapter:  # only now: patches expect the bare model
            self.add_adapter(model)
        if setup.fusion.lora is not LoraPath.peft:
            proofs += lora.apply(model, setup, alone=replace(setup.fusion, lora=LoraPath.peft) == Fusion())
        if setup.fuses_loss:
            self.cross_entropy, kind = loss.cross_entropy_for(setup)
            proofs.append(f"loss: the head's gradient is made in the forward pass, with {kind} cross entropy")

    def probe(self, recipe: Recipe) -> None:
        inputs = self.lay_out([Example.all_labelled(np.arange(PROBE_TOKENS))]).inputs
        with self.attention.traceable(recipe.model), lora.finding_siblings(recipe.model, recipe.proofs), recipe.trace:
            recipe.model(**inputs, use_cache=False)
        recipe.proofs.append(self.attention.prove(recipe.trace, bool(self.setup.kernels.patch)))

    def share(self, model: Any, batch: list[Example], step_terms: int, detailed: bool) -> Loss:
        tensors = self.lay_out(batch)
        if self.own_loss:
            # It is called the way that transformers' Trainer calls it.
            options = {"num_items_in_batch": step_terms, "use_cache": False}
            return loss.of_others(lambda inputs: model(**inputs, **options).loss, self.head, tensors, detailed)
        if self.setup.fuses_loss:
            return loss.fused(self.head, tensors, step_terms, self.cross_entropy)
        return loss.chunked(self.head, tensors, step_terms)

    def lay_out(self, examples: list[Example]) -> batching.Batch:
        lengths = [len(example) for example in examples]
        if self.setup.packed:
            batch = batching.pack(examples, self.device)
        else:
            masked = self.with_mask or self.setup.batching.layout is Layout.fixed
            batch, lengths = batching.pad(examples, self.device, masked), [max(lengths)] * len(lengths)
        batch.inputs |= self.attention.keywords
        if self.setup.packed or self.attention.by_bounds:
            batch.inputs[batching.BOUNDS] = batching.Bounds(lengths, self.device)
        if self.attention.by_bounds and self.setup.packed and not self.setup.kernels.patch:  # a patch may read a mask
            batch.inputs["attention_mask"] = batching.placeholder_mask(sum(lengths), self.device)
        return batch

    def real_rows(self, examples: list[Example]) -> NDArray[np.int64]:
        """Where the examples' tokens lie in the flattened batch."""
        if self.setup.packed:
            return np.arange(sum(map(len, examples)))
        return np.flatnonzero(batching.real_tokens(examples))

    def _patch(self, recipe: Recipe, name: str) -> None:
        before = patch.loss_entry_points(recipe.model)
        recipe.apply_patch()
        # The chunked loss would go around a patch to the model's own, and leave it unchecked.
        self.own_loss = patch.loss_entry_points(recipe.model) != before
        if not self.own_loss:
            with recipe.autocast():
                self.head = Head(recipe.model, self.device)
        elif self.setup.fuses_loss:
            raise Unsupported(f"{name} changes the model's loss, which the fused loss would go around")
        else:
            recipe.proofs.append("loss: the patch changed the model's own, so that is used, unchunked")
