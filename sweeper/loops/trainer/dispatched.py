"""The trainer's own step on the shadows: its batches, alone or merged, and running them again after a failure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from sweeper.loops.sizes import Sizes
from sweeper.loops.trainer import rollouts, stock
from sweeper.loops.trainer.grouping import Group, groups_of
from sweeper.loops.trainer.metrics import saved_metrics
from sweeper.loops.trainer.walks import QuickWalks
from sweeper.models.traversal import hooks_gradients
from sweeper.options.setup import Setup
from sweeper.runtime import ranks
from sweeper.shadow.dispatch import READS_PADDING, Dispatcher, Padding
from sweeper.shadow.recovery import Backup, recovering
from sweeper.shadow.room import Room
from sweeper.shadow.shadow import Shadow

UNEVEN_CALLS = "the step does not call the model alike for each batch"

TrainerStep = Callable[[Any, Any, Any], Tensor]  # the trainer's own `training_step`


class DispatchedSteps:
    def __init__(self, trainer: Any, shadows: list[Shadow], recovers: bool) -> None:
        self.trainer = trainer
        self.shadows = shadows
        self.shadow = shadows[0]
        self.recovers = recovers
        self.dispatchers = [Dispatcher(shadow, recovers) for shadow in shadows]
        self._walks = QuickWalks()
        self._weights: list[Tensor] = []  # that may get a gradient
        self._groups: list[Group] = []  # of the step's batches that are left
        self._unmergeable: str | None = None  # why the trainer's batches have turned out to be
        self._mergeable: tuple[Setup, int, int] | None = None  # a setup, a batch's size, and the room for a group

    @property
    def merges(self) -> bool:
        """Whether the model computes the trainer's own batches together, as far as the token budget allows."""
        merging = self.shadow.live and self.shadow.live.applied.merging
        return bool(self.dispatchers[0].merges and self.dispatchers[0].has_merged and merging and not merging.refusal)

    @property
    def can_repeat_batches(self) -> bool:
        """Whether one of the trainer's own micro-batches can be run again after a failure."""
        return self.recovers and self._can_run_again and self.trainer.accelerator.num_processes == 1

    def begin_step(self, weights: list[Tensor]) -> None:
        """Forget the groups of the last optimizer step. `weights` are those that may get a gradient in the next."""
        self._weights = weights
        self._groups = []

    def prepare(self, batches: int, may_merge: bool) -> None:
        """Tell the dispatchers what they may assume in a step of so many batches."""
        is_librarys = not any(stock.users_code(self.trainer))
        accumulates = max(batches, self.trainer.args.gradient_accumulation_steps) > 1
        may_merge = may_merge and accumulates and not self._unmergeable
        may_merge = may_merge and stock.can_merge_batches(self.trainer, self._weights, self.shadow.in_place)
        for dispatcher in self.dispatchers:
            dispatcher.trusts_loss = is_librarys
            dispatcher.can_run_again = self._can_run_again
            dispatcher.may_merge = may_merge

    def merge(self, batches: list[Any], room: Callable[[], Room]) -> None:
        """Group the step's batches, as far as there is room. All ranks call it together."""
        shadow = self.shadow
        largest = max(ranks.gather(Sizes.of(batches).batch))
        if not self._mergeable or self._mergeable[0] != shadow.setup or self._mergeable[1] < largest:
            tokens = room().mergeable_tokens(shadow.setup, largest, self.can_repeat_batches)
            self._mergeable = shadow.setup, largest, min(ranks.gather(tokens))
        self._groups = groups_of(batches, self._mergeable[2], "prefix" in shadow.groups)

    @contextmanager
    def dispatching(self, merged: Sequence[Any] = (), index: int = 0) -> Iterator[None]:
        """The block in which calls of the trainer's models go to their shadows."""
        with ExitStack() as stack:
            for dispatcher in self.dispatchers:
                stack.enter_context(dispatcher.dispatching(merged, index))
            yield

    def take(self, own: TrainerStep, model: Any, inputs: Any, divisor: Any) -> Tensor:
        """Run the trainer's step on one batch, and again if it fails or its gradient turns out to be wrong."""
        group = self._group_of(inputs)
        first = self.dispatchers[0]
        calls = first.calls
        if not group.taken:
            self._back_up(group)
            self._walks.look_at(model)
        index = group.taken
        backup = group.backup
        is_repeat = False

        def attempt() -> Tensor:
            batches = () if is_repeat else group.batches
            for earlier in group.batches[: index * is_repeat]:
                with self.trainer.accelerator.no_sync(model):
                    self._dispatched(own, model, earlier, divisor)
            return self._dispatched(own, model, inputs, divisor, batches, index)

        def restore() -> None:
            nonlocal is_repeat
            assert backup
            backup.restore()
            group.restore_metrics()
            self._finish_merging()
            is_repeat = True
            self._groups = [Group([batch]) for each in self._groups for batch in each.batches[each.taken :]]
            group.batches = group.batches[: index + 1]

        group.taken += 1
        if backup and self.can_repeat_batches:
            loss = recovering(self.shadows, attempt, restore, "A micro-batch", lambda: backup.is_complete)
        else:
            loss = attempt()
        if first.calls == calls:
            first.note_as_written("the step does not call the model's `forward`")
        if group.taken < len(group.batches) or not self.shadow.setup.packed:
            return loss
        why = self._why_wrong()
        if not why:
            return loss
        if not all(ranks.gather(bool(backup and backup.is_complete))):
            self.shadow.terms.say(f"One micro-batch had a wrong loss, and cannot be run again: {why}.")
            return loss
        how = "with its padding, which the rest keep too" if why == READS_PADDING else "alone, as the rest will be"
        self.shadow.terms.say(f"A micro-batch is run again {how}: {why}.")
        restore()
        return attempt()

    def _dispatched(
        self, own: TrainerStep, model: Any, inputs: Any, divisor: Any, merged: Sequence[Any] = (), index: int = 0
    ) -> Tensor:
        is_librarys = self.dispatchers[0].trusts_loss
        with self.dispatching(merged, index), self._walks.taken(is_librarys, "checkpointing" in self.shadow.groups):
            return own(model, *send_to_device((inputs, divisor), self.trainer.args.device))

    def _group_of(self, inputs: Any) -> Group:
        """The next of the step's groups, unless this is not the batch that was expected."""
        self._groups = [group for group in self._groups if group.taken < len(group.batches)]
        if self._groups and self._groups[0].batches[self._groups[0].taken] is inputs:
            return self._groups[0]
        return Group([inputs])

    def _back_up(self, group: Group) -> None:
        """Batches are merged only if they could be run again."""
        first = self.dispatchers[0]
        group.restore_metrics = saved_metrics(self.trainer)
        if self._can_run_again:
            at_stake = first.is_watching and not first.trusts_loss
            group.backup = Backup(self._weights, self.trainer.args.device, required=at_stake)
        if len(group.batches) > 1 and not (group.backup and group.backup.is_lasting):
            self._groups[1:1] = [Group([batch]) for batch in group.batches[1:]]
            del group.batches[1:]

    def _finish_merging(self) -> bool:
        return all([dispatcher.finish_merging() for dispatcher in self.dispatchers])  # noqa: C419

    def _why_wrong(self) -> str | None:
        """Why a finished group's gradient is not the script's, on any rank. That is then avoided."""
        misread = any([dispatcher.lost_padding_was_read() for dispatcher in self.dispatchers])  # noqa: C419
        why = None if self._finish_merging() else UNEVEN_CALLS
        why = ranks.agreed(READS_PADDING if misread else why)
        if why == READS_PADDING:
            for dispatcher in self.dispatchers:
                dispatcher.padding = Padding.read
        elif why:
            self._unmergeable = why
        return why

    @property
    def _can_run_again(self) -> bool:
        """FSDP holds gradients where no backup reaches them, and a gradient's hook may have updated a weight."""
        return not (self.shadow.in_place or hooks_gradients(self._weights) or rollouts.obstacle(self.trainer))
