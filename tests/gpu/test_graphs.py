"""`graphs=cuda` against the same setup without graphs, in all the ways in which trainers call a model."""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import Job, adapted, bare, installed, live_shadows, token_rows, tokenizer, winner
from torch import nn

from sweeper.batching.inputs import collate
from sweeper.errors import Unsupported
from sweeper.options.graphs import replayer as graphs
from sweeper.records import Example

pytestmark = [pytest.mark.ampere, pytest.mark.filterwarnings("ignore:The winner was found for another job")]
SHAPE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.02}
EAGER = {"precision": {"dtype": "bf16"}, "attention": {"backend": "flash"}, "fusion": {"triton": True}}
EAGER |= {"budget": {"tokens": 4096}, "checkpointing": {"mode": "none"}}
GRAPHED = EAGER | {"graphs": {"kind": "cuda"}}
BF16 = 0.02


def examples(*lengths):
    return [Example.all_labelled(np.random.default_rng(length).integers(10, 200, length)) for length in lengths]


class Subject:
    def __init__(self, groups=GRAPHED, dropout=0.0, dtype=torch.float32, **more):
        torch.manual_seed(0)
        self.model = adapted(bare("qwen3", **SHAPE), r=16, lora_dropout=dropout).to("cuda", dtype).train()
        self.applied = installed(self.model, winner(**groups | more))
        self.replayer, self.layer = self.model.get_decoder().forward, self.model.get_decoder().layers[0]

    def loss(self, *lengths):
        return self.applied.loss(examples(*lengths), 100).share

    def gradient(self, *batches):
        for lengths in batches:
            self.loss(*lengths).backward()
        gradient = torch.cat([weight.grad.flatten() for weight in self.model.parameters() if weight.grad is not None])
        self.model.zero_grad()
        return gradient


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("checkpointing", ["none", "full"])
def test_replays_of_other_batches_accumulate_the_eager_gradient(checkpointing):
    graphed, eager = (Subject(groups, checkpointing={"mode": checkpointing}) for groups in (GRAPHED, EAGER))
    for batches in [[(300, 77)], [(200, 100, 60), (30, 5), (290, 31)], [(40,) * 9], [(700,), (300, 77)]]:
        assert error(graphed.gradient(*batches), eager.gradient(*batches)) < BF16
    assert graphed.replayer.replays == 7
    captures = graphed.replayer.captures
    graphed.gradient((310, 50), (650, 20))
    assert (graphed.replayer.captures, graphed.replayer.causes) == (captures, set())
    assert graphed.applied.pooled_bytes > 0


def test_adapters_in_16_bits_have_their_gradients_in_16_bits():
    pure = {"dtype": "bf16", "pure": True}
    graphed, eager = (Subject(groups, dtype=torch.bfloat16, precision=pure) for groups in (GRAPHED, EAGER))
    batches = (300, 77), (30, 5)
    assert error(graphed.gradient(*batches).float(), eager.gradient(*batches).float()) < BF16
    assert graphed.replayer.scratch.dtype is torch.bfloat16


@pytest.mark.parametrize("backend", ["flash", "triton"])
def test_a_row_of_short_examples_takes_several_fillers(backend):
    graphed, eager = (Subject(groups, attention={"backend": backend}) for groups in (GRAPHED, EAGER))
    for lengths in [(103,) * 20, (110,) * 20]:
        assert error(graphed.gradient(lengths), eager.gradient(lengths)) < BF16
    assert (graphed.replayer.replays, graphed.replayer.longest) == (2, 128)


def test_a_capture_works_while_something_holds_the_eager_passes(monkeypatch):
    held, own_call = [], graphs.Pass.__call__

    def holding(function, tensors):
        outputs = own_call(function, tensors)
        held.extend(() if torch.cuda.is_current_stream_capturing() else outputs)
        return outputs

    monkeypatch.setattr(graphs.Pass, "__call__", holding)
    assert error(Subject().gradient((300, 77)), Subject(EAGER).gradient((300, 77))) < BF16
    assert any(output.grad_fn for output in held)


def test_each_replay_draws_new_masks_and_recomputation_draws_the_same():
    graphed, eager = Subject(dropout=0.3, checkpointing={"mode": "full"}), Subject(EAGER, dropout=0.3)
    found = []
    for subject in (graphed, eager):
        torch.manual_seed(1)
        found.append([subject.gradient((200, 56)) for _ in range(3)])  # a whole bucket, so the masks are of one shape
    assert max(map(error, *found)) < BF16
    assert error(found[0][1], found[0][2]) > 10 * BF16


def test_a_capture_behind_queued_replays_keeps_the_cache_and_their_masks(monkeypatch):
    def gradient(subject):
        torch.manual_seed(1)
        torch.cuda._sleep(10**9)  # cycles
        return subject.gradient((600, 40), (600, 40), (200, 56))

    graphed, emptied = Subject(dropout=0.3), []
    graphed.gradient((600, 40), (100, 28))
    captures = graphed.replayer.captures
    monkeypatch.setattr("sweeper.kernels.graph.empty_cache", lambda: emptied.append(True))
    found = gradient(graphed)
    assert (emptied, graphed.replayer.captures) == ([], captures + 1)
    assert error(found, gradient(Subject(EAGER, dropout=0.3))) < BF16


