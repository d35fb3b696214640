"""A setup: one option from each group, and the order in which they are applied."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

from sweeper.options.attention import LIKE_FLASH, Attention, Backend
from sweeper.options.base import Context, Option
from sweeper.options.batching import Batching, LayoutKind
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing
from sweeper.options.compile import Compile
from sweeper.options.determinism import Determinism
from sweeper.options.fusion import Fusion
from sweeper.options.generation import Generation
from sweeper.options.graphs import Graphs
from sweeper.options.kernels import Kernels, LigerKernel
from sweeper.options.offload import Offload
from sweeper.options.parallel import Parallel
from sweeper.options.plugin import Knobs, Plugin
from sweeper.options.precision import Precision
from sweeper.options.prefix import Prefix
from sweeper.options.tiling import Tiling
from sweeper.options.trainer import Trainer

ADAPTERS = "<adapters>"
PLUGINS = "<plugins>"
PROBE = "<probe>"
ORDER = (
    "precision",
    "budget",
    "attention",
    "batching",
    "kernels",
    ADAPTERS,  # are added only now, since patches expect the bare model
    "fusion",
    "prefix",  # once all dropout is there
    PLUGINS,
    PROBE,  # one short forward pass shows that the options so far act; it must not set off a compilation
    "tiling",
    "compile",
    "checkpointing",
    "offload",
    "graphs",
    "generation",  # last of those that are compared, so that it alone is left out if generating differs
    "deterministic",
    "parallel",
    "trainer",
)


@dataclass
class Setup:
    """How a workload is trained. A setup must not change the maths."""

    precision: Precision = field(default_factory=Precision)
    kernels: Kernels = field(default_factory=Kernels)
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    budget: Budget = field(default_factory=Budget)
    attention: Attention = field(default_factory=Attention)
    batching: Batching = field(default_factory=Batching)
    prefix: Prefix = field(default_factory=Prefix)
    compile: Compile = field(default_factory=Compile)
    fusion: Fusion = field(default_factory=Fusion)
    graphs: Graphs = field(default_factory=Graphs)
    generation: Generation = field(default_factory=Generation)
    offload: Offload = field(default_factory=Offload)
    tiling: Tiling = field(default_factory=Tiling)
    parallel: Parallel = field(default_factory=Parallel)
    trainer: Trainer = field(default_factory=Trainer)
    deterministic: bool = False
    knobs: dict[str, Any] = field(default_factory=dict)  # keywords of a user's Task that must not change its maths
    plugins: dict[str, Plugin] = field(default_factory=dict)  # the user's own option groups

    @property
    def options(self) -> dict[str, Option]:
        """Every option, by group."""
        bare = {"deterministic": Determinism(self.deterministic), "knobs": Knobs(self.knobs)}
        return {group: getattr(self, group) for group in SETUP_GROUPS} | bare | self.plugins

    def with_option(self, group: str, option: Any) -> Self:
        """A copy with this option in its group. None switches a plugin off."""
        if group in SETUP_KEYS:
            return replace(self, **{group: option if group in SETUP_GROUPS else option.value})
        return replace(self, plugins={key: each for key, each in (self.plugins | {group: option}).items() if each})

    def twin(self) -> Self:
        """The same setup in fp32, for the logic check."""
        plugins = {group: plugin.twin() for group, plugin in self.plugins.items()}
        return replace(self, plugins=plugins, **{group: getattr(self, group).twin() for group in SETUP_GROUPS})

    def twin_as_run(self) -> Self:
        """One twin for all setups whose twins compute alike: torch's and our attention kernels have one fp32 form."""
        twin = self.twin()
        if twin.attention.backend in LIKE_FLASH:
            return replace(twin, attention=Attention(Backend.flash))
        return twin

    def require_support(self, context: Context) -> None:
        for option in self.options.values():
            option.require_support(context)

    @property
    def user_code(self) -> list[str]:
        return [name for option in self.options.values() for name in option.user_code]

    @property
    def runs_user_code(self) -> bool:
        """Whether the user's code makes it differ from the reference, which calls for further checks."""
        return bool(self.user_code or self.knobs)

    @property
    def packed(self) -> bool:
        return self.batching.layout is LayoutKind.packed

    @property
    def fuses_loss(self) -> bool:
        return self.fusion.loss or LigerKernel.cross_entropy in self.kernels.liger

    @property
    def compiled(self) -> bool:
        return self.compile.active

    @property
    def budget_tokens(self) -> int:
        assert self.budget.tokens, "planning fills in the budget"
        return self.budget.tokens

    @property
    def threshold_tokens(self) -> int:
        return self.checkpointing.threshold or self.budget_tokens


SETUP_KEYS = tuple(f.name for f in fields(Setup))
SETUP_GROUPS = tuple(f.name for f in fields(Setup) if is_dataclass(f.type))  # those that have YAML options
