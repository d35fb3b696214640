"""What an option is applied to, and what applying it returns: its proofs, its hooks into the step, and its undo."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sweeper.errors import Unsupported
from sweeper.models.edits import Edits, own_objects
from sweeper.options.view import SetupView

if TYPE_CHECKING:
    import torch

    from sweeper.models.head import Head


@dataclass(eq=False)
class Target:
    """A model, and the parts of its training step that options can set. Undoing an option restores those too."""

    model: Any
    setup: SetupView
    device: "torch.device"
    causal_lm: bool = True  # options may treat the model as a transformers causal LM
    has_autograd: bool = True
    placed: bool = False  # its weights stay on the devices where they are
    owns_weights: bool = True  # if not, they are the user's, and no option may cast or write them
    probes_precision: bool = True  # the precision may run it on made-up tokens, to count its matmuls
    patched: bool = False  # it already has the setup's `kernels.patch`
    timed: bool = False  # its speed is measured, so emulated arithmetic will not do
    is_twin: bool = False  # a kernel with no fp32 form may run as its reference implementation
    upcast_frozen: bool = False  # frozen weights stay as they are stored, for lack of room in fp32
    keep_trainable: bool = False  # trainable weights that are in the setup's 16-bit dtype stay in it
    checks: Any = None  # the KernelChecks through which a kernel without an fp32 form must run
    trace: Any = None  # the Trace of the probe

    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    scaler: Any = None  # a GradScaler
    budget: int = 1  # tokens in a micro-batch
    loss_chunk: int = 2048  # positions whose logits exist at once
    with_mask: bool = False  # give padded batches the attention mask that other trainers would
    keywords: dict[str, Any] = field(default_factory=dict)  # for the model's forward pass
    attends_by_bounds: bool = False  # attention needs a batch's bounds, and reads no mask
    sharing: Any = None  # the `Sharing`, if examples that begin alike may share those tokens
    fused_cross_entropy: Callable[..., Any] | None = None  # to take the head's gradient in the forward pass
    own_loss: Any = None  # the `OwnLoss`, with which someone else's step gets the fused loss
    merging: Any = None  # the `Merging`, with which it gets full micro-batches
    decoder: Any = None  # the `Decoder`, with which it generates
    external_loss: Callable[[dict[str, Any], int], Any] | None = None  # from inputs and the step's labels
    on_logits: Callable[[Any, Any], None] | None = None  # sees each chunk of logits, with its targets
    on_layout: Callable[[Any, Any], None] | None = None  # sees the Layout and the ids of each batch that is computed
    token_metrics: Callable[..., Any] | None = None  # a faster form of `cross_entropy.token_metrics`
    caches_casts: bool = True  # autocast keeps each trainable weight's cast until the forward pass ends
    checkpoints: bool = False  # layers may be checkpointed, each in the context that `around_checkpoint` gives
    around_checkpoint: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # is given the layer's input
    replays: bool = False  # the backbone is replayed from CUDA graphs, so a hook inside it would switch that off
    kept_bytes: Callable[[], int] = int  # of the 4-bit matrices that it keeps dequantised
    fused_optimizer: bool = False
    sharded_optimizer: bool = False
    ddp: Any = None  # calls `loss`, and reduces the gradients
    fsdp: Any = None  # the ShardedModel, through which every forward pass must run

    @property
    def layers(self) -> list[Any]:
        """The model's repeated layers."""
        raise NotImplementedError

    @property
    def shares_prefixes(self) -> bool:
        return bool(self.sharing and self.sharing.is_on)

    def unshared(self) -> AbstractContextManager[None]:
        """A block in which examples share no prefix."""
        return self.sharing.suspended() if self.sharing else nullcontext()

    def loss(self, examples: list[Any], step_terms: int, detailed: bool = False) -> Any:
        raise NotImplementedError

    @cached_property
    def head(self) -> "Head":
        from sweeper.models.head import Head

        with self.autocast():
            return Head(self.model, self.device)


def noop() -> None:
    pass


class Change:
    """One applied option. As a context manager, it records the edits of its block, and reverts them if that fails."""

    def __init__(self, target: Target) -> None:
        self.proofs: list[str] = []
        self.around_probe: Callable[[], AbstractContextManager[Any]] = nullcontext  # one short forward pass
        self.around_batch: Callable[[int], AbstractContextManager[Any]] = nullcontext  # is given the batch's tokens
        self.prove_step: Callable[[], list[str]] = list  # proofs that need a real forward and backward pass first
        self.warnings: Callable[[], list[str]] = list  # is called at the end of a cell
        self.pooled_bytes: Callable[[], int] = int  # GPU memory that it holds, and torch does not count as allocated
        self.captures: Callable[[], int] = int  # how many graphs it has captured so far
        self.whole_replays: Callable[[], int] = int  # the model's calls so far that ran none of its Python
        self.host_bytes: Callable[[], int] = int  # pinned host memory that it holds
        self.take_optimizer: Callable[[Any], None] | None = None  # is given each optimizer, if it acts on them
        self.release: Callable[[], object] = noop  # frees that memory, until the next step needs it
        self.before_undo: Callable[[], object] = noop  # puts back any weights that it replaced
        self.irreversible: str | None = None  # why it cannot be undone, if so
        self._model = target.model
        self._edits = Edits([target, *own_objects(target.model)])
        self._callbacks: list[Callable[[], object]] = []

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._edits.__exit__()
        if failure:
            self._revert()
        if self.irreversible:
            self._edits.clear()  # they would keep replaced weights in memory

    def on_undo(self, callback: Callable[..., object], *args: Any) -> None:
        """Register the undo of something that is not recorded: a change to a tensor, or to the process."""
        self._callbacks.append(partial(callback, *args))

    def set_global(self, owner: object, name: str, value: object) -> None:
        """Set a switch that torch has only for the whole process, until the undo."""
        self.on_undo(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def undo(self) -> None:
        """Take the option back. Options that were applied on top of it must be undone first."""
        if self.irreversible:
            raise Unsupported(f"{self.irreversible}, so it cannot be undone")
        self.before_undo()
        weights = set(self._model.parameters())
        self._edits.revert()
        if set(self._model.parameters()) != weights:
            self._edits.redo()
            raise Unsupported("adapters were added to modules that this option brought, so it cannot be undone")
        self._revert()

    def leave_process(self) -> None:
        """Undo only what it has changed outside the model, which is about to be dropped."""
        while self._callbacks:
            self._callbacks.pop()()

    def _revert(self) -> None:
        self._edits.revert()
        self._edits.clear()
        self.leave_process()
