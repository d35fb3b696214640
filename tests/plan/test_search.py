"""The search, against exhaustive grids on simulated costs with noise."""

from dataclasses import replace
from functools import cache, partial
from itertools import product

import pytest
from lab import Lab, row
from worlds import CARD, Launching, PartlyWaiting, Profiled, SmallCard, World

from sweeper.config import Lengths, Select
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.kernels import CUDNN_SHORTEST
from sweeper.options.attention import Attention, Backend
from sweeper.options.base import Bound
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.fusion import LoraPath
from sweeper.options.graphs import GraphKind, Graphs
from sweeper.options.kernels import LigerKernel
from sweeper.plan.cells import plan_study
from sweeper.plan.stages import next_stage


def never(setup):
    return False


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("search"))
    plan = cache(partial(lab.plan, "+experiment=auto", "timing.rematch_seconds=60"))

    def run(world, limit_gb, *overrides, minutes=None, faulty=never, refused=never, step=32768, longest=9654, most=40):
        planned = plan(*overrides)
        model = replace(planned.prepared.model, hidden=2560, layers=36)
        workload = replace(planned.prepared.workload, step_tokens=step)
        lengths = Lengths(200, longest)
        prepared = replace(planned.prepared, machine=CARD, model=model, workload=workload, lengths=lengths)
        settings = replace(lab.manifest.settings, select=Select(limit_gb))
        request = replace(planned.request, search=replace(planned.request.search, minutes=minutes))
        evidence = StudyResults(plan_study(request, prepared, settings), {}, {})
        while cells := next_stage(evidence, settings):
            evidence.study.cells += [cell for cell in cells if cell not in evidence.study.cells]
            for cell in cells:
                world.run(cell, evidence, faulty, refused)
            evidence = replace(evidence)
            assert len(evidence.study.cells) < most, [cell.id for cell in evidence.study.cells]
        report = judge(evidence, settings)
        return report, next(cell.choice.setup for cell in evidence.study.cells if cell.id == report.winner)

    return run


@pytest.mark.parametrize(("limit_gb", "counts_kept"), [(72, False), (40, False), (24, False), (72, True), (24, True)])
@pytest.mark.slow
def test_it_ends_within_3_percent_of_the_best_that_fits_in_few_cells(search, limit_gb, counts_kept):
    cells = []
    for seed in range(25):
        world = World(seed)
        world.counts_kept = counts_kept
        report, winner = search(world, limit_gb)
        seconds, gb = world.of(winner)
        assert gb <= limit_gb
        assert seconds <= 1.03 * world.best(limit_gb), seed
        cells += [cell for cell in report.cells if cell.competes]
    assert len(cells) / 25 < 14  # of a grid of 336
    assert sum(cell.status == "oom" for cell in cells) < 0.02 * len(cells)


@pytest.mark.parametrize("steps", [[0.5, 1.5], [1.5, 0.5]])
def test_a_cell_that_stops_early_is_ranked_by_the_step_that_it_shares_with_its_leader(search, kind_world, steps):
    kind_world.steps, kind_world.compiled = steps, 0.9  # half as slow again as Liger
    report, winner = search(kind_world, 72)
    assert kind_world.of(winner)[0] <= 1.03 * kind_world.best(72)
    (stopped,) = (cell for cell in report.cells if "stopped early" in (cell.reason or ""))
    (setup,) = (setup for setup in kind_world.timed if setup.compiled)
    assert stopped.tokens_per_s == pytest.approx(1000 / kind_world.of(setup)[0], rel=0.02)


@pytest.mark.parametrize(("counts_kept", "budgets"), [(False, [8192, 16384]), (True, [16384])])
def test_a_count_of_the_kept_activations_leads_straight_to_the_largest_budget(search, counts_kept, budgets):
    world = Profiled(launches_s=0)
    world.fixed_gb, world.gb_per_token, world.counts_kept = 11, 0.0033, counts_kept
    search(world, 72)
    kept = [setup.budget_tokens for setup in world.timed if setup.checkpointing.mode is CheckpointMode.partial]
    assert list(dict.fromkeys(kept)) == budgets


