"""The training step that is both checked and timed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sweeper.config import DeviceKind, Optimizer
from sweeper.errors import Unsupported
from sweeper.worker.optimizers import make_optimizers
from sweeper.worker.origins import Origins
from sweeper.worker.process import Rank
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread
from sweeper.workloads.task import Loss

T = TypeVar("T")
MicroBatch = list[Any]


@dataclass
class StepMetrics:
    """They stay on the device: reading them would make the next step wait."""

    loss: Tensor
    grad_norm: Tensor


class Training:
    def __init__(self, applied: AppliedSetup, settings: Optimizer, origins: Origins) -> None:
        self.origins = origins
        self.applied, self.settings, self.scaler = applied, settings, applied.scaler
        self.weights = self.optimized_weights() if applied.has_autograd else {}
        self.reset_optimizers()
        self.is_main_rank = True  # it writes the cell's files
        self._unscaled = False

    def optimized_weights(self) -> dict[str, torch.nn.Parameter]:
        return trainable(self.applied.model)

    def reset_optimizers(self) -> None:
        fused, sharded = self.applied.fused_optimizer, self.applied.sharded_optimizer
        self.optimizers = make_optimizers(self.weights, self.settings, fused, sharded)
        for optimizer in self.optimizers:
            self.applied.take_optimizer(optimizer)

    def step(self, examples: list[Any]) -> StepMetrics:
        shares = [loss.share for _, loss in self.each_backward(self.split(examples), terms_of(examples))]
        norm = self.clip()
        self.update()
        return StepMetrics(torch.stack(shares).sum(), norm)

    def split(self, examples: list[Any], fill: bool = False) -> list[MicroBatch]:
        """This process's micro-batches of a step."""
        return self.applied.split(examples, fill)

    def computed_tokens(self, examples: list[Any]) -> int:
        """The tokens that this process computes for a step, padding included."""
        return sum(map(self.applied.tokens, self.split(examples)))

    def traced_layers(self, examples: list[Any]) -> list[torch.nn.Module]:
        """The layers whose outputs a checked step records: all, if it is known where each token lies in them."""
        unseen = self.applied.replays or self.applied.task.token_positions(examples) is None
        return [] if unseen else self.applied.layers

    def backward(self, batches: list[MicroBatch]) -> list[tuple[MicroBatch, Loss]]:
        return list(self.each_backward(batches, sum(map(terms_of, batches))))

    def each_backward(
        self,
        batches: list[MicroBatch],
        terms: int,
        detailed: bool = False,
        before: Callable[[MicroBatch], object] = len,
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """Yield each micro-batch's loss, and leave the gradient of the mean over `terms` in the weights."""
        for index, batch in enumerate(batches):
            before(batch)
            loss = self._backward(batch, terms, detailed, last=index == len(batches) - 1)
            yield batch, Loss(loss.share.detach(), loss.terms)
        self.finish_gradients()
        self._unscale()

    def finish_gradients(self) -> None:
        """Do what is left after a step's last backward pass for `weights` to hold its gradient."""

    def clip(self) -> Tensor:
        """Clip the gradient, and return its norm before clipping."""
        return torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip)

    def update(self) -> None:
        for optimizer in self._with_gradients():
            self.scaler.step(optimizer)
        self.discard()

    def discard(self) -> None:
        """End a step without changing a weight. After an overflow, this halves the loss scale."""
        if self._unscaled:
            self.scaler.update()
        self._unscaled = False
        for weight in self.weights.values():
            weight.grad = None

    def gradients(self) -> dict[str, Tensor]:
        """By the names and in the shapes that the weights had before any user's code rearranged them."""
        return self.origins.read(self.present_gradients())

    def present_gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

    def all_weights(self) -> Sequence[Tensor]:
        """Frozen ones too."""
        return list(self.applied.model.parameters())

    def original_weights(self) -> dict[str, Tensor]:
        """The trainable weights, named and shaped as `gradients` are."""
        return self.origins.read({name: weight.detach() for name, weight in self.weights.items()})

    def gather(self, value: T) -> list[T]:
        """The value from each of the cell's processes."""
        return [value]

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        loss = self.applied.loss(batch, terms, detailed)
        if loss.share.requires_grad:  # otherwise a stock trainer has run it, or the check will report no gradient
            with backward_on_this_thread():
                self.scaler.scale(loss.share).backward()
        return loss

    def _unscale(self) -> None:
        for optimizer in self._with_gradients():
            self.scaler.unscale_(optimizer)
            self._unscaled = True

    def _with_gradients(self) -> list[torch.optim.Optimizer]:
        return [
            optimizer
            for optimizer in self.optimizers
            if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"])
        ]


class TrainingWithoutAutograd(Training):
    """For a task that defines `step`: its named tensors take the place of gradients, and nothing is updated."""

    def __init__(self, applied: AppliedSetup, settings: Optimizer, origins: Origins) -> None:
        super().__init__(applied, settings, origins)
        self.scaler = torch.amp.GradScaler(applied.device.type, enabled=False)
        self.means: dict[str, Tensor] = {}

    def clip(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.means.values())

    def discard(self) -> None:
        self.means = {}

    def gradients(self) -> dict[str, Tensor]:
        return self.means

    def _backward(self, batch: MicroBatch, terms: int, detailed: bool, last: bool) -> Loss:
        task = self.applied.task
        with torch.no_grad(), self.applied.autocast():
            totals = task.step(self.applied.model, task.contents(batch))
            shares = {name: total.float() / terms for name, total in totals.items()}
        loss = shares.pop("loss", torch.zeros((), device=self.applied.device))
        for name, share in shares.items():
            self.means[name] = self.means.get(name, 0) + share
        return Loss(loss.sum(), None)


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def terms_of(examples: list[Any]) -> int:
    return sum(example.labels for example in examples)


class DummyBatch(list[Any]):
    """A micro-batch that counts for nothing, with which a rank that has no example left takes part in a reduction."""


def init_process_group(rank: Rank, device: DeviceKind) -> None:
    if on_gpu := device is DeviceKind.cuda:
        if (visible := torch.cuda.device_count()) < rank.local_size:
            raise Unsupported(f"{rank.local_size} processes need a GPU each, and {visible} can be seen")
        torch.cuda.set_device(rank.local_number)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // rank.local_size))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rank.init_method, rank=rank.number, world_size=rank.size)
