"""prefix=shared, under our step and under a trainer's own, against the same trainer without it."""

import json
from dataclasses import replace
from functools import partial

import pytest
from command import report_in
from forking import FAULTS, chats
from jobs import Job, adapted, bare, in_4_bits, live_shadows, winner
from lab import row
from transformers import Trainer, TrainerCallback
from trl_jobs import OWN_STEPS
from tuning import TRAIN, run, tune

pytestmark = pytest.mark.filterwarnings("ignore:The winner was found for another job")

SHARED = {"prefix": {"mode": "shared"}}
JOB = Job(rows=chats)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}


class Halving(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / 2


def saved_share(job, folder, **groups):
    """Of the tokens, in a training that is required to be the same."""
    with live_shadows() as built:
        ours, _ = job.compare(folder, winner(**SHARED | groups))
    assert "prefix" not in ours.applied.left_out
    sharing = built[-1].applied.sharing
    return 1 - sharing.computed / sharing.tokens


@pytest.mark.parametrize("trainer", [Trainer, Halving])
@pytest.mark.parametrize(
    "model",
    [
        adapted,
        bare,
        lambda: adapted(bare("mistral", sliding_window=12)),
        lambda: adapted(in_4_bits()),
        lambda: adapted(bare("mixtral", **EXPERTS), target_modules=["q_proj", "v_proj"]),
    ],
    ids=["LoRA", "every weight", "a window", "QLoRA", "experts"],
)
def test_it_trains_the_same_on_fewer_tokens(tmp_path, trainer, model):
    job = replace(JOB, model=model, trainer=trainer, rows=partial(chats, labelled_prompt=True))
    assert saved_share(job, tmp_path) > (0.45 if trainer is Trainer else 0.25)


def test_in_small_micro_batches_that_are_checkpointed(tmp_path):
    assert saved_share(JOB, tmp_path, budget={"tokens": 60}, checkpointing={"mode": "full"}) > 0.2


def test_a_preference_pair_shares_its_prompt(tmp_path):
    assert saved_share(OWN_STEPS["DPO"], tmp_path) > 0.15


def test_noise_on_the_embeddings_is_each_examples_own(tmp_path):
    job = replace(JOB, arguments={"neftune_noise_alpha": 5})
    assert saved_share(job, tmp_path, prefix={"mode": "shared", "with_dropout": True}) == 0


@pytest.mark.parametrize("accepted", [False, True])
def test_dropout_keeps_it_off_unless_that_is_accepted(tmp_path, accepted):
    job = replace(JOB, model=partial(adapted, lora_dropout=0.1))
    ours = job.run(tmp_path, winner(prefix={"mode": "shared", "with_dropout": accepted}))
    assert ("prefix.with_dropout=true" in ours.applied.left_out.get("prefix", "")) is not accepted


def test_dropout_that_begins_later_ends_the_sharing(tmp_path):
    counts = []

    class Schedule(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            counts.append((built[-1].applied.sharing.tokens, built[-1].applied.sharing.computed))
            model.get_decoder().layers[0].self_attn.attention_dropout = 0.1

    with live_shadows() as built:
        replace(JOB, keywords=lambda _: {"callbacks": [Schedule()]}).run(tmp_path, winner(**SHARED))
    first, *_, last = (tokens - computed for tokens, computed in counts)
    assert first == last > 0


@pytest.mark.parametrize(
    ("trainer", "fault"), [(Trainer, fault) for fault in FAULTS] + [(Halving, fault) for fault in FAULTS[:2]]
)
def test_the_start_up_check_catches_each_fault_even_if_the_first_batches_share_nothing(
    tmp_path, monkeypatch, trainer, fault
):
    fault(monkeypatch)
    ours, _ = Job(trainer=trainer).compare(tmp_path, winner(**SHARED))
    assert "prefix" in ours.applied.left_out
    assert "batching" not in ours.applied.left_out


def as_data(lab):
    path = lab.path / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, chats())))
    return f"data={path}"


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_sweep_proves_it_and_rejects_each_fault(lab, monkeypatch, fault):
    if fault:
        fault(monkeypatch)
    cell = row(lab.sweep("model=llama", as_data(lab), "batching=packed", "prefix=shared", "check.logic=all"))
    assert cell.verdict == ("different" if fault else "equivalent")
    assert any("were computed as" in proof for proof in cell.proofs)


@pytest.mark.parametrize(
    ("overrides", "why"),
    [(["model=llama"], "needs batching=packed"), (["model=qwen3.5", "batching=packed"], "cannot fork the state")],
)
def test_where_it_cannot_run_it_says_why(lab, overrides, why):
    cell = row(lab.sweep(as_data(lab), "prefix=shared", *overrides))
    assert (cell.status, why in cell.reason) == ("unsupported", True)


@pytest.mark.usefixtures("nothing_remembered")
@pytest.mark.parametrize(
    ("kind", "overrides", "shares", "advises"),
    [
        ("chats", [], True, False),
        ("plain", [], False, False),
        ("chats with dropout", [], False, True),
        ("chats with dropout", ["prefix.with_dropout=true"], True, False),
    ],
)
@pytest.mark.parametrize("command", ["run", pytest.param("tune", marks=pytest.mark.slow)])
def test_the_search_turns_it_on_from_the_data(tmp_path, command, kind, overrides, shares, advises):
    if command == "run":
        status, output = run(tmp_path, TRAIN, kind, out=None, overrides=["hydra.sweep.dir=out", *overrides])
        assert (status, "With prefix.with_dropout=true" in output) == (0, advises)
    else:
        assert tune(tmp_path, TRAIN, *overrides, arguments=[kind]) == 0
    report = report_in(tmp_path / "out")
    assert any("prefix=shared" in cell.overrides and cell.tokens_per_s for cell in report.cells) is shares
    assert any("prefix.with_dropout=true" in note for note in report.notes) is advises
