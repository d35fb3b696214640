"""The interface of an option group."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import StrEnum
from importlib.util import find_spec
from typing import Any, ClassVar, Self

from sweeper.config import DeviceKind, Lengths, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.options.target import Change as Change
from sweeper.options.target import Target as Target
from sweeper.options.view import SetupView

TRAINERS = ("trainer", "trl", "axolotl", "llamafactory")  # that a winner can be exported to


class Bound(StrEnum):
    """What a GPU's time goes to."""

    launches = "launches"  # waiting for the host
    memory = "memory"  # kernels that mostly read and write, such as norms and activations
    matmuls = "matmuls"  # and attention


class Depth(StrEnum):
    """How much of the training an option has to control."""

    model = "model"  # it changes only the model, so any trainer's step can run on it
    step = "step"  # it forms the micro-batches, or computes the loss
    job = "job"  # it needs its own launcher


@dataclass(frozen=True)
class Context:
    """What is known about a cell before torch is imported."""

    setup: SetupView
    workload: Workload
    model: ModelFacts
    machine: Machine
    plugins: Mapping[str, Any] = field(default_factory=dict)  # see `Plugin.resolve`
    in_cell: bool = False  # only the cell's own process can tell what is installed, or run the user's code
    is_twin: bool = False
    longest: int | None = None  # the tokens of the longest example; unknown in a user's own training

    @property
    def on_gpu(self) -> bool:
        return self.machine.kind is DeviceKind.cuda

    def require_gpu(self, what: str, package: str | None = None) -> None:
        if not self.on_gpu:
            raise Unsupported(f"{what} needs a GPU")
        if package and self.in_cell and not find_spec(package):
            raise Unsupported(f"{what} needs the package {package}, which is not installed")

    def require_causal_lm(self, what: str) -> None:
        if self.workload.own_task:
            raise Unsupported(f"{what} is for the built-in language model; a task of your own can offer it as a knob")

    def require_autograd(self, what: str) -> None:
        if not self.model.autograd:
            raise Unsupported(f"{what} needs a backward pass, and this task has none")

    def require_own_loop(self, what: str) -> None:
        """Refuse a stock trainer's cell something that TrainingArguments cannot express."""
        if self.setup.trainer.active:
            raise Unsupported(f"a stock trainer's cell has no {what}")


@dataclass(frozen=True)
class Destination:
    """The trainer that a setup is exported to, and the job that it will run."""

    trainer: str  # one of TRAINERS
    setup: SetupView
    workload: Workload
    lengths: Lengths


@dataclass
class Export:
    """An option in another trainer's terms."""

    settings: dict[str, Any] = field(default_factory=dict)
    gap: str | None = None  # what is lost, if the settings are only the nearest that it has
    remarks: list[str] = field(default_factory=list)
    loading: dict[str, Any] = field(default_factory=dict)  # keywords of from_pretrained


def refuse_first(what: str, obstacles: Mapping[str, object]) -> None:
    """Raise `Unsupported` for the first obstacle that holds. Each key continues a sentence that `what` begins."""
    for why, holds in obstacles.items():
        if holds:
            raise Unsupported(f"{what} {why}")


def sentences(*texts: object) -> str | None:
    """Join those of the texts that apply into one gap."""
    return " ".join(text for text in texts if text and isinstance(text, str)) or None


class Option:
    """An option group. Subclass it as a dataclass whose fields are the group's config keys, and write `install`."""

    named_by: ClassVar[str | None] = None  # the field whose value is also the name of a YAML option
    export_covers: ClassVar[tuple[str, ...] | None] = None  # the fields that `export` writes or names; None: as a whole
    relieves: ClassVar[tuple[Bound, ...]] = ()  # if it can gain nothing elsewhere; the search then looks at a profile

    @property
    def name(self) -> str | None:
        value = getattr(self, self.named_by) if self.named_by else None
        return None if value is None else str(value)

    @property
    def config(self) -> dict[str, Any]:
        own: Any = self
        return {each.name: getattr(self, each.name) for each in fields(own)}

    @property
    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults. One that is null by default counts only when it is on."""
        own: Any = self
        defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(own)}
        differing = {key: getattr(self, key) for key, default in defaults.items() if getattr(self, key) != default}
        return {key: value for key, value in differing.items() if value or defaults[key] is not None}

    @property
    def active(self) -> bool:
        """Whether there is anything to apply."""
        return True

    @property
    def depth(self) -> Depth:
        return Depth.model

    @property
    def user_code(self) -> list[str]:
        """The dotted names of the user's code that it runs. A change to that code makes results stale."""
        return []

    def resolve(self, context: Context) -> Self:
        """This option with whatever it leaves open, such as `auto`, filled in."""
        return self

    def shrunk(self, factor: int) -> Self:
        """This option with its token counts divided, for a smoke test."""
        return self

    def replacing(self, previous: Self) -> Self:
        """This option as a move of the search, which may keep a part of the option that it replaces."""
        return self

    def as_run(self, setup: SetupView, step_tokens: int, longest: int) -> Self:
        """One option for all those that execute alike on steps (with padding) and examples up to these sizes."""
        return self

    def require_support(self, context: Context) -> None:
        """Raise `Unsupported`, with the reason, if it cannot run there. This saves the cell's whole start-up."""

    def lesser_forms(self) -> list[Self]:
        """What a winner can take in its place on a device that does not support it, the nearest first."""
        return []

    def twin(self) -> Self:
        """The option's form in an fp32 twin."""
        return self

    def on_short_batches(self) -> Self:
        """The option's form in a start-up check, where it must act although the batches are short."""
        return self

    def export(self, to: Destination) -> Export:
        return Export(gap="It has no such setting." if self.active else None)

    def full_export(self, to: Destination) -> Export:
        """`export`, with a gap for whatever it passes over. So a new option or field is never lost without a word."""
        export = self.export(to)
        if self.export_covers is None:
            return export if export.settings or export.loading or export.gap else Option.export(self, to)
        lost = [f"{key}={value}" for key, value in self.changed.items() if key not in self.export_covers]
        return replace(export, gap=sentences(export.gap, lost and f"It has no setting for {', '.join(lost)}."))

    def before_import(self) -> None:
        """In a cell's process, do what would be too late once torch and transformers are imported."""

    def install(self, target: Target, change: Change) -> None:
        """Change `target` in place, and add to `change.proofs`. Edits to it, its model and its config are recorded."""
        raise NotImplementedError

    def apply(self, target: Target) -> Change:
        """Install the option, and return the proof that it acted and the way to undo it. A failure changes nothing."""
        with Change(target) as change:
            self.install(target, change)
        return change
