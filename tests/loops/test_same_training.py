"""Whatever a user's trainer, model or collator does, a winner leaves the weight update as it was."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from jobs import Job, adapted, bare, batch_shapes, padded, token_rows, winner
from peft import AdaLoraConfig, PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    T5Config,
    Trainer,
    TrainerCallback,
)
from transformers.trainer_pt_utils import LabelSmoother

from sweeper.errors import BadInput

STEP = {"budget", "fusion"}  # what a trainer that keeps its own step goes without
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


class Halving(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs, 2 * num_items_in_batch)


class Curriculum(Trainer):
    """Its first step is the usual one, so no comparison at the start can tell."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (1 + self.state.global_step)


class SkippingEvenLabels(Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(inputs | {"labels": inputs["labels"].where(inputs["labels"] % 2 == 1, -100)})


class AfterFirstStep(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 1:
            self.act(model, optimizer)


class TwoPoint(torch.optim.SGD):
    """As a schedule-free optimizer does, it holds other weights for evaluation, and refuses to step on those."""

    training = False

    def train(self):
        self.training = True

    def eval(self):
        self.training = False

    def step(self, closure=None):
        assert self.training
        return super().step(closure)


def start_neftune(model, _):
    from transformers.integrations.neftune import activate_neftune  # transformers 4 has it elsewhere

    activate_neftune(model, 10)


def later(act):
    return {"keywords": lambda _: {"callbacks": [AfterFirstStep(act)]}}


def unfreeze(model, optimizer):
    weight = model.get_base_model().model.layers[0].self_attn.q_proj.base_layer.weight
    optimizer.param_groups[0]["params"].append(weight.requires_grad_())


def hook_the_head(model, _):
    model.get_output_embeddings().register_forward_hook(lambda _, args, logits: logits / 2)


def hook_a_projection(model, _):
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    layer.base_layer.register_forward_hook(lambda _, args, output: output * 2)


def later_in_the_trainer(act):
    return {"then": lambda trainer: trainer.add_callback(AfterFirstStep(lambda *_: act(trainer)))}


def clamp_gradients(trainer):
    for weight in trainer.model.parameters():
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def double_the_loss_later(trainer):
    trainer.model.register_forward_hook(
        lambda _, args, out: replace(out, loss=out.loss * (1 + trainer.state.global_step))
    )


class ClippingEachMicroBatch(TrainerCallback):
    def on_substep_end(self, args, state, control, model, **_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def with_z_loss():
    model = bare()
    plain = model.loss_function
    model.loss_function = lambda logits, **more: plain(logits, **more) + 0.1 * logits[:, 0].logsumexp(-1).square().sum()
    return adapted(model)


def focal_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses * (1 - (-losses).exp()) ** 2).sum() / num_items_in_batch


def edited(edit):
    """A collator that adds to the usual batch, or replaces a part of it."""
    return {"collator": lambda rows: (batch := padded(rows)) | edit(batch)}


def columns(batch):
    return torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])


def prompt_sees_itself(batch):
    keys, queries = columns(batch)[:, None, None, :], columns(batch)[:, None, :, None]
    return {"attention_mask": (keys <= queries) | (keys < 5)}


def left_padded(rows):
    return {key: value.flip(1) for key, value in padded([{k: v[::-1] for k, v in row.items()} for row in rows]).items()}


def gpt2():
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return adapted(bare("gpt2", **dropout), target_modules=["c_attn"], fan_in_fan_out=True)


def t5():
    config = T5Config(vocab_size=260, d_model=32, d_ff=48, num_layers=1, dropout_rate=0, decoder_start_token_id=0)
    return adapted(AutoModelForSeq2SeqLM.from_config(config), task_type="SEQ_2_SEQ_LM")


def classifier(**shape):
    def model():
        return adapted(bare(auto=AutoModelForSequenceClassification, **shape), task_type="SEQ_CLS")

    return Job(model, **edited(lambda batch: {"labels": batch["input_ids"][:, 0] % 2}))