@pytest.mark.parametrize(("fused", "packs_alone"), [(0.5, False), (0.9, True), (1.1, True)])
def test_packing_gets_a_cell_of_its_own_unless_it_gains_clearly_with_fusion(search, kind_world, fused, packs_alone):
    kind_world.fused = fused
    _, winner = search(kind_world, 72)
    assert any(setup.packed and not setup.fusion.active for setup in kind_world.timed) is packs_alone
    assert (winner.packed, winner.fusion.triton) == (True, fused < 1)


@pytest.mark.parametrize(("limit_gb", "first_budget"), [(40, 4096), (30, 16384)])
def test_with_room_for_a_whole_step_the_first_move_ends_checkpointing_too(search, limit_gb, first_budget):
    world = Profiled(launches_s=10)
    world.fixed_gb = 8
    _, winner = search(world, limit_gb, step=2000, longest=380)
    _, first, *later = world.timed
    assert (first.packed, first.fusion.triton, first.budget_tokens) == (True, True, first_budget)
    assert (first.checkpointing.name == "full") is (first_budget == 16384)
    assert {setup.checkpointing.name for setup in later} == {"partial"}
    assert (winner.budget_tokens, winner.graphs.active) == (4096, True)


def test_with_room_for_a_busy_micro_batch_it_times_no_fused_setup_that_checkpoints_all(search):
    world = Profiled(launches_s=0)
    world.fixed_gb, world.resting_gb, world.gb_per_token = 9, 9, 0.002
    search(world, 50)
    assert [setup.checkpointing.name for setup in world.timed] == ["full", "partial", "partial"]
    assert world.roles.count("twin") == 1  # cuDNN shares that of flash


def test_the_gain_from_ending_checkpointing_hides_no_loss_from_fusion(search, kind_world):
    kind_world.packed, kind_world.fused = 0.7, 1.1
    _, winner = search(kind_world, 72, step=2000, longest=380)
    baseline, first = kind_world.timed[:2]
    assert first.fusion.triton
    assert kind_world.of(baseline)[0] / kind_world.of(first)[0] > 1.5
    assert (winner.packed, winner.fusion.triton, winner.checkpointing.name) == (True, False, "partial")


@pytest.mark.parametrize("obstacle", ["refused", "faulty"])
@pytest.mark.parametrize("move", ["fusion", "checkpointing"])
def test_if_one_of_the_first_three_moves_fails_it_keeps_the_others(search, obstacle, move):
    def made(setup):
        return {"fusion": setup.fusion.triton, "checkpointing": setup.checkpointing.name == "partial"}

    _, winner = search(Profiled(launches_s=10), 72, step=2000, longest=380, **{obstacle: lambda s: made(s)[move]})
    assert made(winner) == {name: name != move for name in ("fusion", "checkpointing")}
    assert (winner.packed, winner.graphs.active) == (True, True)


def test_a_whole_step_that_needs_more_than_was_guessed_gives_way_to_what_fits(search, kind_world):
    kind_world.gb_per_token = 0.05
    report, winner = search(kind_world, 72, step=2000, longest=380)
    assert any(cell.status == "oom" and "budget=4k" in cell.overrides for cell in report.cells)
    assert kind_world.of(winner)[0] <= 1.03 * kind_world.best(72)


def test_under_a_tight_limit_it_runs_no_cell_that_cannot_gain(search):
    for seed in range(10):
        world = World(seed)
        search(world, 24)
        shared = [setup for setup in world.timed if setup.checkpointing.threshold]
        assert all(setup.threshold_tokens >= setup.budget_tokens / 10 for setup in shared), seed
        for setup in shared:  # a micro-batch of just the kept tokens needs less
            assert world.of(replace(setup, budget=Budget(setup.threshold_tokens)))[1] <= 24, seed


@pytest.mark.parametrize(("resting_gb", "park"), [(9, False), (None, True)])
def test_retimed_cells_wait_on_the_host_only_if_the_card_cannot_hold_them(search, kind_world, resting_gb, park):
    kind_world.fixed_gb, kind_world.gb_per_token, kind_world.resting_gb = 30, 1e-5, resting_gb
    kind_world.cudnn = 0.99
    search(kind_world, 72)
    assert kind_world.retimings[0].park is park


