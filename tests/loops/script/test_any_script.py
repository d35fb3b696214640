"""Under `run`, a script that is drawn from the usual ways of writing one gives what it gives without."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from tuning import TRAIN, python, run

SCRIPT = TRAIN.with_name("drawn_script.py")
WINNER = Path(__file__).parents[2] / "released/tuned"  # packed, fused and checkpointed, in a script's own precision
CHOICES = {
    "loaded": [False, True],
    "trained": ["LoRA", "full", "partly frozen"],
    "precision": ["fp32", "bf16 weights", "autocast"],
    "dropout": [False, True],
    "evaluates": [False, True],
    "callback": ["nothing", "unfreezes", "writes a weight", "wraps a module"],
    "loss": ["stock", "own", "reference pass"],
    "trainers": [1, 2],
    "resumes": [False, True],
}
PLAINEST = {key: values[0] for key, values in CHOICES.items()}
BUSIEST = PLAINEST | {"loaded": True, "evaluates": True, "callback": "wraps a module", "loss": "reference pass"}
BUSIEST |= {"trainers": 2, "resumes": True}
# Of the weight change, and of a logged loss. Weights in bf16 round each small update in another direction.
TOLERANCES = {"fp32": (1e-3, 1e-3), "autocast": (0.05, 0.01), "bf16 weights": (0.25, 0.01)}
OTHER_MASKS = 0.6, 0.02  # packing draws them


def can_run(choices):
    resumes_its_optimizer = not (choices["resumes"] and choices["callback"] == "unfreezes")
    return resumes_its_optimizer and (choices["trained"] == "LoRA" or choices["loss"] != "reference pass")


scripts = st.fixed_dictionaries({key: st.sampled_from(values) for key, values in CHOICES.items()}).filter(can_run)


def outcome(start, *arguments, **options):
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, XDG_CACHE_HOME=home):
        status, output = start(Path(home), SCRIPT, *arguments, **options)
        assert status == 0, output[-3000:]
        return torch.load(Path(home, "outcome.pt")), output


def differences(choices, *violation, switches=None):
    """What the script's user could tell apart. With `switches`, a seed, the run tunes itself and switches at random."""
    plain, _ = outcome(python, json.dumps(choices))
    if switches is not None:
        ours, output = outcome(run, json.dumps(choices), str(switches), out=None)
        assert "step 2 is under" in output
        assert "failed" not in output, output
    else:
        ours, output = outcome(run, json.dumps(choices), *violation, out=WINNER)
    if not violation and switches is None:  # the winner has run, less what needs the stock step
        assert "sweeper: training with" in output
        assert not any(f"{group}:" in output or f"{group}," in output for group in ("batching", "attention")), output

    exact = ("dtypes", "classes", "names sweeper", "dropout", "calls", "files")
    found = [key for key in exact if ours[key] != plain[key]]
    of_update, of_loss = OTHER_MASKS if choices["dropout"] else TOLERANCES[choices["precision"]]
    if not (ours["update"] - plain["update"]).norm() < of_update * plain["update"].norm():
        found.append("update")
    if not all(torch.equal(weight, ours["frozen"][name]) for name, weight in plain["frozen"].items()):
        found.append("frozen")
    if losses(ours) != pytest.approx(losses(plain), rel=of_loss) or keys(ours) != keys(plain):
        found.append("logs")
    return found


def losses(found):
    return [entry[key] for entry in found["logs"] for key in ("loss", "eval_loss") if key in entry]


def keys(found):
    return [sorted(entry) for entry in found["logs"]]


@settings(max_examples=5, phases=[Phase.explicit, Phase.generate])
@given(scripts)
@example(BUSIEST)
@example(PLAINEST | {"loaded": True, "dropout": True, "precision": "autocast", "evaluates": True})
def test_nothing_tells_them_apart(choices):
    assert differences(choices) == []


@pytest.mark.slow
@settings(max_examples=50, phases=[Phase.generate])
@given(scripts)
def test_nothing_tells_many_more_apart(choices):
    assert differences(choices) == []


@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@given(scripts, st.integers(0, 1000))
@example(BUSIEST, 1)
def test_nor_does_a_switch_of_setups_at_any_step(choices, seed):
    assert differences(choices, switches=seed) == []


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(scripts, st.integers(0, 1000))
def test_nor_do_many_more_switches(choices, seed):
    assert differences(choices, switches=seed) == []


@pytest.mark.parametrize(
    ("violation", "found"),
    [
        ("an_option_stays_on_the_model", "names sweeper"),
        ("the_check_runs_the_users_loss", "calls"),
        ("the_precision_is_lowered", "update"),
        ("a_wrong_kernel_runs_unchecked", "update"),
    ],
)
def test_a_violation_of_each_rule_is_noticed(violation, found):
    assert found in differences(PLAINEST | {"loss": "own"}, violation)


def test_a_wrong_kernel_alone_is_not():
    assert differences(PLAINEST, "a_wrong_kernel") == []
