"""Removing padding under someone else's step: the backbone runs one packed row, and its outputs are padded again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sweeper.batching.inputs import layout_inputs
from sweeper.batching.late_cache import LateCache, with_cache
from sweeper.batching.layout import BOUNDARY_KEYS, Layout, NotUnderstood, is_per_token
from sweeper.batching.second_pass import OnRead, SecondPass, watched
from sweeper.kernels.gathering import gathered
from sweeper.kernels.host_values import on_host
from sweeper.kernels.varlen import to_device
from sweeper.models import encoders, structure, vision
from sweeper.options.base import Change, Option

UNUSED_KEYS = {"num_items_in_batch", "length", *BOUNDARY_KEYS}  # a backbone is handed them, and needs none of them


class Packing(Enum):
    """Which batches of one call of the model may be packed."""

    none = auto()
    unpadded = auto()  # those without padding, of which packing changes no output
    all = auto()


class Unpadding(Option):
    """Wraps the backbone. It tells the other options each batch's size, packs it, and watches the padding's gradient.

    It acts only inside `handling`. Micro-batches that sweeper has collated itself pass through.
    """

    def __init__(self) -> None:
        self.allowed: Packing | None = None
        self.watches = False
        self.on_read: OnRead | None = None
        self.late_cache: LateCache | None = None  # stands for the one that the script would get by default
        self.layout: Layout | None = None  # of the latest batch, as it was given
        self.packed = False  # whether any batch has been packed
        self.removed = False  # whether padding has been removed since `padding_was_read`
        self.refusal: str | None = None  # why the latest batch that might have been packed was not
        self._readings: list[Tensor] = []  # for each watched output: whether its padding had a gradient

    def install(self, target: Any, change: Change) -> None:
        backbone = structure.backbone(target.model)
        forward = partial(self._forward, target, backbone, backbone.forward)
        backbone.forward = update_wrapper(forward, backbone.forward, updated=())

    @contextmanager
    def handling(
        self,
        allowed: Packing,
        watches: bool = False,
        on_read: OnRead | None = None,
        late_cache: LateCache | None = None,
    ) -> Iterator[None]:
        """The block of one call of the model. With `watches`, `padding_was_read` will cover it.

        `on_read` says what happens if anything reads the outputs at padded positions.
        """
        self.allowed = allowed
        self.watches = watches
        self.on_read = on_read
        self.late_cache = late_cache
        self.layout = self.refusal = None
        try:
            yield
        finally:
            self.allowed = self.on_read = self.late_cache = None

    def padding_was_read(self, was_in_reach: bool = True) -> bool | None:
        """Whether a watched padded position has had a gradient since the last call. None if none was watched.

        Finding out waits for the GPU, which is needless unless the padding `was_in_reach` of the loss.
        """
        readings = self._readings
        self._readings = []
        self.removed = False
        if not readings:
            return None
        return was_in_reach and any(map(bool, readings))

    def _forward(self, target: Any, backbone: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.allowed is None:
            return forward(*args, **kwargs)
        is_training = target.causal_lm and backbone.training and torch.is_grad_enabled()
        if not is_training or kwargs.get("use_cache") is not None:
            return self._handle(target, backbone, forward, args, kwargs)
        # Without a cache, as under transformers' checkpointing: a recomputed layer would fill it twice.
        outputs = self._handle(target, backbone, forward, args, kwargs | {"use_cache": False})
        if self.late_cache is None or not _fills_cache(backbone, kwargs):
            return outputs
        return with_cache(outputs, self.late_cache)

    def _handle(
        self, target: Any, backbone: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
        inputs = {key: value for key, value in inputs.items() if value is not None}
        if target.causal_lm and structure.has_other_towers(target.model):
            inputs = vision.per_token_inputs(inputs)
        may_pack = target.setup.packed and self.allowed is not Packing.none and not _fills_cache(backbone, kwargs)

        self.layout = layout = None
        packed = None
        try:
            if len(args) > 1:
                raise NotUnderstood("the backbone is given several positional inputs")
            if target.setup.packed or target.on_layout or self.watches:
                self.layout = layout = layout_of(inputs)
            if layout and may_pack and (self.allowed is Packing.all or not layout.has_padding):
                packed = _PackedCall(inputs, layout, target)
        except NotUnderstood as why:
            self.refusal = str(why) if may_pack else None

        if target.on_layout and layout and "input_ids" in inputs:
            ids = on_host(inputs["input_ids"]).numpy()
            target.on_layout(*((packed.row, ids.take(packed.sources)) if packed else (layout, ids)))
        if not packed:
            outputs = _as_given(target, forward, *args, **kwargs)
            self._watch(outputs, layout)
            if self.on_read and layout and layout.has_padding:
                return watched(outputs, layout, self.on_read, is_packed=False)
            return outputs

        with target.batch_of(packed.row.size), encoders.without_pooler(backbone):
            outputs = tree_map_only(Tensor, packed.padded_again, forward(**packed.inputs))
        self.packed = True
        self.removed |= packed.layout.has_padding
        self._watch(outputs, layout)
        on_read = self.on_read if packed.layout.has_padding else None
        if on_read and on_read.completes:
            padded = partial(_before_pooling, target, backbone, forward)
            outputs = SecondPass(backbone, padded, inputs, packed.layout, on_read).behind(outputs)
        elif on_read:
            outputs = watched(outputs, packed.layout, on_read, is_packed=True)
        return encoders.pooled(backbone, outputs)

    def _watch(self, outputs: Any, layout: Layout | None) -> None:
        if not (self.watches and layout and layout.has_padding):
            return
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad and is_per_token(output, layout):
                output.register_hook(partial(self._read, layout))

    def _read(self, layout: Layout, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        largest = gradient.reshape(layout.size, -1).abs().amax(1)
        on_padding = largest.index_fill(0, to_device(layout.tokens, gradient.device), 0)
        # After an overflow in fp16 the padding's gradient is NaN, which is not greater than zero.
        self._readings.append((on_padding > 0).any())


class _PackedCall:
    """A backbone's inputs as one row without padding, and the way to give its outputs their padding back."""

    def __init__(self, given: dict[str, Any], layout: Layout, target: Any) -> None:
        if given.get("output_attentions"):
            raise NotUnderstood("the backbone is asked for more than hidden states of tokens")
        if not (target.attends_by_bounds or layout.counts_from_zero):
            raise NotUnderstood("this attention finds the examples by their positions, which do not count from zero")
        if given.keys() & {vision.POSITIONS, vision.FEATURES} and not target.attends_by_bounds:
            raise NotUnderstood("this attention finds the examples by their positions, which have three dimensions")
        given = {
            key: value for key, value in given.items() if key not in {"attention_mask", "position_ids", *UNUSED_KEYS}
        }
        for key, value in given.items():
            per_token = isinstance(value, Tensor) and value.shape[:2] == layout.shape
            if not (per_token or isinstance(value, bool | int | float | str)):
                raise NotUnderstood(f"the backbone's input `{key}` is not one value per token")

        self.layout = layout
        device = given.get("input_ids", given.get("inputs_embeds")).device  # type: ignore[union-attr]
        tokens = _whole_numbers(given) if target.shares_prefixes else None
        embed = target.model.get_input_embeddings()
        if "input_ids" in given and embed._forward_hooks:  # such as NEFTune's, whose noise depends on the padded shape
            given["inputs_embeds"] = embed(given.pop("input_ids"))
        self._arrange(tokens, device)
        if self._shares and "inputs_embeds" in given and not self._has_equal_copies(given["inputs_embeds"]):
            self._arrange(None, device)
        if target.sharing:
            target.sharing.count(len(self.row.tokens), self.row.size)
        self.inputs = tree_map_only(Tensor, self._in_one_row, given) | layout_inputs(self.row, target, device)

    def padded_again(self, output: Tensor) -> Tensor:
        """Hidden states come as (1, tokens, ...), and router logits as (tokens, ...).

        The padding gets a real token's values. At zero, a loss that squares them would have no gradient to show for it.
        """
        if not is_per_token(output, self.row):
            return output
        batched = output.shape[:2] == self.row.shape
        rows = output[0] if batched else output
        filler = rows.detach()[-1].expand(self.layout.size, *rows.shape[1:])
        rows = gathered(rows, self._nodes.to(output.device)) if self._shares else rows
        padded = filler.contiguous().index_copy(0, self._places.to(output.device), rows)
        return padded.unflatten(0, self.layout.shape) if batched else padded

    def _arrange(self, tokens: NDArray[Any] | None, device: torch.device) -> None:
        self.row, places = self.layout.without_padding(tokens)
        self.sources = self.row.fill([places])[0]  # for each token of the row: an index at which the batch has it
        self._shares = self.row.size < len(places)
        self._places = self._sources = to_device(places, device)
        if self._shares:
            self._sources = to_device(self.sources, device)
            self._nodes = to_device(self.row.tokens, device)

    def _has_equal_copies(self, value: Tensor) -> bool:
        flat = value.detach().flatten(0, 1)
        return torch.equal(flat[self._places], flat[self._sources[self._nodes]])

    def _in_one_row(self, value: Tensor) -> Tensor:
        return value.flatten(0, 1)[self._sources.to(value.device)][None]


def _as_given(target: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), torch.ones(1))
    with target.batch_of(max(1, first.shape[:2].numel())):
        return forward(*args, **kwargs)


def _before_pooling(target: Any, backbone: Any, forward: Callable[..., Any], /, **inputs: Any) -> Any:
    with encoders.without_pooler(backbone):
        return _as_given(target, forward, **inputs)


def _whole_numbers(inputs: dict[str, Any]) -> NDArray[Any] | None:
    """Each token's inputs as one row. None if some are floats, each of which may need a gradient of its own."""
    tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
    if any(tensor.is_floating_point() for tensor in tensors):
        return None
    return np.column_stack([on_host(tensor).flatten(0, 1).numpy() for tensor in tensors])


def layout_of(inputs: dict[str, Any]) -> Layout:
    main = inputs.get("input_ids", inputs.get("inputs_embeds"))
    if not isinstance(main, Tensor) or main.ndim < 2:
        raise NotUnderstood("the backbone is given no tokens")
    return Layout.read(main, inputs.get("attention_mask"), inputs.get("position_ids"))


def _fills_cache(backbone: Any, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("use_cache") is None:
        return bool(getattr(backbone.config, "use_cache", False))
    return bool(kwargs["use_cache"])