def test_retiming_does_not_send_it_down_another_path(search):
    for seed in range(10):
        world = World(seed)
        world.cudnn, world.compiled = 1, 1.2  # noise alone says whether cuDNN gains, and no later move outruns it
        search(world, 72)
        assert "candidate" not in world.roles[world.roles.index("rematch") :], seed


def test_the_path_from_baseline_to_winner_multiplies_up_to_the_speedup(search):
    report, _ = search(World(1), 72)
    total = 1
    for step in report.way:
        total *= step.gain
    assert [step.change for step in report.way[:2]] == ["baseline", "attention=flash batching=packed"]
    assert total == pytest.approx(report.speedup)


def test_a_leader_that_fails_its_twin_does_not_win(search):
    world = World(1)
    world.liger, world.compiled = 0.6, 1.2
    report, winner = search(world, 72, faulty=lambda setup: bool(setup.kernels.liger))
    assert not winner.kernels.liger
    assert winner.checkpointing.mode is CheckpointMode.partial
    assert any("every cell with kernels=liger-all fails" in (cell.reason or "") for cell in report.cells)


@pytest.mark.parametrize(
    ("faulty", "lesser_forms"),
    [(lambda setup: setup.fusion.triton, 1), (lambda setup: setup.fusion.lora is LoraPath.fused, 6)],
)
def test_an_early_move_that_fails_its_twin_costs_one_wasted_climb_and_no_more(search, faulty, lesser_forms):
    world = World(0)
    world.fused = 0.9  # a gain within the noise would let chance end the lesser forms early
    _, winner = search(world, 72, faulty=faulty, most=34 + 2 * lesser_forms)
    assert not faulty(winner)
    assert winner.checkpointing.mode is CheckpointMode.partial
    assert world.roles.count("candidate") <= 2 * 7 + lesser_forms
    assert world.roles.count("rematch") <= 2


@pytest.fixture
def kind_world():
    world = World(1)
    world.packed, world.fused, world.liger, world.compiled, world.cudnn = 0.8, 0.8, 0.6, 1.2, 1.2
    return world


@pytest.mark.parametrize("obstacle", ["refused", "faulty"])
def test_it_keeps_the_part_of_liger_that_works(search, kind_world, obstacle):
    _, winner = search(kind_world, 72, **{obstacle: lambda setup: LigerKernel.rope in setup.kernels.liger})
    assert winner.kernels.liger == [LigerKernel.rms_norm, LigerKernel.swiglu]


def test_it_packs_on_a_card_without_flash_attention(search, kind_world):
    _, winner = search(kind_world, 72, refused=lambda setup: setup.attention.backend in (Backend.flash, Backend.cudnn))
    assert (winner.packed, winner.attention.backend) == (True, Backend.sdpa)


def test_in_fp16_it_fuses_the_loss_too(search, kind_world):
    _, winner = search(kind_world, 72, "baseline.precision=fp16")
    assert (winner.fusion.lora, winner.fusion.optimizer, winner.fusion.loss) == (LoraPath.fused, True, True)


def test_a_move_that_is_only_slow_is_not_tried_in_its_lesser_forms(search, kind_world):
    kind_world.liger = kind_world.fused = 1.2
    report, _ = search(kind_world, 72)
    tried = {override for cell in report.cells for override in cell.overrides}
    assert {"kernels=liger-all", "fusion=triton"} <= tried
    assert not tried & {"kernels=liger", "fusion=all", "fusion.loss=false", "fusion=optimizer"}


def test_a_step_of_matmuls_gets_no_move_against_launches_or_memory(search):
    _, winner = search(world := Profiled(launches_s=0), 72)
    assert world.tried() == ["cudnn"]
    assert (winner.fusion.triton, winner.attention.backend) == (True, Backend.cudnn)


