"""What all the other trainers lack, and the nearest that they can do."""

from sweeper.records.config.setup import CheckpointMode, Layout, Setup
from sweeper.records.report import Winner


def gaps(setup: Setup, packs: bool) -> dict[str, str]:
    """What is lost, by group."""
    lost = {}
    if setup.batching.layout is not Layout.fixed:
        lost["budget"] = "It has no token budget, so a batch size is written at which the longest example keeps to it."
    if setup.packed and not packs:
        lost["batching"] = "It cannot pack a step's own examples, so batches are padded."
    if setup.checkpointing.mode not in (CheckpointMode.full, CheckpointMode.none):
        lost["checkpointing"] = "It checkpoints all layers of every batch, or none."
    if setup.compiled:
        lost["compile"] = "It compiles in a way of its own."
    if setup.fusion.of_loss_or_lora:
        lost["fusion"] = "It has none of sweeper's fused loss and LoRA."
    if setup.precision.fp8:
        lost["precision"] = "It lacks the fp8 recipe that was measured, so bf16 is written."
    if setup.kernels.patch:
        lost["kernels"] = f"It cannot apply {setup.kernels.patch}: call that on the model before adapters are added."
    if setup.parallel.processes > 1:
        lost["parallel"] = f"That is its launcher's business: start it on {setup.parallel.processes} GPUs."
    return lost


def batch(winner: Winner, packs: bool) -> tuple[int, int, bool]:
    """Examples a batch, batches a step, and whether to checkpoint."""
    setup, lengths = winner.setup, winner.lengths
    a_step = max(1, round((winner.workload.step_tokens or 0) / lengths.mean / setup.parallel.processes))
    beside_longest = lengths.mean if setup.packed and packs else lengths.longest
    fitting = 1 + int(max(0, setup.budget_tokens - lengths.longest) / beside_longest)
    size = min(a_step, setup.batching.size if setup.batching.layout is Layout.fixed else fitting)
    checkpoints = setup.checkpointing.mode is not CheckpointMode.none
    if setup.checkpointing.mode in (CheckpointMode.above, CheckpointMode.partial):
        # On, if the heaviest batch would have been checkpointed at all: without it, that batch may not fit.
        checkpoints = lengths.longest + (size - 1) * beside_longest > setup.threshold_tokens
    return size, max(1, round(a_step / size)), checkpoints
