"""Model options under someone else's step: the backbone drops the padding, runs one packed row, and pads it again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sweeper.errors import BadInput
from sweeper.integrations.batches import BOUNDARY_KEYS, NotUnderstood, sequences_in
from sweeper.kernels.varlen import BOUNDS, Bounds, placeholder_mask, to_device
from sweeper.models import structure
from sweeper.models.traversal import foreign_hooks
from sweeper.options.base import Change, Option

UNUSED_KEYS = {"num_items_in_batch", "length", *BOUNDARY_KEYS}  # a backbone is handed them, and needs none of them


@dataclass
class Backbone(Option):
    """Tells the options each batch's size, and in a packed setup removes its padding."""

    report: Callable[[str], None]  # is told why a batch keeps its padding
    keep_padding: bool = False  # the trainer sets it for a batch whose loss reads the padding

    def install(self, target: Any, change: Change) -> None:
        backbone = structure.backbone(target.model)
        forward = partial(self._forward, target, backbone, foreign_hooks(backbone), backbone.forward)
        backbone.forward = update_wrapper(forward, backbone.forward, updated=())

    def _forward(self, target: Any, backbone: Any, hooks: set[int], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if BOUNDS in kwargs:  # one of our own micro-batches
            return forward(*args, **kwargs)
        if target.causal_lm and backbone.training and torch.is_grad_enabled() and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False  # as transformers' checkpointing does: a recomputed layer would fill it twice
        caching = kwargs.get("use_cache") is not False and target.causal_lm
        caching = caching and (kwargs.get("use_cache") or getattr(backbone.config, "use_cache", False))
        if target.setup.packed and not (caching or self.keep_padding) and len(args) <= 1:
            try:
                if not foreign_hooks(backbone) <= hooks:
                    raise NotUnderstood("the model has gained a hook, which may depend on a batch's shape")
                inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
                packed, unpack = _pack({key: value for key, value in inputs.items() if value is not None}, target)
            except NotUnderstood as why:
                self.report(str(why))
            else:
                with target.batch_of(sum(packed[BOUNDS].lengths)):
                    return tree_map_only(Tensor, unpack, forward(**packed))
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), torch.ones(1))
        with target.batch_of(max(1, first.shape[:2].numel())):
            return forward(*args, **kwargs)


def _pack(inputs: dict[str, Any], target: Any) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
    """The inputs as one row without padding, and the function that gives an output its padding back."""
    main = inputs.get("input_ids", inputs.get("inputs_embeds"))
    if main is None or inputs.get("output_attentions"):
        raise NotUnderstood("the backbone is asked for more than hidden states of tokens")
    shape, device = main.shape[:2], main.device
    sequences, positions = sequences_in(shape, inputs.pop("attention_mask", None), inputs.pop("position_ids", None))
    if not target.attends_by_bounds and any((positions[each] != np.arange(len(each))).any() for each in sequences):
        raise NotUnderstood("this attention finds the examples by their positions, which do not count from zero")
    sequences.sort(key=len, reverse=True)  # cuDNN takes the leading ones
    kept = to_device(order := np.concatenate(sequences), device)

    embed = target.model.get_input_embeddings()
    if "input_ids" in inputs and embed._forward_hooks:  # such as NEFTune's, whose noise depends on the padded shape
        inputs["inputs_embeds"] = embed(inputs.pop("input_ids"))
    packed = {"position_ids": to_device(positions[order][None], device), **target.keywords}
    for key in inputs.keys() - UNUSED_KEYS:
        if isinstance(value := inputs[key], Tensor) and value.shape[:2] == shape:
            packed[key] = value.flatten(0, 1)[kept.to(value.device)][None]
        elif isinstance(value, bool | int | float | str):
            packed[key] = value
        else:
            raise NotUnderstood(f"the backbone's input `{key}` is not one value per token")
    packed[BOUNDS] = Bounds(list(map(len, sequences)), device)
    if target.attends_by_bounds and not target.setup.kernels.patch:
        packed["attention_mask"] = placeholder_mask(len(order), device)
    return packed, partial(_unpack, kept, shape)


def _unpack(kept: Tensor, shape: torch.Size, output: Tensor) -> Tensor:
    """Hidden states come as (1, tokens, ...), and router logits as (tokens, ...). The padding's are zeros."""
    batched = output.shape[:2] == (1, len(kept))
    if not batched and output.shape[:1] != (len(kept),):
        return output
    rows, kept = output[0] if batched else output, kept.to(output.device)
    padded = rows.new_zeros((shape.numel(), *rows.shape[1:])).index_copy(0, kept, rows)
    if padded.requires_grad and len(kept) < len(padded):
        padded.register_hook(partial(_require_unread_padding, kept))
    return padded.unflatten(0, shape) if batched else padded


def _require_unread_padding(kept: Tensor, gradient: Tensor) -> None:
    # After an overflow in fp16 the padding's gradient is NaN, which is not greater than zero.
    if (gradient.flatten(1).abs().amax(1).index_fill(0, kept, 0) > 0).any():
        raise BadInput("the loss reads the outputs at padded positions, which batching=packed does not compute")
