"""A training loop as a cell drives it. The built-in workload, a user's `Task` and a user's script each have one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sweeper.cell.origins import Origins
from sweeper.config import Optimizer
from sweeper.models.precise_head import precise_head
from sweeper.records import CellFolder, Example, Sketches, Speed, Steps
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.task import Loss

T = TypeVar("T")
MicroBatch = list[Any]
# A way to put a step's examples into micro-batches. It must leave the step's mean gradient as it is.
Arrangement = Callable[[list[Any]], list[MicroBatch]]


@dataclass
class StepMetrics:
    """A step's loss and gradient norm. They stay on the device: reading them would make the next step wait."""

    loss: Tensor
    grad_norm: Tensor


@dataclass
class Variant:
    """A further form of the later checked step, which a cell with the user's code has to pass too."""

    decoys: int  # the steps on other weights that come before it
    arrange: Arrangement


class DummyBatch(list[Any]):
    """A micro-batch that counts for nothing, with which a rank that has no example left takes part in a reduction."""


class Loop(ABC):
    """A step is a list of examples. Only the loop knows what an example is; each has a length and a count of terms."""

    model: nn.Module  # whose dropout rates a cell switches off
    weights: dict[str, nn.Parameter]  # that train, by their present names
    origins: Origins
    optimizers: list[torch.optim.Optimizer]
    settings: Optimizer  # its learning rate and its limit for clipping
    scaler: torch.amp.GradScaler  # disabled unless the precision is fp16
    initial_weights = ""  # the checksum of the model as it was built
    is_main_rank = True  # it writes the cell's files
    keeps_state = False  # its step may keep state of its own, such as a running mean, that a cell cannot reset
    has_users_optimizer = False  # which may couple its tensors, or move them whatever its learning rate
    _unscaled = False

    @property
    @abstractmethod
    def applied(self) -> AppliedSetup:
        """The modules that compute the step, with the setup's options on them."""

    # Taking steps

    @abstractmethod
    def step(self, examples: list[Any]) -> StepMetrics:
        """One whole optimizer step, as it is timed."""

    @abstractmethod
    def split(self, examples: list[Any]) -> list[MicroBatch]:
        """This process's micro-batches of a step, as in training."""

    @abstractmethod
    def each_backward(
        self, batches: list[MicroBatch], terms: int, detailed: bool = False
    ) -> Iterator[tuple[MicroBatch, Loss]]:
        """Yield each micro-batch's loss, and leave the gradient of the mean over `terms` in the weights."""

    def backward(self, batches: list[MicroBatch]) -> list[tuple[MicroBatch, Loss]]:
        return list(self.each_backward(batches, sum(map(terms_of, batches))))

    def finish_gradients(self) -> None:  # noqa: B027
        """Do what is left after a step's last backward pass for `weights` to hold its gradient."""

    def clip(self) -> Tensor:
        """Clip the gradient, and return its norm before clipping."""
        return nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip)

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

    @abstractmethod
    def reset_optimizers(self) -> None:
        """Forget the optimizers' state."""

    def gather(self, value: T) -> list[T]:
        """The value from each of the cell's processes."""
        return [value]

    # What is compared with the reference

    def gradients(self) -> dict[str, Tensor]:
        """The gradients, by the names and in the shapes that the weights had before any user's code rearranged them."""
        return self.origins.read(self.present_gradients())

    def present_gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

    def original_weights(self) -> dict[str, Tensor]:
        """The trainable weights, named and shaped as `gradients` are."""
        return self.origins.read({name: weight.detach() for name, weight in self.weights.items()})

    def checking(self) -> AbstractContextManager[Any]:
        """The block in which a cell computes what is compared."""
        return precise_head(self.applied.model) if self.applied.setup.precision.exact else nullcontext()

    def checked(self, name: str, compute: Callable[[], Sketches]) -> Sketches:
        """Take the checked step of this name. A loop may replay what the reference recorded in it."""
        return compute()

    def save_recordings(self, place: CellFolder) -> None:  # noqa: B027
        """In the reference: write what other cells will replay. All ranks call it."""

    def traced_layers(self, examples: list[Any]) -> list[nn.Module]:
        """The layers whose outputs a checked step records, to locate a fault."""
        return []

    @abstractmethod
    def fingerprint(self, steps: Steps) -> str:
        """A digest of the checked steps' examples."""

    @abstractmethod
    def later_arrangement(self, steps: Steps) -> Arrangement:
        """How the later checked step is batched."""

    @abstractmethod
    def variants(self, steps: Steps) -> dict[str, Variant]:
        """The later step's further forms, by description. The first one's batches also serve as decoys."""

    @abstractmethod
    def plain_optimizers(self, weights: dict[str, Tensor]) -> list[torch.optim.Optimizer] | None:
        """Optimizers like the loop's, without any option, for these copies of its weights. None if there are none."""

    def plain_dtype(self, name: str) -> torch.dtype:
        """The dtype in which a plain optimizer would hold the weight of this original name."""
        return torch.float32

    # The model by itself

    @abstractmethod
    def model_examples(self, step: list[Any]) -> list[Any]:
        """A step's examples in the form that `model_loss` takes. Empty if the model cannot be run by itself."""

    @abstractmethod
    def model_loss(self, examples: list[Any]) -> Loss:
        """The loss of one micro-batch with its terms, on this process alone, and without the user's training code."""

    # Memory and speed

    @abstractmethod
    def run_worst_batches(self, steps: Steps) -> None:
        """Run the micro-batches that need most memory. A long run meets them, although the timed steps may not."""

    @abstractmethod
    def longest_example(self, steps: Steps) -> Example | None:
        """An example on which to count what the layers keep, if the setup forms the micro-batches."""

    @abstractmethod
    def computed_tokens(self, examples: list[Any]) -> int:
        """The tokens that this process computes for a step, padding included."""

    def fresh_steps(self, count: int) -> tuple[list[list[Any]], float]:
        """Up to so many steps that the process has not run, and the factor from their new shapes to a mean step's."""
        return [], 0

    def generation_s_per_token(self) -> float:
        """The time that it takes to generate its batches, for each token that it trains on."""
        return 0

    def step_flops(self, examples: list[Any]) -> float | None:
        return None

    @abstractmethod
    def all_weights(self) -> Sequence[Tensor]:
        """All parameters, including frozen ones."""

    @abstractmethod
    def startup_s(self, steps: Steps, speed: Speed | None) -> float:
        """What happens only once in a run. It is asked after the first checked step, and again with the speed."""

    def left_out(self) -> dict[str, str]:
        """The groups that have not run, and why. Raises `Unsupported` for one that the cell is named after."""
        return {}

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


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def terms_of(examples: list[Any]) -> int:
    return sum(example.labels for example in examples)
