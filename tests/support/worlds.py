"""Simulated GPUs for the search: the time, memory and profile that each setup would have."""

import math
import random
from dataclasses import replace
from itertools import product

from sweeper.config import DeviceKind, Machine
from sweeper.options.attention import Attention, Backend
from sweeper.options.base import Bound
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.graphs import GraphKind, Graphs
from sweeper.options.precision import Dtype
from sweeper.records.results import Distances, Fingerprints, Memory, Result, Speed

CARD = Machine(DeviceKind.cuda, "a card", 80)
SIZES = [1024, 2048, 4096, 8192, 12288, 16384, 32768]
FILL = 1.05  # graphs fill their rows up


def kept_tokens(setup):
    return 0 if setup.checkpointing.mode is CheckpointMode.full else setup.threshold_tokens


class World:
    """Each option changes the time by a factor of its own, and some of them hurt."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.packed, self.fused = draw.uniform(0.75, 0.95), draw.uniform(0.8, 1.05)
        self.liger, self.compiled, self.cudnn = (draw.uniform(0.75, 1.1) for _ in range(3))
        self.fixed_gb, self.gb_per_token = draw.uniform(6, 16), draw.uniform(0.003, 0.007)
        self.roles = []  # of the cells that have run, in order
        self.timed, self.retimings, self.resting_gb = [], [], None
        self.counts_kept, self.roughness = False, 0  # by which a cell's two passes lie above and below its time
        self.steps = [1]  # the cost of each timed step, relative to their mean

    def cost(self, packed, fused, layers, cudnn, budget, kept):
        """Seconds per step, and GB."""
        factors = packed and self.packed, fused and self.fused, cudnn and self.cudnn, layers and getattr(self, layers)
        seconds = 1 + 0.4 * max(0, 1 - kept / budget) + 400 / budget
        for factor in filter(None, factors):
            seconds *= factor
        return seconds, self.fixed_gb + budget * 2e-4 + kept * self.gb_per_token * (0.7 if layers else 1)

    def of(self, setup):
        layers = "compiled" if setup.compiled else "liger" if setup.kernels.liger else None
        kept = kept_tokens(setup)
        cudnn = setup.attention.backend is Backend.cudnn
        seconds, gb = self.cost(setup.packed, setup.fusion.of_loss_or_lora, layers, cudnn, setup.budget_tokens, kept)
        return seconds * (FILL if setup.graphs.active else 1), gb

    def shares(self, setup):
        return {}

    def best(self, limit_gb):
        grid = product((0, 1), (0, 1), (None, "liger", "compiled"), (0, 1), SIZES)
        costs = (self.cost(*point, kept) for point in grid for kept in (0, point[-1]))
        return min(seconds for seconds, gb in costs if gb <= limit_gb)

    def run(self, cell, evidence, faulty, refused):
        self.roles.append(cell.roles[0])
        setup = cell.choice.setup
        (seconds, gb), result = self.of(setup), Result("ok", machine=CARD, total_s=60)
        noisy = lambda: seconds * self.random.gauss(1, 0.005)  # noqa: E731
        if cell.contenders:
            self.retimings.append(cell)
            setups = {other.id: other.choice.setup for other in evidence.study.cells}
            result.rounds = {
                key: [self.of(setups[key])[0] * self.random.gauss(1, 0.005) for _ in range(4)]
                for key in cell.contenders
            }
        elif refused(setup):
            result = Result("unsupported", "not on this model")
        elif cell.timing and gb > CARD.memory_gb:
            result = Result("oom", "out of memory")
        else:
            result.fingerprints = Fingerprints("w", "e", cell.id)
            error = (0.01 if faulty(setup) else 1e-6) if setup.precision.dtype is Dtype.fp32 else 0.05
            evidence.distances[cell.id] = Distances([], 0, 0, [], ["w"], [1], [1], [1], [error], [])
            if cell.timing:
                self.timed.append(setup)
                stops = bool(cell.give_up_s and seconds * self.steps[0] > cell.give_up_s)
                steps, shares = (self.steps[:1], {}) if stops else (self.steps, self.shares(setup))
                passes = [[noisy() * (1 + sign * self.roughness) * step for step in steps] for sign in (1, -1)]
                result.speed = Speed([1000] * len(steps), passes[0], passes, 0, stopped_early=stops, shares=shares)
                result.memory = Memory(gb, gb, resting_gb=self.resting_gb)
                result.memory.kept_gb_per_token = self.gb_per_token if self.counts_kept else None
        evidence.by_cell[cell.id] = result


class Profiled(World):
    """A step is its kernels or the host's launches, whichever take longer, and its cells have a profile."""

    def __init__(self, launches_s, triton_fits=True):
        super().__init__(0)
        self.launches_s, self.triton_fits, self.gb_per_token = launches_s, triton_fits, 1e-3
        self.outside_layers_s = 0  # the host's work that graphs leave
        self.attention = {Backend.cudnn: 0.9}  # factors on the matmuls' time

    def parts(self, setup):
        fused = setup.fusion.triton and self.triton_fits
        memory = 0.1 if fused else 0.15 if setup.kernels.liger else 0.5 if setup.fusion.active else 0.7
        matmuls = self.attention.get(setup.attention.backend, 1) * (1 if setup.packed else 1.2)
        scale = 1.3 if setup.checkpointing.mode is CheckpointMode.full else 1
        host = 0 if setup.graphs.active else self.launches_s * (0.5 + memory) * (1 if setup.packed else 1.2)
        times = max(0, self.outside_layers_s + host - memory - matmuls), memory, matmuls
        return dict(zip(Bound, (scale * seconds for seconds in times), strict=True))

    def of(self, setup):
        return sum(self.parts(setup).values()), super().of(setup)[1]

    def shares(self, setup):
        return {bound: seconds / self.of(setup)[0] for bound, seconds in self.parts(setup).items()}

    def tried(self):
        """Which of the moves that a profile can rule out were timed, in their order."""
        found = []
        for setup in self.timed:
            moves = {"graphs": setup.graphs.active, "cudnn": setup.attention.backend is Backend.cudnn}
            moves |= {"liger": setup.kernels.liger, "compile": setup.compiled}
            found += [name for name, on in moves.items() if on and name not in found]
        return found


