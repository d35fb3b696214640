"""A surprise never ends a run, unless the run is strict."""

from itertools import count
from unittest.mock import patch

import pytest
import torch
from jobs import Job, adapted, batch_shapes, live_shadows, logged, token_rows, winner
from transformers import Trainer

from sweeper.errors import BadInput
from sweeper.kernels.lora import Fused
from sweeper.options.checkpointing import CheckpointMode

KEPT = winner(checkpointing={"mode": "none"})


class Own(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class ReadsPaddingLater(Trainer):
    calls = 0

    def compute_loss(self, model, inputs, **_):
        self.calls += 1
        outputs = model(**inputs)
        return outputs.loss + (self.state.global_step == 2) * outputs.logits.square().mean()


def failing_once(error, trainers, direction):
    """The fused LoRA raises this once in the second step, after some gradients have been added."""
    own, calls = getattr(Fused, direction), count()

    def failing(*args):
        if trainers[-1].state.global_step == 1 and next(calls) == 10:
            raise error
        return own(*args)

    return patch.object(Fused, direction, staticmethod(failing))


@pytest.mark.parametrize("trainer", [Trainer, Own])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_after_running_out_of_memory_the_rest_is_lean(trainer, direction, tmp_path):
    trainers = []
    with failing_once(torch.OutOfMemoryError(), trainers, direction), live_shadows() as built:
        ours, _ = Job(trainer=trainer, then=trainers.append).compare(
            tmp_path, winner(checkpointing={"mode": "none"}, budget={"tokens": 64})
        )
    assert [live.plan.setup.checkpointing.mode for live in built] == [CheckpointMode.none, CheckpointMode.full]
    assert sum("It is run again, under a leaner setup" in text for text in ours.warned) == 1


@pytest.mark.parametrize("trainer", [Trainer, Own])
def test_after_another_failure_the_rest_runs_as_written(trainer, tmp_path):
    trainers = []
    with failing_once(AssertionError("a kernel's limit"), trainers, "backward"):
        ours, _ = Job(trainer=trainer, then=trainers.append).compare(tmp_path, winner(budget={"tokens": 64}))
    assert "a kernel's limit" in ours.applied.left_out["fusion"]


def test_the_scripts_own_error_is_not_swallowed(tmp_path):
    class Stopping(Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            loss = super().compute_loss(*args, **kwargs)
            if self.calls == 3:
                raise StopIteration("enough")
            return loss

    with pytest.raises(StopIteration, match="enough"):
        Job(trainer=Stopping).run(tmp_path, winner())


def test_a_loss_that_first_reads_padding_late_gets_it(tmp_path):
    with batch_shapes() as shapes:
        ours, stock = Job(trainer=ReadsPaddingLater).compare(tmp_path, KEPT)
    assert [rows for rows, _ in shapes[-5:]] == [1, 1, 1, 3, 3]  # the second step, and the third with its repeat
    assert ours.calls == stock.calls + 1
    assert any("A micro-batch is run again with its padding" in text for text in ours.warned)
    with pytest.raises(BadInput):
        Job(trainer=ReadsPaddingLater).run(tmp_path, KEPT, strict=True)


READS_OUTSIDE_GRAPH = [
    torch.Tensor.detach,
    lambda logits: logits.data,
    torch.no_grad()(torch.abs),
    lambda logits: torch.tensor(logits.tolist()),
    lambda logits: torch.tensor(logits.numpy(force=True)),
]


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("read", READS_OUTSIDE_GRAPH)
def test_a_loss_that_reads_padding_outside_the_graph_gets_it(read, first_step, tmp_path):
    class Normalising(Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            if self.state.global_step < first_step:
                return outputs.loss
            return outputs.loss / read(outputs.logits).abs().mean()

    ours, _ = Job(trainer=Normalising).compare(tmp_path, KEPT)
    assert "padded positions" in ours.applied.left_out["batching"]


@pytest.mark.parametrize("first_step", [0, 2])
def test_one_that_logs_an_accuracy_over_real_tokens_stays_packed(first_step, tmp_path):
    torch._dynamo.utils.counters.clear()  # an earlier test may have compiled something

    class Logging(Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")[:, 1:]
            logits = model(**inputs).logits[:, :-1]
            if self.state.global_step >= first_step:
                with torch.no_grad():
                    self.log({"confidence": logits.softmax(-1)[labels != -100].amax(-1).mean().item()})
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)

    with batch_shapes() as shapes:
        ours, stock = Job(trainer=Logging).compare(tmp_path, KEPT)
    assert "batching" not in ours.applied.left_out
    assert shapes[-1][0] == 1
    assert logged(ours, "confidence") == pytest.approx(logged(stock, "confidence"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_one_that_is_compiled_keeps_its_padding_and_the_other_options(fullgraph, tmp_path):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()

    @torch.compile(backend="aot_eager", dynamic=True, fullgraph=fullgraph)
    def loss_of(logits, labels):
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return loss / logits.detach().abs().mean()

    class Compiling(Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            return loss_of(model(**inputs).logits, labels)

    ours = Job(trainer=Compiling).run(tmp_path, KEPT)
    torch.testing.assert_close(ours.update, Job(trainer=Compiling).run(tmp_path).update, rtol=1e-3, atol=1e-6)
    assert "padded positions" in ours.applied.left_out["batching"]
    assert "precision" not in ours.applied.left_out


def test_a_first_step_without_labels_costs_nothing_and_is_logged_as_by_the_trainer(tmp_path):
    def rows():
        return [row | {"labels": [-100] * len(row["labels"])} for row in token_rows(6)] + token_rows(12)

    job = Job(rows=rows, arguments={"train_sampling_strategy": "sequential"})
    stock, ours = job.run(tmp_path), job.run(tmp_path, winner())
    assert ours.applied.left_out == {}
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)
    torch.testing.assert_close(ours.update, stock.update, equal_nan=True)


def test_evaluation_gets_the_memory_of_the_16_bit_copies_when_it_runs_out(tmp_path):
    class Tight(Trainer):
        def prediction_step(self, *args, **kwargs):
            if built[-1] not in closed:
                raise torch.OutOfMemoryError
            return super().prediction_step(*args, **kwargs)

    closed = []
    job = Job(adapted, Tight, keywords=lambda _: {"eval_dataset": token_rows(3)})
    with live_shadows() as built, patch("sweeper.shadow.live.Live.close", lambda live: closed.append(live)):
        ours = job.run(tmp_path, winner(precision={"dtype": "bf16"}), eval_strategy="steps", eval_steps=2)
    assert len(logged(ours, "eval_loss")) == 2
    assert len(built) == 2