@pytest.mark.parametrize(("launches_s", "packs_alone"), [(0, True), (10, False)])
def test_a_small_gain_from_packing_and_fusion_is_enough_if_the_step_waits_for_the_host(search, launches_s, packs_alone):
    search(world := Profiled(launches_s, triton_fits=False), 72)
    baseline, both = world.timed[:2]
    assert 1 < world.of(baseline)[0] / world.of(both)[0] < 1.5
    assert any(setup.packed and not setup.fusion.active for setup in world.timed) is packs_alone


def test_what_a_replayed_step_still_waits_for_gets_no_move(search):
    world = Profiled(launches_s=10)
    world.outside_layers_s = 2
    _, winner = search(world, 72)
    assert world.shares(winner)[Bound.launches] > 0.4
    assert world.tried() == ["graphs", "cudnn"]


def test_a_step_that_waits_for_the_host_gets_graphs_first(search):
    _, winner = search(world := Profiled(launches_s=10), 72)
    assert (world.tried(), winner.graphs.active) == (["graphs", "cudnn"], True)


@pytest.mark.parametrize("launches_s", [0, 2.1, 2.5, 3, 10])
@pytest.mark.parametrize(
    ("longest", "attention"),
    [(380, {Backend.triton: 0.93}), (380, {Backend.triton: 1.07}), (9654, {Backend.cudnn: 0.7, Backend.triton: 1.3})],
)
def test_waiting_for_the_host_hides_no_gain_from_attention(search, launches_s, longest, attention):
    world = Profiled(launches_s)
    world.attention = attention
    _, winner = search(world, 72, longest=longest)
    by_hand = [(each, GraphKind.none) for each in (Backend.flash, *attention)]
    by_hand += [(each, GraphKind.cuda) for each in (Backend.flash, Backend.triton)]
    setups = (replace(winner, attention=Attention(each), graphs=Graphs(kind)) for each, kind in by_hand)
    assert world.of(winner)[0] <= 1.03 * min(world.of(setup)[0] for setup in setups)


@pytest.mark.parametrize(("longest", "backend"), [(380, Backend.triton), (9654, Backend.cudnn)])
def test_short_examples_get_our_attention_in_place_of_cudnns(search, longest, backend):
    search(world := Profiled(launches_s=0), 72, longest=longest)
    assert {setup.attention.backend for setup in world.timed if setup.packed} == {Backend.flash, backend}


def test_layers_that_our_kernels_leave_unfused_get_ligers(search):
    _, winner = search(world := Profiled(launches_s=0, triton_fits=False), 72)
    assert (world.tried(), bool(winner.kernels.liger)) == (["cudnn", "liger"], True)


def test_leaders_whose_pace_the_gpu_sets_are_not_retimed(search):
    for launches_s, retimed in ((0, False), (2, True)):
        search(world := Profiled(launches_s), 72, refused=lambda setup: setup.graphs.active)
        assert bool(world.retimings) is retimed


def test_graphs_do_not_keep_it_from_cudnn_which_cannot_run_under_them(search):
    world = PartlyWaiting(0)
    world.attention = {Backend.cudnn: 0.75}
    _, winner = search(world, 72)
    assert world.tried()[:2] == ["graphs", "cudnn"]
    assert (winner.attention.backend, winner.graphs.active) == (Backend.cudnn, False)


@pytest.mark.parametrize(("pool_gb", "budget"), [(0, 4096), (3, 2048)])
def test_small_micro_batches_that_lose_by_waiting_for_the_host_get_graphs(search, pool_gb, budget):
    world = Launching(0, step=32768, launch_tokens=8000)
    world.fixed_gb, world.gb_per_token, world.pool_gb, world.counts_kept = 10, 0.003, pool_gb, False
    _, winner = search(world, 24, longest=380)
    assert (winner.budget_tokens, winner.threshold_tokens, winner.graphs.active) == (budget, budget, True)


def test_small_micro_batches_that_keep_the_gpu_busy_get_no_graphs(search):
    world = Launching(0, step=32768, launch_tokens=500)
    world.fixed_gb, world.gb_per_token = 10, 0.003
    assert search(world, 24, longest=380)[1].budget_tokens == 4096
    assert world.tried() == []