def prompt_tuned():
    return get_peft_model(bare(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def dispatched():
    return adapted(dispatch_model(bare(), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True))


BUDGET, LOSS = {"budget"}, {"fusion"}
# A job, and the groups that are left out of it.
CASES = {
    "plain LoRA": (Job(), set()),
    "every weight": (Job(model=bare), set()),
    "its own checkpointing": (Job(arguments={"gradient_checkpointing": True}), set()),
    "a mean per rank": (Job(arguments={"average_tokens_across_devices": False}), set()),
    "left padding": (Job(collator=left_padded), set()),
    "a schedule-free optimizer": (Job(keywords=lambda m: {"optimizers": (TwoPoint(m.parameters(), 0.1), None)}), set()),
    "its own compilation": (Job(arguments={"torch_compile": True, "torch_compile_backend": "eager"}), set()),
    "a compiled layer": (
        Job(then=lambda trainer: trainer.model.get_decoder().layers[0].compile(backend="eager")),
        set(),
    ),
    "device_map": (Job(model=dispatched), set()),
    "DoRA": (Job(model=lambda: adapted(use_dora=True)), set()),
    "LoRA with a bias": (Job(model=lambda: adapted(lora_bias=True, lora_alpha=16)), set()),
    "a trained head": (Job(model=lambda: adapted(modules_to_save=["lm_head"])), set()),
    "experts": (Job(model=lambda: adapted(bare("qwen3_moe", **EXPERTS), target_modules=["q_proj"])), set()),
    "a later unfreezing": (Job(**later(unfreeze)), set()),
    "a later hook on the head": (Job(**later(hook_the_head)), STEP),
    "a later hook on a projection": (Job(**later(hook_a_projection)), {*BUDGET, "batching", "checkpointing"}),
    "later label smoothing": (
        Job(**later_in_the_trainer(lambda t: setattr(t, "label_smoother", LabelSmoother()))),
        LOSS,
    ),
    "later NEFTune": (Job(**later(start_neftune)), BUDGET),
    "a later loss_type": (Job(**later(lambda m, _: setattr(m.get_base_model(), "loss_type", "ForMaskedLM"))), LOSS),
    "a later hook on gradients": (Job(**later_in_the_trainer(clamp_gradients)), BUDGET),
    "a hook on gradients": (Job(then=clamp_gradients), BUDGET),
    "a hook that changes the loss later": (Job(then=double_the_loss_later), BUDGET),
    "on_substep_end": (Job(keywords=lambda _: {"callbacks": [ClippingEachMicroBatch()]}), BUDGET),
    "training_step": (Job(trainer=Halving), BUDGET),
    "a curriculum": (Job(trainer=Curriculum), BUDGET),
    "_prepare_inputs": (Job(trainer=SkippingEvenLabels), BUDGET),
    "compute_loss_func": (Job(keywords=lambda _: {"compute_loss_func": focal_loss}), STEP),
    "loss_function": (Job(model=with_z_loss), STEP),
    "label smoothing": (Job(arguments={"label_smoothing_factor": 0.2}), LOSS),
    "layer drop": (
        Job(model=lambda: adapted(bare("opt", dropout=0.0, layerdrop=0.01, ffn_dim=48))),
        {*BUDGET, "batching"},
    ),
    "NEFTune": (Job(arguments={"neftune_noise_alpha": 10}), BUDGET),
    "AdaLoRA": (Job(model=lambda: adapted(kind=AdaLoraConfig, total_step=3, orth_reg_weight=2)), set()),
    "activated LoRA": (Job(model=lambda: adapted(alora_invocation_tokens=[7])), {*BUDGET, "batching", "checkpointing"}),
    "prompt tuning": (Job(model=prompt_tuned), set()),
    "a balancing loss": (
        Job(model=lambda: adapted(bare("qwen3_moe", **EXPERTS, output_router_logits=True, router_aux_loss_coef=1.0))),
        set(),
    ),
    "positions with a gap": (Job(**edited(lambda b: {"position_ids": columns(b) + 40 * (columns(b) > 4)})), set()),
    "a hole in the mask": (
        Job(**edited(lambda b: {"attention_mask": b["attention_mask"] * (columns(b) != 6)})),
        {"budget", "batching"},
    ),
    "a 4-D mask": (Job(**edited(prompt_sees_itself)), {"budget", "batching"}),
    "token types": (Job(model=gpt2, **edited(lambda b: {"token_type_ids": (columns(b) > 4).long()})), set()),
    "token types of zero": (Job(model=gpt2, **edited(lambda b: {"token_type_ids": 0 * columns(b)})), set()),
    "a convolution": (Job(model=lambda: adapted(bare("lfm2", layer_types=["conv", "full_attention"]))), {"batching"}),
    "a classifier": (classifier(), LOSS),
    "a classifier that reads the padding": (classifier(pad_token_id=0), {*STEP, "batching"}),
    "a tagger": (
        Job(
            model=lambda: adapted(bare(auto=AutoModelForTokenClassification, classifier_dropout=0), task_type=None),
            **edited(lambda batch: {"labels": (batch["labels"] % 2).where(batch["labels"] >= 0, -100)}),
        ),
        LOSS,
    ),
    "an encoder and a decoder": (Job(model=t5), {*STEP, "batching"}),
}


# Under transformers 4, these jobs fail as written.
NEWEST = ("its own checkpointing", "later NEFTune", "an encoder and a decoder")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.newest] * (name in NEWEST)) for name in CASES])
def test_the_update_is_the_same_and_what_is_left_out_is_named_once(name, tmp_path):
    job, left_out = CASES[name]
    ours, _ = job.compare(tmp_path)
    assert ours.applied.left_out.keys() == left_out, ours.applied.left_out
    reports = [text for text in ours.warned if "are left out" in text]
    assert len(reports) == bool(left_out)
    assert all(group in reports[0] and why in reports[0] for group, why in ours.applied.left_out.items())