class PartlyWaiting(Profiled):
    """Only a step's small micro-batches wait for the host."""

    def parts(self, setup):
        return super().parts(setup) | {Bound.launches: 0 if setup.graphs.active else 0.11}


class SmallCard(World):
    """The longest example goes whole, and each way to save memory costs time."""

    def __init__(self, longest):
        super().__init__(1)
        self.longest, self.liger, self.compiled, self.cudnn = longest, 1.05, 1.2, 1.2

    def of(self, setup):
        tokens, offload, tile = max(self.longest, setup.budget_tokens), setup.offload, setup.tiling.tokens
        kept = kept_tokens(setup)
        seconds = super().of(setup)[0] * 1.02**offload.of_activations * 1.02 ** bool(tile) * 1.3**offload.of_optimizer
        gb = 6 + 4 * (not offload.of_optimizer) + kept * self.gb_per_token + tokens * 1e-4 * (2 - setup.fusion.active)
        return seconds, gb + tokens * 5e-4 * (not offload.of_activations) + min(tokens, tile or tokens) * 2e-4


class Launching(Profiled):
    """Each micro-batch costs the host as long as `launch_tokens` cost the GPU, so small ones leave it waiting."""

    def __init__(self, seed, step, launch_tokens):
        super().__init__(launches_s=0)
        self.random.seed(seed)
        self.step, self.launch_tokens, self.counts_kept = step, launch_tokens, True
        self.pool_gb = 0  # that graphs add

    def parts(self, setup):
        parts = super().parts(replace(setup, checkpointing=Checkpointing(CheckpointMode.none)))
        kept = kept_tokens(setup)
        scale = (1 + 0.35 * max(0, 1 - kept / setup.budget_tokens)) * (FILL if setup.graphs.active else 1)
        micro_batches = 0 if setup.graphs.active else math.ceil(self.step / setup.budget_tokens)
        host = micro_batches * self.launch_tokens / self.step * (1 + parts[Bound.memory])
        parts[Bound.launches] = max(0, host - sum(parts.values()))
        return {bound: scale * seconds for bound, seconds in parts.items()}

    def of(self, setup):
        seconds, gb = super().of(setup)
        return seconds, gb + self.pool_gb * setup.graphs.active

    def best_like(self, setup, limit_gb):
        """The least time within the limit, over budgets, checkpointing, attention and graphs."""
        grid = product(
            map(Budget, SIZES),
            map(Checkpointing, (CheckpointMode.full, CheckpointMode.partial)),
            map(Attention, (Backend.flash, *self.attention)),
            map(Graphs, GraphKind),
        )
        setups = (replace(setup, budget=b, checkpointing=c, attention=a, graphs=g) for b, c, a, g in grid)
        costs = (self.of(each) for each in setups if not (each.graphs.active and each.attention.name == "cudnn"))
        return min(seconds for seconds, gb in costs if gb <= limit_gb)
