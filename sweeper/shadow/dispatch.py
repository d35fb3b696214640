"""Sending the calls that a training step makes of the user's model to its shadow."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32, send_to_device
from torch import Tensor

from sweeper.batching import late_cache
from sweeper.batching.examples import has_labels_on_padding
from sweeper.batching.late_cache import LateCache
from sweeper.batching.layout import NotUnderstood
from sweeper.batching.merging import Merging
from sweeper.batching.second_pass import OnRead
from sweeper.batching.shortening import short_inputs
from sweeper.batching.unpadding import Packing
from sweeper.kernels.generators import Generators
from sweeper.models import pending
from sweeper.models.dropout import has_dropout
from sweeper.models.own_loss import LazyLogits
from sweeper.models.structure import checkpoints_itself
from sweeper.options.compile import graph_count
from sweeper.options.precision import Dtype
from sweeper.runtime import ranks
from sweeper.shadow import calls, install
from sweeper.shadow.check import Findings
from sweeper.shadow.detaching import DetachWatch
from sweeper.shadow.live import Live
from sweeper.shadow.recovery import recovering
from sweeper.shadow.rerunning import Reruns, as_written
from sweeper.shadow.shadow import Shadow
from sweeper.shadow.stand_in import StandIn

LABELS_ON_PADDING = "tokens under a zero in the mask have labels"
READS_PADDING = "the loss may read the outputs at padded positions, which packing does not compute"
MOST_REPLAYED = 1024  # passes without gradients, any of which the script may repeat with the same random numbers


class Padding(Enum):
    """What is known of whether the loss reads the model's outputs at padded positions."""

    unknown = auto()
    unread = auto()
    read = auto()


