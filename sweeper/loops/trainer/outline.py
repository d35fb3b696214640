"""What a trainer shows of its job."""

from typing import Any

from sweeper.loops.describing import Outline
from sweeper.loops.trainer import rollouts, stock
from sweeper.loops.trainer.steps import autocast_of, cores_of, shards
from sweeper.models.traversal import trainable_weights
from sweeper.options.setup import Setup
from sweeper.shadow.copying import uncompiled


def outline_of(trainer: Any, setup: Setup) -> Outline:
    args = trainer.args
    trained = trainable_weights(trainer.model)
    return Outline(
        name=type(trainer).__name__,
        models=cores_of(trainer),
        optimizer=trainer.optimizer,
        device=args.device,
        autocast=autocast_of(trainer),
        compiles=bool(args.torch_compile) or uncompiled(trainer.model) is not trainer.model,
        batch_size=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        steps=trainer.state.max_steps,
        loader_workers=args.dataloader_num_workers,
        loader_length=_length(trainer.callback_handler.train_dataloader),
        is_sharded=shards(trainer),
        rebatches=not stock.why_trainer_step(trainer, setup, trained, shards(trainer)),
        merges=stock.can_merge_batches(trainer, trained, shards(trainer)),
        generates=rollouts.calls_generate(trainer),
        steps_per_generation=_steps_per_generation(trainer),
    )


def _steps_per_generation(trainer: Any) -> float:
    if not rollouts.generates(trainer):
        return 1
    args = trainer.args
    return max(1, args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream
        return None
