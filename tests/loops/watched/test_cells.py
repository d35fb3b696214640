"""`sweeper tune` on scripts that own their loops."""

import pytest
from command import report_in
from lab import rows
from own_loops import OWN_LOOP, assert_trains_the_same
from tuning import EXAMPLES, make_winner, tune

PLANTED = OWN_LOOP.with_name("planted_loop.py")
LOOPS = ["scaled", "autocast", "closure", "ema", "two_optimizers", "gan", "evaluates"]
OPTIONS = {
    "gpt2_loop": ["fusion=optimizer", "checkpointing=full"],
    "accelerate_loop": ["batching=packed", "fusion=lora"],
    "lightning_images": ["fusion.channels_last=true", "checkpointing=none"],
    "diffusion_lora": ["fusion.channels_last=true", "checkpointing=none"],
    "embeddings": ["batching=packed"],
}
QUICK_EXAMPLES = ("accelerate_loop",)


def _verdicts(home):
    return [row.verdict for row in rows(report_in(home / "out"))]


@pytest.mark.parametrize("kind", LOOPS)
def test_a_sound_setup_is_equivalent_and_a_planted_fault_is_different(tmp_path, kind):
    assert tune(tmp_path, OWN_LOOP, "fusion=optimizer", arguments=[kind]) == 0
    assert _verdicts(tmp_path) == ["equivalent"]
    assert not (tmp_path / "update.pt").exists()
    tune(tmp_path, PLANTED, "fusion=optimizer", arguments=[str(OWN_LOOP), kind], out="planted/out")
    assert _verdicts(tmp_path / "planted") == ["different"]


@pytest.mark.parametrize(
    "example", [pytest.param(name, marks=[] if name in QUICK_EXAMPLES else pytest.mark.slow) for name in OPTIONS]
)
def test_so_it_is_in_each_example(home, example):
    script = EXAMPLES / f"{example}.py"
    assert tune(home, script, *OPTIONS[example]) == 0
    assert _verdicts(home) == ["equivalent"]
    tune(home, PLANTED, *OPTIONS[example], arguments=[str(script)], out="planted/out")
    assert _verdicts(home / "planted") == ["different"]


def test_a_hook_sees_only_the_scripts_own_backward_passes(tmp_path):
    assert tune(tmp_path, OWN_LOOP, "fusion=optimizer", "checkpointing=none", arguments=["hooks_backward"]) == 0
    assert _verdicts(tmp_path) == ["equivalent"]


def test_a_search_finds_a_winner_that_trains_the_same(tmp_path):
    assert tune(tmp_path, OWN_LOOP, arguments=["plain"]) == 0
    make_winner(tmp_path / "out", "fusion=optimizer", "checkpointing=none", "compile=none")
    assert "fusion=optimizer" in assert_trains_the_same(tmp_path, "plain", out="out")


@pytest.mark.slow
def test_a_search_in_fp32_adds_a_yardstick_for_channels_last_and_re_times_nothing(tmp_path):
    moves = "search.moves=[['fusion.channels_last=true']]", "search.minutes=10"
    assert tune(tmp_path, OWN_LOOP, "+experiment=auto", *moves, arguments=["convolves"]) == 0
    cells = report_in(tmp_path / "out").cells
    assert {row.verdict for row in cells if "fusion.channels_last=true" in row.overrides} == {"equivalent"}
    assert not list(tmp_path.glob("out/cells/rematch*"))


def test_bf16_is_judged_against_fp32_when_it_is_asked_for(tmp_path):
    assert tune(tmp_path, OWN_LOOP, "precision=bf16", arguments=["plain"]) == 0
    assert _verdicts(tmp_path) == ["equivalent"]


def test_one_rank_stands_for_those_of_ddp(tmp_path):
    assert tune(tmp_path, OWN_LOOP, "checkpointing=full", arguments=["ddp"], launcher="torchrun") == 0
    assert _verdicts(tmp_path) == ["equivalent"]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("never_steps", "optimizer steps"),
        ("gradient_penalty", "it takes a double backward pass"),
        ("unseeded", "it builds different batches each time"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_the_cause(tmp_path, capsys, kind, cause):
    assert tune(tmp_path, OWN_LOOP, "fusion=optimizer", arguments=[kind]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