def test_two_forward_passes_and_a_reference_pass_before_one_backward_pass():
    def gradient(subject):
        first, second = subject.loss(200, 40), subject.loss(190, 45)
        with torch.no_grad(), subject.model.disable_adapter():
            reference = subject.loss(200, 40)
        (first * (first.detach() - reference) + second).backward()
        return subject.gradient()

    graphed, eager = Subject(), Subject(EAGER)
    for _ in range(2):
        assert error(gradient(graphed), gradient(eager)) < 2 * BF16
    assert (graphed.replayer.replays, len(graphed.replayer.pools)) == (6, 3)


CHANGES = {
    "scale": lambda subject: subject.layer.self_attn.q_proj.scale_layer(9),
    "unfreeze": lambda subject: subject.layer.input_layernorm.float().requires_grad_(),
    "storage": lambda subject: setattr(w := subject.layer.mlp.up_proj.base_layer.weight, "data", 5 * w.data),
    "values": lambda subject: subject.layer.mlp.up_proj.lora_B.default.weight.data.mul_(9),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_reaches_the_next_step(name):
    graphed, eager = Subject(), Subject(EAGER)
    before = graphed.gradient((200, 40))
    for subject in (graphed, eager):
        CHANGES[name](subject)
    after = graphed.gradient((200, 40))
    assert error(after, eager.gradient((200, 40))) < BF16
    assert after.shape != before.shape or error(after, before) > 5 * BF16
    assert graphed.replayer.replays == 2


def test_a_later_hook_is_called_and_named():
    subject, calls = Subject(), []
    subject.gradient((200,))
    subject.layer.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="a module has a hook"):
        subject.gradient((200,), (200,))
    assert len(calls) == 2


def test_captures_are_bounded(monkeypatch):
    monkeypatch.setattr(
        "sweeper.options.graphs.replaying.MOST_CAPTURES", 3
    )  # the check, the largest that the pool is made for, and one more
    graphed, eager = Subject(), Subject(EAGER)
    with pytest.warns(UserWarning, match="3 graphs have been captured"):
        assert error(graphed.gradient((300,), (100,)), eager.gradient((300,), (100,))) < BF16
    assert (graphed.replayer.captures, graphed.replayer.replays) == (3, 1)


class Meddling(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls = factor, 0

    def forward(self, x):
        return x * self.factor(self, x)


def counted(module, x):
    module.calls += 1
    return module.calls


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda module, x: x.max().item(), "waits for the GPU"),
        (lambda module, x: float(torch.rand(())), "random numbers on the host"),
        (lambda module, x: np.random.rand(), "random numbers on the host"),
        (counted, "changes its own attributes"),
    ],
)
def test_what_a_replay_would_freeze_is_refused(factor, cause):
    subject = Subject()
    subject.model.get_decoder().norm = Meddling(factor)
    with pytest.raises(Unsupported, match=cause):
        subject.loss(100)


def test_a_retained_graph_gives_its_gradient_again():
    with (subject := Subject()).applied.autocast():
        hidden = subject.applied.head.hidden_states(collate(examples(100), subject.applied).inputs)
    weights = [weight for weight in subject.model.parameters() if weight.requires_grad]
    first = torch.autograd.grad(hidden[:, 0].sum(), weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(hidden[:, 0].sum(), weights), first, rtol=0.05, atol=1e-3)
    with pytest.raises(RuntimeError, match="a second time"):
        hidden.sum().backward()


def test_ddp_reduces_replayed_gradients(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        subject, expected = Subject(), Subject(EAGER).gradient((200, 40), (100,))
        subject.applied.apply("parallel", winner(parallel={"strategy": "ddp"}).setup.parallel)
        ddp, subject.replayer.replays = subject.applied.ddp, 0

        def double(_, bucket):
            (future := torch.futures.Future()).set_result(2 * bucket.buffer())
            return future

        ddp.register_comm_hook(None, double)
        for _ in range(2):
            with ddp.no_sync():
                ddp(examples(200, 40), 100).share.backward()
            ddp(examples(100), 100).share.backward()
            assert error(subject.gradient(), 2 * expected) < BF16
        assert subject.replayer.replays == 4
    finally:
        dist.destroy_process_group()


JOB = Job(lambda: adapted(bare("qwen3", **SHAPE)), rows=partial(token_rows, 18, 300), arguments={"use_cpu": False})


def replayer_of(live):
    return inspect.unwrap(live.applied.model.get_decoder().forward, stop=lambda each: hasattr(each, "replays"))


def test_in_a_trainer(tmp_path):
    with live_shadows() as built:
        JOB.compare(tmp_path, winner(**GRAPHED), 0.05, strict=True)
    assert [replayer_of(live).replays for live in built] == [1 + 3]  # the first is the start-up check's


def test_in_dpo(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{"prompt": "why " * n, "chosen": "so " * (30 - n), "rejected": "no" * 3 * n} for n in range(1, 19)]
    job = replace(JOB, trainer=trl.DPOTrainer, config=trl.DPOConfig, collator=None)
    job.rows, job.keywords = lambda: datasets.Dataset.from_list(rows), lambda _: {"processing_class": tokenizer()}
    with live_shadows() as built:
        ours, _ = job.compare(tmp_path, winner(**GRAPHED), 0.08)
    (replayer,) = map(replayer_of, built)
    assert (replayer.replays, replayer.causes) == (1 + 2 * 3, set())  # a step's two batches are merged
    assert not {"graphs", "batching"} & ours.applied.left_out.keys()
