"""The built-in workload: a transformers causal language model, with the options that only such a model takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.errors import Unsupported
from sweeper.records.config import Fusion, LoraPath
from sweeper.records.examples import Example
from sweeper.setups import batching, fp8, kernels, lora, loss, patch, recurrent
from sweeper.setups.attention import ATTEND, Attention
from sweeper.setups.head import Head
from sweeper.setups.layers import decoder_layers
from sweeper.setups.recipe import Recipe
from sweeper.setups.trace import PROBE_TOKENS, Trace
from sweeper.setups.widening import as_stored
from sweeper.workloads.task import Loss, Task


class CausalLM(Task):
    def __init__(self, add_adapter: Callable[[Any], None] | None = None) -> None:
        """`add_adapter` runs midway: kernels and patches expect the bare model."""
        self.add_adapter = add_adapter
        self.own_loss = False
        self.with_mask = False  # give padded batches the attention mask that other trainers would

    def layers(self, model: Any) -> list[torch.nn.Module]:
        return decoder_layers(model)

    def apply(self, recipe: Recipe) -> None:
        model, setup, proofs = recipe.model, recipe.setup, recipe.proofs
        self.setup, self.device = setup, recipe.device
        self.attention = Attention(model, setup, recipe.stand_ins)
        linear = "linear_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ())
        if linear and (setup.packed or setup.kernels.fla):
            proofs.append(recurrent.apply(model, setup, recipe.stand_ins))
        if setup.kernels.liger:
            proofs.append(kernels.apply_liger(model, setup.kernels.liger))
        if setup.precision.fp8:
            proofs.append(fp8.apply(self.layers(model)))
        with recipe.autocast():
            self.head = Head(model, self.device)
        if setup.kernels.patch:
            self._patch(recipe, setup.kernels.patch)
        if self.add_adapter:
            self.add_adapter(model)
        if setup.fusion.lora is not LoraPath.peft:
            proofs += lora.apply(model, setup, alone=replace(setup.fusion, lora=LoraPath.peft) == Fusion())
        if setup.fuses_loss:
            self.cross_entropy, kind = loss.cross_entropy_for(setup)
            proofs.append(f"loss: the head's gradient is made in the forward pass, with {kind} cross entropy")

    def probe(self, recipe: Recipe) -> None:
        example = Example(np.arange(PROBE_TOKENS), np.arange(PROBE_TOKENS) > 0)
        with Trace() as trace:
            recipe.model(**self.lay_out([example]).inputs, use_cache=False)
        recipe.prove_precision(trace)
        recipe.proofs.append(self.attention.prove(trace, bool(self.setup.kernels.patch)))

    def share(self, model: Any, examples: list[Example], step_terms: int, detailed: bool) -> Loss:
        batch = self.lay_out(examples)
        if self.own_loss:
            return loss.models_own(self.head, batch, step_terms, detailed)
        if self.setup.fuses_loss:
            return loss.fused(self.head, batch, step_terms, self.cross_entropy)
        return loss.chunked(self.head, batch, step_terms)

    def lay_out(self, examples: list[Example]) -> batching.Batch:
        lengths = [len(example) for example in examples]
        if self.setup.packed:
            batch = batching.pack(examples, self.device)
        else:
            batch, lengths = batching.pad(examples, self.device, self.with_mask), [max(lengths)] * len(lengths)
        if self.setup.packed or self.attention.by_bounds:
            batch.inputs[batching.BOUNDS] = batching.Bounds(lengths, self.device)
        if self.attention.by_bounds:
            batch.inputs[ATTEND] = self.attention
            # Without this, transformers builds a mask of tokens x tokens, which only a patch could need.
            if self.setup.packed and not self.setup.kernels.patch:
                batch.inputs["attention_mask"] = torch.ones_like(batch.inputs["input_ids"])
        return batch

    def real_rows(self, examples: list[Example]) -> NDArray[np.int64]:
        """Where the examples' tokens lie in the flattened batch."""
        if self.setup.packed:
            return np.arange(sum(map(len, examples)))
        return np.flatnonzero(batching.real_tokens(examples))

    def _patch(self, recipe: Recipe, name: str) -> None:
        before = patch.loss_entry_points(recipe.model)
        with as_stored(recipe.model):
            recipe.proofs.append(patch.apply(recipe.model, name))
        # The chunked loss would go around a patch to the model's own, and leave it unchecked.
        self.own_loss = patch.loss_entry_points(recipe.model) != before
        if not self.own_loss:
            with recipe.autocast():
                self.head = Head(recipe.model, self.device)
        elif self.setup.fuses_loss:
            raise Unsupported(f"{name} changes the model's loss, which the fused loss would go around")
        else:
            recipe.proofs.append("loss: the patch changed the model's own, so that is used, unchunked")