class Dispatcher:
    """Takes the place of the model's `forward`, and only inside `dispatching`."""

    _stand_in: StandIn

    def __init__(self, shadow: Shadow, recovers: bool) -> None:
        """With `recovers`, a forward pass that fails under the setup is run again under a safer one."""
        self.shadow = shadow
        self.recovers = recovers
        self.padding = Padding.unknown
        self.trusts_loss = False  # it is a library's, which reads no padding unless that has labels
        self.can_run_again = False  # the loop can repeat a micro-batch whose loss turns out to have read the padding
        self.completes_padding = False  # it cannot, and so padded positions are computed if the script reads them
        self.reruns: Reruns | None = None  # in a loop that may come to take a double backward pass
        self.calls = 0
        self._replayed_draws: deque[list[bytes]] = deque(maxlen=MOST_REPLAYED)
        self.may_merge = False  # the loop's micro-batches, which nothing but a library's code comes between
        self._merged: tuple[Sequence[Any], int] = (), 0  # the batches that are computed together, and the present one
        self._mergings: set[Merging] = set()  # of each shadow that has taken part in them
        self._gave_values = False  # whether a call has returned more than a loss and logits that are not computed
        self._place = 0  # of the next call in its micro-batch
        self._detaching = DetachWatch()
        self._follows_padding = True  # through the loss, whose operations have so far provably kept it apart
        self._has_taken_loss = False  # only then is it known whether the loss is compiled
        self._as_written: str | None = None  # why the latest call did not go to the shadow
        self._reads_cache = False  # the script does, that of a training pass
        self.has_run = False
        self.has_packed = False
        self.has_merged = False
        self._keeps_padding: str | None = None  # why a batch has

    @property
    def left_out(self) -> dict[str, str]:
        """What the calls so far have had to do without, besides the shadow's own list."""
        if self._as_written and not self.has_run:
            return dict.fromkeys(self.shadow.groups, self._as_written)
        if self._packs and self.padding is Padding.read:
            return {"batching": READS_PADDING}
        if self._packs and self._keeps_padding and not self.has_packed:
            return {"batching": self._keeps_padding}
        return {}

    @property
    def is_watching(self) -> bool:
        """Whether the next micro-batch may lose its padding before it is known that its loss does not read it."""
        if not self._packs or self.padding is Padding.read:
            return False
        return self.trusts_loss or (self.padding is Padding.unread and (self.can_run_again or self.completes_padding))

    @contextmanager
    def dispatching(self, batches: Sequence[Any] = (), index: int = 0) -> Iterator[None]:
        """The block of one micro-batch of the script's own step. It may be one of `batches`, which are merged."""
        self._merged = batches, index
        self._place = 0
        may_misread = self._packs and not self.trusts_loss and self.padding is not Padding.read
        # The shadow keeps its history until the last batch, since the first one's pass may yet be recomputed.
        with self.shadow.active(is_whole=self._is_last_batch), self._detaching.watching(may_misread):
            self._stand_in = StandIn(self.shadow.model, self._call)
            try:
                yield
            finally:
                self._stand_in.remove()
            pending.fill_all()  # logits that the script has kept, and may read after the update

    @contextmanager
    def dispatching_one_call(self) -> Iterator[None]:
        """The block of a call in a loop that the script owns."""
        with self.shadow.active(is_whole=False):
            self._stand_in = StandIn(self.shadow.model, self._call)
            try:
                yield
            finally:
                self._stand_in.remove()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A block inside `dispatching` in which the model has its own `forward`, and so can be copied."""
        self._stand_in.remove()
        try:
            with self._detaching.watching(False):
                yield
        finally:
            self._stand_in = StandIn(self.shadow.model, self._call)

    def must_draw_as_written(self) -> bool:
        """Whether the present call may be one of a pair with the same dropout masks, as in caching gradients.

        The first has no gradients, and the second begins from the same state of the generators.
        """
        model = self.shadow.model
        with_gradients = torch.is_grad_enabled()
        if not (model.training and self._has_dropout) or (with_gradients and not self._replayed_draws):
            return False
        state = Generators(install.device_of(model)).of_torch
        if not with_gradients:
            self._replayed_draws.append(state)
        return state in self._replayed_draws

    @cached_property
    def _has_dropout(self) -> bool:
        return has_dropout(self.shadow.model)

    def finish_merging(self) -> bool:
        """Call after the last of the merged batches. Returns whether all their gradients have reached the weights."""
        self._merged = (), 0
        mergings = self._mergings
        self._mergings = set()
        return all([merging.finish() for merging in mergings])  # noqa: C419

    def lost_padding_was_read(self) -> bool:
        """Call after a micro-batch's backward pass. Returns whether its loss has read padding that was not computed."""
        detached = self._detaching.seen
        self._detaching.seen = False
        was_followed = self._has_taken_loss
        self._has_taken_loss = True
        if not self.shadow.live:
            return False
        unpadding = self.shadow.live.unpadding
        removed = unpadding.removed
        own_loss = self.shadow.live.applied.own_loss
        has_only_loss = self.trusts_loss and own_loss and not (own_loss.logits_are_read or self._gave_values)
        was_read = unpadding.padding_was_read(was_in_reach=not has_only_loss)
        if was_read is False and detached:  # the padding shows in the outputs, and has had no gradient
            if not self._follows_padding:
                was_read = True
            elif not was_followed:  # it has kept its padding, and the next micro-batch will tell
                was_read = None
        if was_read is not None and self.padding is not Padding.read:
            self.padding = Padding.read if was_read else Padding.unread
        return bool(was_read) and removed

    def note_as_written(self, why: str) -> None:
        """Record that some training has not gone through the shadow."""
        self._as_written = why
        if self.has_run and not self.shadow.stopped:
            self.shadow.terms.say(f"Some of the training runs as the script wrote it: {why}.")

    @property
    def _packs(self) -> bool:
        return self.shadow.setup.packed and "batching" in self.shadow.groups

    @property
    def _is_last_batch(self) -> bool:
        batches, index = self._merged
        return index + 1 >= len(batches)

    @property
    def merges(self) -> bool:
        return self.may_merge and self._packs and "budget" in self.shadow.groups

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        forward = partial(self._forward, args, kwargs)
        try:
            with self.suspended():
                if self.recovers:
                    generators = Generators(install.device_of(self.shadow.model))
                    outputs = recovering([self.shadow], forward, generators.restore, "A forward pass")
                else:
                    outputs = forward()
                if self._is_last_batch:  # before its own backward pass, with which DDP averages the gradients
                    for merging in self._mergings:
                        merging.deliver(self._place)
                return outputs
        finally:
            self._place += 1

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shadow = self.shadow
        is_generating = any(kwargs.get(name) is not None for name in late_cache.NAMES)
        if is_generating or self._reads_cache or self.must_draw_as_written():
            return shadow.model.forward(*args, **kwargs)
        shadow.refresh()
        try:
            inputs = calls.by_name(shadow.model, args, kwargs)
        except NotUnderstood as why:
            return self._run_as_written(Findings(failure=str(why)), args, kwargs)
        may_pack = self._packs and not has_labels_on_padding(inputs)
        found = self._verdict(inputs, may_pack)
        live = shadow.live
        if found.failure or not live:
            return self._run_as_written(found, args, kwargs)

        shadow.used = self.has_run = True
        packing = self._packing(found) if may_pack else Packing.none
        watches = may_pack and found.shows_padding and self.padding is not Padding.read
        merging = live.applied.merging if packing is Packing.all and self._can_merge(inputs) else None
        on_read = self._on_read(live) if watches and torch.is_grad_enabled() else None
        cache = None if merging else self._late_cache(args, kwargs)
        if merging:
            self._mergings.add(merging)
            self.has_merged = True
        replays = live.applied.whole_replays
        with (
            live.applied.autocast(),
            live.unpadding.handling(packing, watches, on_read, cache),
            nullcontext() if shadow.in_place else calls.fusing(live.applied, inputs),
            merging.among(*self._merged, self._place, live.mirror.present_state()) if merging else nullcontext(),
        ):
            if self.reruns:
                outputs = self.reruns.recording(live.root.forward, args, kwargs)
            else:
                outputs = live.root.forward(*args, **kwargs)
        tensors = [tensor for _, tensor in calls.tensors_in(outputs, "")]
        if live.applied.whole_replays > replays and live.root is live.applied.model:
            live.mirror.note_replay()
        else:
            live.mirror.push()
            live.mirror.pin(tensors)
        self._gave_values |= any(each.numel() > 1 and not isinstance(each, LazyLogits) for each in tensors)
        self._note_packing(live.unpadding.refusal if may_pack else LABELS_ON_PADDING)
        is_upcast = shadow.terms.autocast and shadow.terms.upcasts_outputs
        gives_fp32 = is_upcast or live.plan.script_precision.dtype is Dtype.fp32
        is_narrow = live.applied.setup.precision.dtype is not Dtype.fp32
        return convert_to_fp32(outputs) if gives_fp32 and is_narrow else outputs

    def _late_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LateCache | None:
        """None for a library's step, which reads no cache, and where the call or checkpointing has decided on one."""
        model = install.unwrapped(self.shadow.model)
        has_chosen = kwargs.get("use_cache") is not None
        if self.trusts_loss or has_chosen or not install.reads_tokens(model) or checkpoints_itself(model):
            return None
        again = as_written(self.shadow.model, args, kwargs)

        def compute() -> Any:
            self._reads_cache = True
            self.note_as_written("it reads the keys and values that a training pass returns")
            return again()

        return LateCache(compute)

    def _on_read(self, live: Live) -> OnRead | None:
        """None if the outputs get no gaps. A library's loss needs none, and a compiled one cannot trace them."""
        if self.trusts_loss or self.shadow.in_place or graph_count():
            self._stop_following()
        if not (self.completes_padding or (self._follows_padding and self._has_taken_loss)):
            return None
        state = live.mirror.present_state()

        @contextmanager
        def as_in_call() -> Iterator[None]:
            with self.shadow.active(is_whole=False), state():
                yield

        notify = self._keep_padding if self.completes_padding else self._stop_following
        return OnRead(notify, as_in_call, live.mirror.pin, self.completes_padding)

    def _stop_following(self) -> None:
        """From here on only the gradient tells, and any value that leaves the graph may be of the padding."""
        self._follows_padding = False

    def _keep_padding(self) -> None:
        if self.padding is Padding.unread:
            self.shadow.terms.say("The script has begun to read outputs at padded positions, so the padding now stays.")
        self.padding = Padding.read

    def _run_as_written(self, found: Findings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shadow = self.shadow
        if shadow.in_place and shadow.live:
            shadow.release()
        if found.failure and not found.inconclusive:
            self.note_as_written(found.failure)
        return shadow.model.forward(*args, **kwargs)

    def _verdict(self, inputs: dict[str, Any], may_pack: bool) -> Findings:
        shadow = self.shadow
        merges = may_pack and self._can_merge(inputs)
        kind = (may_pack, merges, *calls.signature(inputs, may_pack and not merges))
        if may_pack:
            kind += (calls.pads_with_own_token(install.unwrapped(shadow.model), inputs),)
        found = shadow.verdict(kind)
        if not shadow.in_place:
            return found or self._admit(kind, inputs, _longest(inputs), may_pack)
        # Every rank takes part in each gather of a weight, so all check every rank's call, on that rank's inputs.
        own = None
        if not found:
            own = kind, send_to_device(short_inputs(inputs, calls.MOST_TOKENS), "cpu"), _longest(inputs), may_pack
        for call in filter(None, ranks.gather(own)):
            checked = shadow.verdict(call[0]) or self._admit(*call)
            found = checked if call[0] == kind else found
        assert found
        failures = ranks.gather(found if found.failure else None)
        return next(filter(None, failures), found)

    def _admit(self, kind: object, inputs: dict[str, Any], longest: int, may_pack: bool) -> Findings:
        packing = Packing.all if may_pack else Packing.none
        trial = calls.CallTrial(
            inputs, packing, fuses_loss=not self.shadow.in_place, merges=may_pack and self._can_merge(inputs)
        )
        found = self.shadow.admit(kind, trial, longest)
        if found.cannot_run and not (trial.merges or self.shadow.in_place):  # it may be written for one size of batch
            return self.shadow.admit(kind, replace(trial, is_whole=True), longest)
        return found

    def _can_merge(self, inputs: dict[str, Any]) -> bool:
        ids = inputs.get("input_ids")
        mask = inputs.get("attention_mask")
        has_rows = isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.shape == mask.shape and ids.ndim == 2
        return self.merges and has_rows

    def _packing(self, found: Findings) -> Packing:
        if not found.removed_padding:
            return Packing.unpadded
        if not found.shows_padding or (self.is_watching and torch.is_grad_enabled()):
            return Packing.all
        return Packing.unpadded

    def _note_packing(self, refusal: str | None) -> None:
        if not (self._packs and self.shadow.live):
            return
        self.has_packed |= self.shadow.live.unpadding.packed
        self._keeps_padding = refusal or self._keeps_padding
        if refusal and self.has_packed:
            self.shadow.terms.say(f"A batch keeps its padding: {refusal}.")


def _longest(inputs: dict[str, Any]) -> int:
    ids = inputs.get("input_ids")
    return ids.shape[-1] if isinstance(ids, Tensor) else 1
