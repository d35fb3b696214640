"""parallel=fsdp on real gloo ranks, against the one-process reference."""

from contextlib import contextmanager

import numpy as np
import peft
import pytest
import ranks
import sharding
import torch
from checkpoints import build_model, save
from lab import SHAPES, TASK, row, rows
from model_types import LENGTHS
from transformers import AutoConfig, AutoModelForCausalLM
from undoing import assert_same

from sweeper.kernels import noise
from sweeper.records import Job

pytestmark = pytest.mark.xdist_group("fsdp")
CPU = torch.device("cpu")
FSDP = "parallel=fsdp", "model=llama", "data.max_length=150", "budget=150"
FULL = *FSDP, "adapter=full"


@pytest.fixture(scope="module")
def two():
    with ranks.started(2) as call:
        yield call


@pytest.fixture(scope="module")
def three():
    with ranks.started(3) as call:
        yield call


def assert_equivalent(cells, count=1):
    assert [(cell.verdict, cell.status) for cell in cells] == [("equivalent", "ok")] * count, [c.reason for c in cells]
    assert all(cell.logic == "passed" for cell in cells if cell.options["precision"] == "fp32")


@pytest.mark.parametrize(
    "overrides",
    [
        "adapter=lora adapter.dropout=0.1",
        "model=qwen3 fusion=all batching=packed checkpointing=none",  # its head is its embedding
        "model=moe fusion=all adapter=lora",
        "tiling.tokens=40 fusion=all",
        "model=gpt2 precision=fp16 parallel.reshard=false",
        "precision=bf16 parallel.reduce_dtype=bf16 check.logic=all",
        "kernels.patch=patches.honest_loss",
    ],
)
@pytest.mark.slow
def test_two_ranks_match_the_one_process_reference(lab, two, overrides):
    workload = ranks.sweep(lab, two, *FULL, *overrides.split())
    assert_equivalent(rows(workload))
    assert row(workload, role="reference").processes == 1
    assert len(lab.folder.cell(row(workload).id).read_result().rank_peaks_gb) == 2


@pytest.mark.slow
def test_three_unequal_ranks_match_it_and_its_losses(lab, three):
    (lab.path / "lengths.csv").write_text("tokens,labelled_last\n" + "140,9\n30,25\n20,3\n31,30\n25,2\n22,20\n" * 9)
    data = "data=benchmark", f"data.lengths={lab.path / 'lengths.csv'}", "step_tokens=260", "budget=40"
    workload = ranks.sweep(lab, three, *FULL, *data, "optimizer.lr=1e-2", "parallel.reshard=true,false")
    assert_equivalent(rows(workload), 2)
    freed, kept = (row(workload, f"parallel.reshard={each}") for each in ("true", "false"))
    assert ("1 of FSDP's 4 units" in " ".join(freed.proofs), "4 of FSDP's 4" in " ".join(kept.proofs)) == (True, True)
    own, plain = (lab.folder.cell(key).read_result().speed.losses for key in (freed.id, workload.baseline))
    assert own == pytest.approx(plain, rel=1e-4)
    assert plain[-1] < 0.99 * plain[0]

    job = lab.folder.cell(freed.id).read_job()
    counts, labels = zip(
        *three(sharding.micro_batches_and_labels, job, lab.folder.read_steps(job.prepared.id).check), strict=True
    )
    assert min(len(set(counts)), len(set(labels))) > 1


@pytest.mark.parametrize("model", ["model=moe", "model=llama adapter.dropout=0.1 adapter=lora"])
@pytest.mark.slow
def test_a_sharded_reference_judges_one_process(lab, two, model):
    workload = ranks.sweep(lab, two, *FULL, *model.split(), "parallel=none,ddp", "shard_reference=true")
    assert_equivalent(rows(workload), 2)
    assert row(workload, role="reference").processes == 2


@contextmanager
def planted(call, fault):
    call(sharding.plant, fault)
    try:
        yield
    finally:
        call(sharding.plant, None)


@pytest.mark.parametrize("fault", sharding.FAULTS)
@pytest.mark.slow
def test_a_planted_fault_is_caught(lab, two, fault):
    with planted(two, fault):
        cell = row(ranks.sweep(lab, two, *FULL))
    assert (cell.verdict, cell.logic) == ("different", "failed"), cell.reason
    is_stale = fault in sharding.STALE
    assert ("in a later step" in cell.reason) == is_stale
    assert (lab.folder.cell(cell.id).read_result().update.error > 0.05) == (fault == sharding.STALE[0])


def test_a_task_whose_ranks_reach_different_weights_trains_alike(lab, two):
    task = "task._target_=sharding.Branches", "step_tokens=60", "optimizer.lr=1e-2", "optimizer.weight_decay=1"
    workload = ranks.sweep(lab, two, "parallel=fsdp", *task, "budget=1", "baseline.budget=1", "timing.steps=4")
    assert_equivalent(rows(workload))
    own, plain = (lab.folder.cell(key).read_result().speed.losses for key in (row(workload).id, workload.baseline))
    assert own == pytest.approx(plain, rel=1e-5)


