"""What is known about a user's training command, from starting it once before any cell."""

from dataclasses import dataclass, field

from sweeper.options.precision import Precision

CENSUS = "ranks.txt"  # in a survey's folder: how many ranks the command's launcher starts on a node, if it has one
NEEDS_ALL_RANKS = (
    "it shards its model, so a cell needs a GPU for each of its processes. Tune it on a node that has them"
)
NOT_REPEATED = {
    what: (
        f"it builds different {what} each time, although Python, NumPy and torch are seeded, so no two cells could be "
        "compared. Look for a generator that seeds itself, such as np.random.default_rng() or a seed from the clock"
    )
    for what in ("weights", "batches")
}


@dataclass
class Script:
    """The command's trainer and its run, as written. Tokens and batches are those of one process."""

    trainer: str  # the name of its class
    weights: str  # their checksum
    trainable: int  # parameters
    precision: Precision
    trains_in_16_bits: bool  # some trainable weights are stored so
    checkpointing: bool
    batch_size: int
    accumulation: int
    processes: int
    steps: int  # optimizer steps in the whole run; 0 if it does not say
    step_tokens: float  # in the mean step, without padding
    largest_batch_tokens: int  # of a batch of its longest examples, with padding
    new_shapes: float  # the share of the run's batches whose shape no earlier batch had
    loader_s: float  # that the data loader needs for one step's batches
    loader_workers: int
    own_step: str | None  # why the trainer keeps its own step under any setup
    replays: bool  # its loss is made of per-token log-probabilities, which 16-bit cells take from the reference
    warnings: list[str] = field(default_factory=list)
    survey_s: float = 0  # that it took to find all this
    ranks: int = 1  # of its processes, those that run in a cell: one is enough for DDP, but not for FSDP
    frozen_fp32_gb: float = 0  # of its frozen weights, those of which a 16-bit setup makes copies
    merges: bool = False  # under its own step, its batches can be computed together
    owns_loop: bool = False  # it has no transformers Trainer, and so may not say how many steps it has
    generates: bool = False  # its batches, with the model's own `generate`
    is_plain_bf16: bool = False  # as it is written, it computes what the yardstick would

    @property
    def keeps_its_batches(self) -> bool:
        """Whether no token budget can change what the model computes at once."""
        return bool(self.own_step) and not self.merges


@dataclass
class Turn:
    """A request to a command in a re-timing job, to time these of its steps."""

    start: int
    stop: int
    offload: bool  # afterwards, wait in the host's memory
