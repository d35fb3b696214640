"""The shadows of a script's models, and which of its calls go to them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sweeper.errors import is_out_of_memory
from sweeper.loops import eight_bit
from sweeper.loops.sizes import for_sizing
from sweeper.loops.watched import optimizers
from sweeper.loops.watched.discovery import MOST_CALLS, Call, ambient_autocast, differentiates_inputs, why_transformed
from sweeper.loops.watched.layouts import in_layouts
from sweeper.loops.watched.models import Entry, Model
from sweeper.loops.watched.watcher import BackwardRequest
from sweeper.models import pending
from sweeper.models.traversal import hooks_gradients, optimized_weights, parameters_of
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.compile import graph_count
from sweeper.options.generation import NOTHING_GENERATES
from sweeper.options.precision import Dtype
from sweeper.options.setup import Setup
from sweeper.options.target import noop
from sweeper.runtime import ranks
from sweeper.shadow import install
from sweeper.shadow.check import release_memory
from sweeper.shadow.copying import uncompiled
from sweeper.shadow.dispatch import READS_PADDING, Dispatcher, Padding
from sweeper.shadow.rerunning import DoubleBackward, Reruns
from sweeper.shadow.room import fits_at_peak
from sweeper.shadow.shadow import Shadow, Terms

OWN_LOOP = "the script forms its own batches"
NOT_OF_TEXT = "it is for a transformers model that reads token ids"
NO_OWN_LOSS = "the loss is not that of a causal language model of transformers"
NOT_FUSABLE = "the optimizer is not torch's Adam, AdamW or SGD, or the script has chosen how it runs"
LATE_SECOND_ORDER = "it has begun to take a double backward pass"
UNSEEN_READ = (
    "One step had a wrong loss: code that bypasses torch's operators has begun to read outputs at padded "
    "positions. The padding now stays."
)


class WatchedSteps:
    cause: str | None = OWN_LOOP

    def __init__(
        self,
        models: list[Model],
        terms: Terms,
        own_work: Callable[[], AbstractContextManager[None]],
        recovers: bool,
        limit_gb: float | None = None,
    ) -> None:
        """`own_work` is the block of our passes, which are not the script's."""
        self.models = models
        self.is_on = True  # otherwise the script runs as it is written
        self.is_idle = False  # it does, and nothing is noted of its calls either
        self.batches: list[Any] = []  # of the main model, in the present step, as far as they show their sizes
        self.has_evaluated = False  # in the present step
        self._own_work = own_work
        self._device = install.device_of(models[0].core)
        self._limit_gb = limit_gb
        self._is_inside = False  # one of the models' calls
        self._finish_update: Callable[[], None] = noop
        self._updating: Any = None  # the optimizer whose step has begun
        self._fusable: dict[int, bool] = {}
        self._is_fused = False  # an optimizer is, by the script itself or by joining its launches
        self._joining = eight_bit.Joining()
        self.shadows = [Shadow(model.core, self._terms_of(model, terms)) for model in models]
        self.shadow = self.shadows[0]
        self.dispatchers = [Dispatcher(shadow, recovers and not shadow.in_place) for shadow in self.shadows]
        self._reruns = [Reruns(shadow.model) for shadow in self.shadows]
        for dispatcher, reruns in zip(self.dispatchers, self._reruns, strict=True):
            dispatcher.completes_padding = True
            dispatcher.reruns = reruns
            if not _can_complete_padding(dispatcher.shadow):
                dispatcher.padding = Padding.read  # any later loss may, and its pass could not be run again
        self._exclude()
        self._entries = [Entry(model.entry, partial(self._call, index)) for index, model in enumerate(models)]

    @property
    def left_out(self) -> dict[str, str]:
        found = {"budget": OWN_LOOP} | self._left_out_of_calls | self.shadow.left_out
        fusion = self.shadow.setup.fusion
        own_loss = self.shadow.live and self.shadow.live.applied.own_loss
        if fusion.loss and not (own_loss and own_loss.has_fused and not own_loss.logits_are_read):
            why = "the script reads the logits" if own_loss else NO_OWN_LOSS
            found.setdefault("fusion", f"{why} (the fused loss only)")
        if fusion.optimizer and self._fusable and not any(self._fusable.values()) and not self._is_fused:
            has_more = replace(fusion, optimizer=False).active
            found.setdefault("fusion", f"{NOT_FUSABLE} (the fused optimizer only)" if has_more else NOT_FUSABLE)
        return found

    @property
    def failed(self) -> dict[str, str]:
        return self.shadow.failed | self._left_out_of_calls

    @property
    def has_used_shadow(self) -> bool:
        return bool(self.shadow.live) and self.dispatchers[0].has_run

    @property
    def awaits_check(self) -> bool:
        return not (self._left_out_of_calls or self.shadow.stopped)

    @property
    def extra_bytes(self) -> int:
        return sum(shadow.live.extra_bytes for shadow in self.shadows if shadow.live)

    @property
    def _left_out_of_calls(self) -> dict[str, str]:
        """A batch is still packed if no output shows its padding."""
        found = self.dispatchers[0].left_out
        return {} if found == {"batching": READS_PADDING} and not self.shadow.shows_padding else found

    def switch(self, setup: Setup, on_trial: bool = False) -> None:
        self.is_on = True
        for model, shadow in zip(self.models, self.shadows, strict=True):
            shadow.switch(self._form_for(model, setup), on_trial)
        self._exclude()

    def pause(self) -> None:
        self.is_on = False
        if any(ranks.gather(self.extra_bytes)):
            self.release()

    def rest(self) -> None:
        """Cost the script nothing until `is_idle` is cleared. Its step may take only a few milliseconds."""
        pending.fill_all()
        self.is_on = False
        self.is_idle = True

    def release(self) -> None:
        for shadow in self.shadows:
            shadow.release()

    def stop(self, why: str) -> None:
        self.shadow.terms.say(f"From here on the script runs as it is written, since {why}.")
        self.is_on = False
        for shadow in self.shadows:
            shadow.stop(why)

    def close(self) -> None:
        self._finish_update()
        for entry in self._entries:
            entry.remove()
        for shadow in self.shadows:
            shadow.end_trial()
            shadow.release()

    def backward(self, request: BackwardRequest) -> Any:
        with ExitStack() as stack:
            for shadow in self.shadows:
                stack.enter_context(shadow.active(is_whole=False))
            result = self._double_backward(request) if request.is_second_order else request.take()
        if self._updating:  # this was its closure
            self._keep_weights(self._updating)
        return result

    def before_update(self, optimizer: Any) -> None:
        self._updating = optimizer
        self._keep_weights(optimizer)
        self._finish_update()  # of a step that has failed
        self._finish_update = noop
        if id(optimizer) not in self._fusable:
            self._fusable[id(optimizer)] = optimizers.can_fuse(optimizer)
            self._is_fused |= any(group.get("fused") for group in optimizer.param_groups)
        if not (self.is_on and self.shadow.setup.fusion.optimizer and "fusion" in self.shadow.groups):
            return
        if self._fusable[id(optimizer)]:
            self._finish_update = optimizers.fuse(optimizer)
        elif eight_bit.can_join(optimizer):
            stepping = ExitStack()
            stepping.enter_context(self._joining.during_step(optimizer))
            self._finish_update = stepping.close
            self._is_fused = True

    def after_update(self) -> None:
        self._updating = None
        self._finish_update()
        self._finish_update = noop

    def end_step(self) -> tuple[list[Any], bool]:
        """Returns the main model's batches in that step, and whether the script has evaluated meanwhile."""
        pending.end_step()
        for reruns in self._reruns:
            reruns.end_step()
        for dispatcher in self.dispatchers:
            shadow = dispatcher.shadow
            if shadow.live:
                shadow.live.mirror.end_micro_batch()
            was_completed = dispatcher.padding is Padding.read
            if dispatcher.lost_padding_was_read() and not was_completed:
                shadow.terms.say(UNSEEN_READ)
        ended = self.batches, self.has_evaluated
        self.batches = []
        self.has_evaluated = False
        return ended

    def _double_backward(self, request: BackwardRequest) -> Any:
        if torch._C._functorch.peek_interpreter_stack() is not None:  # its graph has only calls that ran as written
            return request.take()
        if not (self.is_on or any(each.has_calls for each in self._reruns)):
            return request.take()
        double = DoubleBackward(request.roots, request.targets)
        if not double.outputs:
            return request.take()
        self._is_inside = True
        try:
            result = double.take(request.take_from, request.roots, request.upstreams)
        finally:
            self._is_inside = False
        self.stop(LATE_SECOND_ORDER)
        return result

    def _keep_weights(self, optimizer: Any) -> None:
        """The script may read this step's outputs after the update, as to log an accuracy."""
        if not pending.are_waiting():
            return
        with self._own_work():
            pending.before_update(optimized_weights(optimizer), partial(fits_at_peak, self._device, self._limit_gb))

    def _call(self, index: int, own: Callable[..., Any], call: Call) -> Any:
        model = self.models[index]
        dispatcher = self.dispatchers[index]
        args, kwargs = call
        if self.is_idle or self._is_inside or torch._C._current_graph_task_id() != -1:
            return own(*args, **kwargs)
        with self._own_work(), ExitStack() as stack:
            stack.callback(setattr, self, "_is_inside", False)
            self._is_inside = True
            if model.trains and not (torch.is_grad_enabled() and model.entry.training == model.is_training):
                self.has_evaluated |= not model.entry.training
                if model.entry.training:
                    dispatcher.must_draw_as_written()
                return self._evaluate(own, call)
            if not index and len(self.batches) < MOST_CALLS:
                self.batches.append(for_sizing(model.inputs_of(call)))
            if not self.is_on or ambient_autocast() != model.ambient or differentiates_inputs(args, kwargs):
                return own(*args, **kwargs)
            why = why_transformed()
            if why:
                dispatcher.note_as_written(why)
                return own(*args, **kwargs)
            with dispatcher.dispatching_one_call():
                return in_layouts(uncompiled(model.entry)._call_impl(*args, **kwargs), model.layouts)

    def _evaluate(self, own: Callable[..., Any], call: Call) -> Any:
        """It gets the setup's memory back if it runs out without it."""
        args, kwargs = call
        if not self.shadow.live or self.shadow.in_place:
            return own(*args, **kwargs)
        try:
            return own(*args, **kwargs)
        except Exception as error:
            if not (is_out_of_memory(error) and self.extra_bytes):
                raise
        self.release()
        release_memory()
        return own(*args, **kwargs)

    def _terms_of(self, model: Model, terms: Terms) -> Terms:
        upcasts = model.has_accelerates_autocast and model.core is uncompiled(model.entry)
        setup = self._form_for(model, terms.setup)
        return replace(terms, setup=setup, autocast=model.autocast, upcasts_outputs=upcasts)

    def _form_for(self, model: Model, setup: Setup) -> Setup:
        """A setup is chosen for the main model. Another takes the parts that it has a use for."""
        if model is self.models[0]:
            return setup
        facts = install.context_of(model.core, setup).model
        fusion = replace(setup.fusion, channels_last=setup.fusion.channels_last and facts.has_feature_maps)
        if not facts.reads_tokens:
            fusion = replace(fusion, loss=False, triton=False)
        checkpointing = setup.checkpointing if model.trains else Checkpointing(CheckpointMode.none)
        return replace(setup, fusion=replace(fusion, dequantised=0), checkpointing=checkpointing)

    def _exclude(self) -> None:
        for model, shadow in zip(self.models, self.shadows, strict=True):
            setup = shadow.setup
            groups = {}
            if not install.reads_tokens(install.unwrapped(model.core)):
                groups = dict.fromkeys(("attention", "batching"), NOT_OF_TEXT)
            elif not setup.packed:
                groups = {"batching": OWN_LOOP}
            if setup.precision.dtype is Dtype.fp16 and model.autocast is not Dtype.fp16:
                groups["precision"] = "fp16 needs a GradScaler, which only the script can add"
            if setup.generation.active:
                groups["generation"] = NOTHING_GENERATES
            if setup.kernels.patch:
                groups["kernels"] = "a patch must be applied before the optimizer is made"
            if setup.offload.of_optimizer:
                groups["offload"] = "the optimizer's state is already on the device when the loop is found"
            shadow.exclude(groups)


def _can_complete_padding(shadow: Shadow) -> bool:
    """A second pass needs whole weights. A hook would get empty gradients, and a compiled loss cannot trace gaps."""
    return not (shadow.in_place or hooks_gradients(parameters_of(shadow.model)) or graph_count())