def test_an_elementwise_optimizer_of_the_users_is_sharded(lab, two):
    assert_equivalent(rows(ranks.sweep(lab, two, TASK, "parallel=fsdp", "optimizer._target_=torch.optim.RMSprop")))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("task._target_=sharding.OneByOne", "did not call the same layers in the same order"),
        ("task._target_=sharding.ReadsALayersWeight", "it may read a layer's weight from outside"),
        (f"{TASK} optimizer._target_=torch.optim.Adafactor", "depends on other elements"),
        (f"{TASK} optimizer=muon", "Muon orthogonalises whole matrices"),
        (f"{TASK} parallel.offload=true", "needs a GPU"),
        (f"{TASK} parallel=ddp parallel.reshard=false", "parallel.reshard is an option of parallel=fsdp"),
    ],
)
def test_what_cannot_be_sharded_says_why(lab, two, overrides, reason):
    cell = row(ranks.sweep(lab, two, "parallel=fsdp", *overrides.split()))
    assert (cell.status, reason in cell.reason) == ("unsupported", True), cell.reason


@pytest.mark.parametrize("shape", [(1, 5), (4, 9000), (1001, 1100), (7, 31, 40)])
def test_summaries_do_not_depend_on_the_sharding(three, shape):
    whole = noise.normal("t", torch.Size(shape), 1.0, CPU).float()
    sketched, summed, *rest = sharding.summaries(whole.clone(), False)
    for own_sketch, own_sum, *own_rest in three(sharding.summaries, whole, True):
        np.testing.assert_allclose(own_sketch, sketched, rtol=1e-12)
        assert own_sum == summed
        assert_same(own_rest, rest)


@pytest.mark.parametrize("name", ["qwen3", "moe"])  # tied weights, and experts that are stacked as they load
def test_a_rank_loads_only_its_rows_of_a_checkpoint(lab, two, name):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name])).save_pretrained(lab.path / name)
    _, summed, logits = sharding.loaded(str(lab.path / name), False)
    for held, own_sum, own_logits in two(sharding.loaded, str(lab.path / name), True):
        assert (held, own_sum) == (0.5, summed)
        torch.testing.assert_close(own_logits, logits)


def test_a_checkpoint_trains_under_fsdp(lab, three):
    config = AutoConfig.for_model(**SHAPES["qwen2"])
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(lab.path / "saved", max_shard_size="20KB")
    (lab.path / "lengths.csv").write_text(LENGTHS)
    data = "data=benchmark", f"data.lengths={lab.path / 'lengths.csv'}", "step_tokens=160"
    assert_equivalent(rows(ranks.sweep(lab, three, *FULL, f"model={lab.path / 'saved'}", *data)))


@pytest.mark.parametrize(("vocabulary", "whole"), [(272, None), (None, ["lm_head"])])
@pytest.mark.slow
def test_a_saved_adapter_with_tokens_or_a_head_of_its_own_trains_under_fsdp(lab, two, vocabulary, whole):
    base = build_model("llama")
    base.name_or_path = base.config.name_or_path = str(save(base, lab.path / "base"))
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=whole, use_dora=True)
    peft.get_peft_model(base, config).save_pretrained(lab.path / "adapter", save_embedding_layers=bool(vocabulary))
    assert_equivalent(rows(ranks.sweep(lab, two, *FSDP, f"model={lab.path / 'adapter'}")))


def job_and_steps(lab, *overrides):
    study = lab.plan(*FULL, *overrides)
    job = Job(study.find("candidate"), study.prepared, str(lab.path), study.cells[0].id)
    return job, lab.folder.read_steps(study.prepared.id)


def test_it_is_undone_and_the_weights_keep_their_training(lab, two):
    two(sharding.undo, lab.path)
    job, steps = job_and_steps(lab)
    for first, trained, undone in two(sharding.trained_then_undone, job, steps.check):
        assert first != trained == undone


def test_ranks_short_of_room_take_their_fallbacks_beforehand(lab, two):
    job, steps = job_and_steps(lab, "checkpointing=none", "budget=400")
    (none, plain), (taken, lean) = (two(sharding.gradients_in, job, steps.check, gb)[0] for gb in (1, 0.003))
    assert (none, taken) == ([], ["memory: every layer was checkpointed", "memory: the budget was halved to 200"])
    torch.testing.assert_close(lean, plain)


def test_shards_wait_on_the_host_between_turns_of_retiming(lab, two):
    job, steps = job_and_steps(lab, "optimizer.lr=1e-2")
    (plain, held), (parked, left) = (two(sharding.losses_over_turns, job, steps.timed, p)[0] for p in (False, True))
    assert (parked, left) == (plain, 0)
    assert held > 0
    assert plain[-1] < plain[0]
