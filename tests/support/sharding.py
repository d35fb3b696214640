"""What the tests of FSDP run on each rank, and the faults that they plant there."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
from lab import Lab
from tasks import Regression
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import Shard as ByDimension
from torch.distributed.tensor import distribute_tensor
from undoing import Subject, assert_same

from sweeper.cell.check import checked_step
from sweeper.cell.loop import terms_of
from sweeper.cell.oom_fallbacks import OomFallbacks
from sweeper.cell.sketch import checksum, sketch
from sweeper.cell.timing import RetimedCell
from sweeper.config import Workload
from sweeper.kernels.shards import Shard, local
from sweeper.loops.task.build import build
from sweeper.loops.task.distributed import ShardedLoop
from sweeper.models.edits import Edits, own_objects
from sweeper.options.parallel.fsdp import ShardedModel
from sweeper.options.parallel.split_weights import Splitting
from sweeper.workloads.model import load_model

CPU = torch.device("cpu")


def micro_batches_and_labels(job, step):
    batches = build(job).split(step)
    return len(batches), sum(map(terms_of, batches))


def _without_reduction(self, output_tensor, input_tensor, group, **_):
    output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def _mean_of_means(self, batches, terms, detailed=False, each_backward=ShardedLoop.each_backward):
    return each_backward(self, batches, sum(map(terms_of, batches)) * dist.get_world_size(), detailed)


def _last_rank_updates_copies(self):
    copy = dist.get_rank() == dist.get_world_size() - 1
    return {name: torch.nn.Parameter(local(each).to(CPU, copy=copy)) for name, each in self.sharded.items()}


def _never_freed(self):
    for unit in self.units:
        unit.set_reshard_after_backward(False)


FAULTS = {
    "matrices are not reduced": (DefaultReduceScatter, "__call__", _without_reduction),
    "vectors are not reduced": (ShardedModel, "finish_gradients", lambda self: None),
    "a mean of the ranks' means": (ShardedLoop, "each_backward", _mean_of_means),
    "a shard that the optimizer misses": (ShardedLoop, "optimized_weights", _last_rank_updates_copies),
    "weights that are gathered only once": (ShardedModel, "reshard", _never_freed),
}


STALE = list(FAULTS)[-2:]
PLANTED = ExitStack()


def plant(fault):
    PLANTED.close()
    if fault:
        PLANTED.enter_context(patch.object(*FAULTS[fault]))


def summaries(whole, split):
    tensor = distribute_tensor(whole, init_device_mesh("cpu", (3,)), [ByDimension(0)]) if split else whole
    shard = Shard.of(tensor)
    shard.values.add_(shard.normal("noise", 1.0))
    return sketch("t", tensor), checksum({"t": tensor}, CPU), shard.strided(7), shard.whole()


def loaded(folder, split):
    """The share of the matrices that is held, the checksum, and the logits after a write through a view."""
    model = load_model(Workload(), folder, CPU, Splitting(CPU, CPU) if split else None)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    held = sum(local(each).untyped_storage().nbytes() for each in matrices) / sum(each.nbytes for each in matrices)
    summed = checksum(dict(model.named_parameters()), CPU)
    matrices[1].data.T[3:].mul_(2)
    with torch.no_grad():
        return held, summed, model(torch.arange(9)[None]).logits


def undo(path):
    subject = Subject(Lab(path / f"rank {dist.get_rank()}"), "parallel=fsdp", "model=llama", "data.max_length=100")
    model, before, weights = subject.model, subject.plain(subject.model), set(subject.model.parameters())
    for _ in range(2):
        with Edits(own_objects(model)) as left:
            subject.apply()
            subject.under_setup(model)
            vars(model).pop("applied").undo()
        assert_same(subject.plain(model), before)
        assert set(model.parameters()) == weights
        assert not [edit.place for edit in left if edit.before != edit.after]


def trained_then_undone(job, step):
    training = build(job)
    training.step(step)
    trained = checksum(training.applied.fsdp.weights, CPU)
    training.applied.apply("parallel", None)
    return training.initial_weights, trained, checksum(dict(training.applied.model.named_parameters()), CPU)


class Branches(Regression):
    """Each example goes through one of three matrices and vectors, so ranks differ in those that they reach."""

    def build(self):
        model = super().build()
        model.branches = nn.Identity()
        model.branches.of = nn.ParameterList(torch.randn(shape) / 2 for shape in [(4, 4), (4,)] * 3)
        return model

    def loss(self, model, examples):
        weights = list(model.branches.of)
        matrices, vectors = weights[::2], weights[1::2]
        return super().loss(model, [each @ matrices[len(each) % 3] + vectors[len(each) % 3] for each in examples])

    def layers(self, model):
        return [model[0], model[2]]


class OneByOne(Regression):
    """It calls the model once for each example, and the ranks' micro-batches differ in their number."""

    def loss(self, model, examples):
        return torch.cat([Regression.loss(self, model, [each]) for each in examples])

    def layers(self, model):
        return [model[0], model[2]]


class ReadsALayersWeight(OneByOne):
    def loss(self, model, examples):
        return Regression.loss(self, model, [each * (each @ model[0].weight.T).mean() for each in examples])


def gradients_in(job, step, room_gb):
    """The fallbacks that are taken for this much room, and the step's sketches after them."""
    training = build(job)
    fallbacks = OomFallbacks(training, 400)
    fallbacks.anticipate(job.prepared.model, room_gb)
    return fallbacks.taken, checked_step(training, step).gradients


def losses_over_turns(job, steps, park):
    cell = RetimedCell(lambda: build(job), steps, park)
    for _ in range(2):
        cell.take_turn(range(1))
    held = sum(local(each).untyped_storage().nbytes() for each in cell.stopwatch.loop.all_weights())
    return [each.loss.item() for each in cell.stopwatch.metrics], held