@pytest.mark.parametrize(("step", "longest"), [(2000, 380), (8000, 380), (8000, 3000), (32768, 380), (32768, 9654)])
@pytest.mark.slow
def test_led_by_profiles_it_ends_within_3_percent_of_the_best_on_slow_hosts_and_small_cards_too(search, step, longest):
    for seed, (launch_tokens, limit_gb) in enumerate(product((500, 2000, 6000, 18000), (24, 40, 72))):
        draw = (world := Launching(seed, step, launch_tokens)).random.uniform
        world.gb_per_token, first = draw(0.001, 0.004), draw(0.6, 1.4)
        for_long = {Backend.cudnn: draw(0.8, 1), Backend.triton: draw(1, 1.3)}
        world.attention = for_long if longest >= CUDNN_SHORTEST else {Backend.triton: draw(0.9, 1.02)}
        world.steps = [first, 2 - first]
        _, winner = search(world, limit_gb, step=step, longest=longest)
        assert world.of(winner)[0] <= 1.03 * world.best_like(winner, limit_gb), (launch_tokens, limit_gb)


@pytest.mark.parametrize(("cudnn", "retimed"), [(0.99, False), (0.94, True)])
def test_a_gain_that_rough_timings_cannot_confirm_is_retimed_and_not_lost_in_a_tie(search, cudnn, retimed):
    world = Profiled(launches_s=0)
    world.attention, world.roughness = {Backend.cudnn: cudnn}, 0.01
    _, winner = search(world, 72)
    assert bool(world.retimings) is retimed
    assert world.of(winner)[0] <= 1.03 * min(world.of(setup)[0] for setup in world.timed)


@pytest.mark.parametrize(
    ("longest", "limit_gb", "offload", "tile"),
    [(40_000, 24, "activations", None), (120_000, 24, "activations", 4096), (150_000, 24, "all", 1024)],
)
def test_it_adds_up_savings_until_a_long_example_fits(search, longest, limit_gb, offload, tile):
    report, winner = search(SmallCard(longest), limit_gb, longest=longest)
    assert report.cell(report.baseline).exceeds(limit_gb)
    assert (winner.offload.mode, winner.tiling.tokens, winner.fusion.triton) == (offload, tile, True)


def test_it_offloads_to_get_a_larger_budget_back(search):
    _, winner = search(SmallCard(500), 12.6, longest=500)
    assert (winner.offload.mode, winner.budget_tokens > 2048) == ("activations", True)


def test_setups_that_run_alike_are_one_cell(search, kind_world):
    kind_world.gb_per_token = 1e-4
    start = "batching=packed", "checkpointing=none", "budget=8k"
    _, winner = search(kind_world, 72, *start, step=2000, longest=380)
    packed = [setup for setup in kind_world.timed if setup.packed]
    assert {(setup.budget_tokens, setup.checkpointing.name, setup.attention.name) for setup in packed} == {
        (8192, "none", "flash"),
        (8192, "none", "triton"),
    }
    assert winner.kernels.liger


def test_its_budget_holds_a_step_that_ends_past_step_tokens(search, kind_world):
    assert search(kind_world, 72, step=2000, longest=380)[1].budget_tokens == 4096


def test_the_time_limit_stops_it_with_a_checked_winner(search):
    report, _ = search(World(1), 72, minutes=4.5)
    assert sum(cell.competes for cell in report.cells) == 3
    assert any("used up its 4.5 minutes" in warning for warning in report.warnings)


def test_a_real_search_skips_what_cannot_run_here(lab):
    moves = "search.moves=[[batching=packed],[kernels=liger-all],[memory]]".replace("=packed", "\\=packed")
    workload = lab.sweep("+experiment=auto", moves.replace("=liger", "\\=liger"))
    assert workload.winner
    assert {cell.status for cell in workload.cells} == {"ok"}
    assert row(workload, "batching=packed", "checkpointing=full").verdict == "equivalent"
    assert any("checkpointing=partial" in cell.overrides for cell in workload.cells)
