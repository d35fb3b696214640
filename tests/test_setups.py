"""Each option acts, and computes the reference's step."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lab import SHAPES, row, rows

from sweeper.config import Timing
from sweeper.options import budget
from sweeper.records.examples import Example
from sweeper.worker.check import checked_step
from sweeper.worker.timing import Stopwatch


def example(length):
    return Example(np.arange(length) % 200, np.arange(length) > 0)


def saved_bytes(training, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        training.applied.loss(batch, 1)
    return sum(sizes)


def layer_calls(training, batch):
    calls = []
    with training.applied.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1)):
        training.backward([batch])
    return len(calls)


@pytest.mark.parametrize("name", SHAPES)
def test_setups_match_the_reference_on_each_architecture(lab, name):
    workload = lab.sweep(f"model={name}", "precision=fp32,bf16", "checkpointing=above", "budget=200", "attention=eager")
    assert [(cell.status, cell.verdict, cell.logic) for cell in workload.cells if cell.competes] == [
        ("ok", "equivalent", "passed")
    ] * 3
    assert row(workload, "precision=fp32").errors.grad < 1e-5 < row(workload, "precision=bf16").errors.grad


@pytest.mark.parametrize(
    ("option", "frozen", "trained", "computed"),
    [
        ("fp32", torch.float32, torch.float32, torch.float32),
        ("bf16", torch.bfloat16, torch.float32, torch.bfloat16),
        ("bf16-pure", torch.bfloat16, torch.bfloat16, torch.bfloat16),
        ("fp16", torch.float16, torch.float32, torch.float16),
    ],
)
def test_precision_sets_weights_and_arithmetic_but_spares_buffers(lab, option, frozen, trained, computed):
    training, steps = lab.build(f"precision={option}")
    model, seen = training.applied.model, []
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    training.step(steps.timed[0])
    assert {(weight.requires_grad, weight.dtype) for weight in model.parameters()} == {(False, frozen), (True, trained)}
    assert set(seen) == {computed}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert training.scaler.is_enabled() == (option == "fp16")


def test_fp16_lowers_its_loss_scale_until_the_gradient_is_finite(lab):
    training, steps = lab.build("precision=fp16")
    expected = checked_step(training, steps.check)
    training.discard()
    training.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    sketches = checked_step(training, steps.check)
    assert training.scaler.get_scale() < 2.0**26
    for name, gradient in expected.gradients.items():
        assert np.linalg.norm(sketches.gradients[name] - gradient) < 0.01 * np.linalg.norm(gradient)


def test_checkpointing_trades_work_for_memory_only_where_it_should(lab):
    short, long = [example(100)], [example(101)]
    cells = {mode: lab.build(f"checkpointing={mode}", "budget=100")[0] for mode in ("none", "above", "full")}
    calls = {mode: (layer_calls(training, short), layer_calls(training, long)) for mode, training in cells.items()}
    assert calls == {"none": (1, 1), "above": (1, 2), "full": (2, 2)}
    assert saved_bytes(cells["above"], short) == saved_bytes(cells["none"], short)
    assert saved_bytes(cells["above"], long) == saved_bytes(cells["full"], long) < saved_bytes(cells["none"], long) / 5


def test_full_logits_never_exist(lab):
    training, _ = lab.build()
    training.applied.loss_chunk = 32
    positions = []
    training.applied.model.lm_head.register_forward_hook(
        lambda m, a, logits: positions.append(logits.shape[:-1].numel())
    )
    training.backward([[example(300)]])
    assert max(positions) == 32


def test_options_that_cannot_act_here_say_why(lab):
    workload = lab.sweep("model=gemma", "precision=tf32,fp32", "kernels=liger,none", "attention=sdpa")
    assert {(cell.status, cell.reason) for cell in rows(workload)} == {
        ("unsupported", "Liger needs a GPU"),
        ("unsupported", "TF32 needs a GPU"),
        ("unsupported", "sdpa cannot compute this model's attention"),
    }
    assert workload.cell(workload.winner).options["attention"] == "eager"


@given(st.lists(st.integers(2, 3000), min_size=1, max_size=60), st.integers(1, 5000))
def test_a_split_keeps_every_example_and_the_budget(lengths, tokens):
    batches = budget.split_padded([range(length) for length in lengths], tokens)
    assert sorted(len(item) for batch in batches for item in batch) == sorted(lengths)
    assert all(len(batch) == 1 or len(batch) * max(map(len, batch)) <= tokens for batch in batches)


def test_a_split_groups_by_length():
    batches = budget.split_padded([range(length) for length in (100, 4000, 110, 3900, 90)], 16384)
    assert [[len(item) for item in batch] for batch in batches] == [[4000, 3900], [110, 100, 90]]


def test_the_memory_probe_finds_the_largest_batch_that_escapes_checkpointing(lab):
    training, _ = lab.build("checkpointing=above", "checkpointing.threshold=200", "budget=600")
    batches = training.applied.worst_batches([example(n) for n in (30, 100, 150, 290, 700)], step_tokens=1000)
    assert {(len(batch), len(batch[0])) for batch in batches} == {(1, 700), (4, 150), (1, 150), (2, 100)}


def test_tokens_per_second_agree_with_a_stopwatch(lab):
    training, _ = lab.build("budget=1000")
    steps = [[example(60), example(50)], [example(90)]]
    model = training.applied.model
    entries, updates = [], []
    model.register_forward_pre_hook(lambda *_: entries.append(time.perf_counter()) or time.sleep(0.1))
    training.optimizers[0].register_step_post_hook(lambda *_: updates.append(time.perf_counter()))

    speed = Stopwatch(training).measure(steps, Timing(passes=3, seconds=0), announce=lambda phase: None)

    # Two stopwatches that bracket the timed steps, however busy the machine. The first two steps are the warm-up.
    inside, around = sum(updates[2:]) - sum(entries[2:]), time.perf_counter() - updates[1]
    assert len(entries) == len(updates) == 8
    assert 3 * 200 / around < speed.tokens_per_s < 3 * 200 / inside
    assert speed.padding == pytest.approx(10 / 210)
