"""Which layout the reference takes, which one a search finds on simulated costs, and the scaling that is reported."""

from dataclasses import replace

import pytest
from lab import Lab

from sweeper.config import DeviceKind, Machine
from sweeper.errors import BadInput
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.options.parallel import Parallel, Strategy
from sweeper.plan.cells import plan_study
from sweeper.plan.stages import next_stage
from sweeper.records.results import Distances, Fingerprints, Memory, Result, Speed
from sweeper.report import wording

pytestmark = pytest.mark.xdist_group("layouts")
CARD = Machine(DeviceKind.cuda, "a card", 80)
ON_EIGHT = "adapter=full", "parallel.processes=8"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("layouts"))

    def planned(billions, *overrides, machine=CARD):
        study = lab.plan(*overrides)
        model = replace(study.prepared.model, parameters=int(billions * 1e9), hidden=4096, layers=32)
        workload = replace(study.prepared.workload, step_tokens=32768)
        prepared = replace(study.prepared, machine=machine, model=model, workload=workload)
        return plan_study(study.request, prepared, lab.manifest.settings), lab.manifest.settings

    return planned


def simulate(study, settings, seconds, activations_gb=8):
    """Run a study in which only the layout decides a cell's speed and memory."""
    results = StudyResults(study, {}, {})
    while cells := next_stage(results, settings):
        study.cells += [cell for cell in cells if cell not in study.cells]
        for cell in cells:
            setup = cell.choice.setup
            gb, taken = activations_gb + setup.parallel.state_gb(study.prepared.context(setup)), seconds(setup.parallel)
            result = Result("oom" if cell.timing and gb > CARD.memory_gb else "ok", machine=CARD)
            if result.status == "ok":
                result.fingerprints = Fingerprints("w", "e", cell.id)
                error = 1e-6 if setup.precision.exact else 0.05
                results.distances[cell.id] = Distances([], 0, 0, [], ["w"], [1], [1], [1], [error], [])
            if result.status == "ok" and cell.timing:
                result.speed, result.memory = Speed([1000], [taken], [[taken], [1.001 * taken]], 0), Memory(gb, gb)
                result.rank_peaks_gb = [gb - rank for rank in range(cell.processes)]
            results.by_cell[cell.id] = result
        results = replace(results)
    return judge(results, settings)


@pytest.mark.parametrize(
    ("billions", "overrides", "machine", "ranks"),
    [
        (1, "parallel=fsdp baseline.parallel=fsdp", CARD, 1),
        (7, "parallel=zero", CARD, 8),
        (7, "parallel=fsdp adapter=lora", CARD, 1),
        (70, "parallel=fsdp adapter=lora", CARD, 8),
        (7, "parallel=zero optimizer=muon", CARD, 1),
        (7, "parallel=fsdp shard_reference=false", CARD, 1),
        (1, "parallel=ddp shard_reference=true", CARD, 8),
        (1, "parallel=fsdp baseline.parallel=fsdp", Machine(DeviceKind.cuda), 8),
        (1, "parallel=fsdp baseline.parallel=ddp", Machine(DeviceKind.cuda), 1),
    ],
)
def test_the_reference_is_sharded_only_if_it_must_be(plan, billions, overrides, machine, ranks):
    study, _ = plan(billions, *ON_EIGHT, *overrides.split(), machine=machine)
    expected = Parallel(Strategy.fsdp, ranks) if ranks > 1 else Parallel()
    assert [study.find(role).choice.setup.parallel for role in ("reference", "yardstick")] == [expected] * 2


def test_a_sharded_reference_needs_several_processes(plan):
    with pytest.raises(BadInput, match="needs cells of several processes"):
        plan(1, "shard_reference=true")


def sharding_costs(layout):
    return 1 + (layout.strategy is Strategy.zero) / 10 + layout.shards * (0.3 + layout.reshard / 5) + layout.offload


def sharding_gains(layout):
    return 2 - layout.shards / 2 - (layout.reduce_dtype == "bf16") / 4 - layout.reshard / 8 + layout.offload


@pytest.mark.parametrize(
    ("billions", "seconds", "activations_gb", "expected"),
    [
        (1, sharding_costs, 8, "parallel=ddp"),
        (1, sharding_gains, 8, "parallel=fsdp parallel.reduce_dtype=bf16"),
        (5, sharding_costs, 8, "parallel=zero"),
        (3, sharding_costs, 30, "parallel=zero"),  # DDP was predicted to fit, and does not
        (14, sharding_costs, 8, "parallel=fsdp parallel.reshard=false"),
        (70, sharding_costs, 8, "parallel=fsdp parallel.offload=true"),
    ],
)
@pytest.mark.slow
def test_the_search_finds_the_fastest_layout_that_fits(plan, billions, seconds, activations_gb, expected):
    report = simulate(*plan(billions, "+experiment=auto", *ON_EIGHT), seconds, activations_gb)
    words = {word for word in report.cell(report.winner).overrides if word.startswith("parallel")}
    assert words == {*expected.split(), "parallel.processes=8"}
    assert {row.processes for row in report.cells if row.competes} == {8}


def test_a_search_on_one_device_tries_no_layout(plan):
    report = simulate(*plan(1, "+experiment=auto", "adapter=full"), sharding_gains)
    assert {row.options["parallel"] for row in report.cells} == {"none"}


def test_scaling_is_against_the_smallest_layout_that_fits(plan):
    grid = "adapter=full", "parallel=fsdp", "parallel.processes=2,4,8", "baseline.parallel=fsdp", "budget=2k"
    report = simulate(*plan(14, *grid), lambda layout: 1 / layout.processes + 1 / 8)
    two, four, eight = sorted((row for row in report.cells if "candidate" in row.roles), key=lambda row: row.processes)
    assert (two.status, two.scaling, four.scaling, eight.scaling_against) == ("oom", None, 1, four.id)
    assert eight.scaling == pytest.approx(0.75)
    assert "Peak GB of each rank: 64.0, 63.0, 62.0, 61.0" in " ".join(wording.findings(report))