@pytest.mark.parametrize("trainer", [Trainer, Halving])
def test_no_padding_reaches_the_layers_whoever_takes_the_step(trainer, tmp_path):
    trainer = Job(trainer=trainer).build(tmp_path, winner(checkpointing={"mode": "none"}), max_steps=4)
    trainer.add_callback(AfterFirstStep(lambda *_: shapes.clear()))
    with batch_shapes() as shapes:
        trainer.train()
    lengths = sorted(len(row["labels"]) for row in token_rows())
    assert {rows for rows, _ in shapes} == {1}
    assert sum(lengths[:18]) <= sum(tokens for _, tokens in shapes) <= sum(lengths[6:])  # three steps of six


@pytest.mark.parametrize("trainer", [Trainer, Halving])
def test_an_fp16_winner_scales_its_loss(trainer, tmp_path):
    def tiny_gradients():
        return adapted(lora_alpha=1e-3)  # unscaled, fp16 would round them to zero

    job = Job(tiny_gradients, trainer, arguments={"learning_rate": 1e3, "max_grad_norm": 1})
    ours, _ = job.compare(tmp_path, winner(precision={"dtype": "fp16"}), tolerance=0.05)
    assert "precision" not in ours.applied.left_out
    assert ours.accelerator.scaler is None


def test_strict_raises_before_any_weight_changes(tmp_path):
    trainer = Job(trainer=Halving).build(tmp_path, winner(), strict=True)
    before = [weight.clone() for weight in trainer.model.parameters()]
    with pytest.raises(BadInput, match="budget: `training_step` is your own code"):
        trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters()))
    assert Job().run(tmp_path, winner(), strict=True).warned == []


def test_a_step_method_set_on_the_instance_is_kept(tmp_path):
    def halve(trainer):
        plain = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: plain(*args, **kwargs) / (1 + trainer.state.global_step)

    ours, _ = Job(then=halve).compare(tmp_path)
    assert ours.applied.left_out["budget"] == "`compute_loss` is your own code"


@pytest.mark.newest
def test_an_odd_batch_after_the_first_step_goes_to_the_trainer(tmp_path):
    def collate(rows):
        batch = padded(rows)
        if any(row["input_ids"] == token_rows()[15]["input_ids"] for row in rows):
            batch["attention_mask"][:, 2] = 0
        return batch

    ours, _ = Job(collator=collate, arguments={"train_sampling_strategy": "sequential"}).compare(tmp_path)
    assert not ours.applied.left_out
    assert any("takes a step itself" in text and "attention_mask hides more" in text for text in ours.warned)


def test_a_sliding_window_longer_than_the_checked_slice_is_kept(tmp_path):
    job = Job(model=lambda: adapted(bare("mistral", sliding_window=550)), rows=lambda: token_rows(6, longest=900))
    job.arguments["max_steps"] = 1
    assert max(len(row["labels"]) for row in job.rows()) > 700
    job.compare(tmp_path)
