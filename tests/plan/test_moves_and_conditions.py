"""Search moves over keys that are no group, and conditions that cannot be met."""

import pytest

from sweeper.errors import BadInput


def experiment(lab, **content):
    lab.option("experiment", "mine", content, "# @package _global_\n")
    return "+experiment=mine"


def test_moves_over_knobs_and_determinism_are_tried(lab):
    moves = [["+knobs.by_hand=true"], ["deterministic=true"]]
    lab.sweep(experiment(lab, knobs={"width": 8}, search={"moves": moves}), "task._target_=tasks.Regression")
    timed = [cell for cell in lab.manifest.cells if cell.parent]
    assert timed[0].choice.setup.knobs == {"width": 8, "by_hand": True}
    assert timed[1].choice.setup.deterministic
    assert [lab.folder.cell(cell.id).read_result().status for cell in timed] == ["ok", "ok"]


def test_a_move_keeps_the_other_knobs_and_is_spelt_as_it_can_be_typed(lab):
    moves = [["knobs.tile.rows=2"], ["+knobs.x=2"], ["+knobs.x=3"]]
    mine = experiment(lab, knobs={"tile": {"rows": 1, "columns": 4}}, search={"moves": moves})
    (request,) = lab.ask(mine, "+knobs.y=5").requests
    choice = request.candidates[0]
    for (move,) in request.search.moves:
        choice = choice.moved(move)
    assert choice.setup.knobs == {"tile": {"rows": 2, "columns": 4}, "x": 3, "y": 5}
    assert lab.ask(mine, *choice.overrides).requests[0].candidates[0].setup == choice.setup


@pytest.mark.parametrize("use", ["adapter.rank=2", "seed=1"])
def test_a_condition_on_another_workload_is_refused(lab, use):
    setups = {"A": {"use": [use]}, "B": {"when": {"equivalent": "A"}}}
    with pytest.raises(BadInput, match="B names A, which trains another workload"):
        lab.ask(experiment(lab, setups=setups))


def test_a_condition_on_a_control_is_refused_and_not_ignored(lab):
    with pytest.raises(BadInput, match="controls always run"):
        lab.ask(experiment(lab, controls={"C": {"when": {"equivalent": "A"}}}))
