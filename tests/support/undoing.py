"""Checks that an option changes its own model and nothing else, and that it can be undone."""

from copy import deepcopy

import torch
from transformers import AttentionInterface

from sweeper.cell.seeding import seed_trainable
from sweeper.models.edits import Edits, own_objects, shared_objects
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM
from sweeper.workloads.model import add_lora, load_model


class Subject:
    """A LoRA model in fp32 whose weights survive any cast, and a setup to apply to it."""

    def __init__(self, lab, *overrides):
        study = lab.plan(*overrides)
        workload, self.device = study.prepared.workload, torch.device(study.prepared.machine.kind)
        self.setup = (study.find("candidate") or study.find("baseline")).choice.setup
        self.examples = lab.folder.read_steps(study.prepared.id).check[:2]
        self.model = load_model(workload, None, self.device).requires_grad_(False)
        self.model.set_attn_implementation("eager")
        add_lora(self.model, workload.adapter)
        seed_trainable(self.model, 0, 0.02)
        for weight in self.model.parameters():
            weight.data = weight.data.half().bfloat16().float()

    def apply(self):
        options = self.setup.trainer.options_left(self.setup)
        self.model.applied = AppliedSetup(CausalLM(), self.model, self.setup, self.device, options)

    def under_setup(self, model):
        """The loss and gradients of a step under the setup."""
        loss = (model.applied.ddp or model.applied.loss)(self.examples, 1).share
        return _with_gradients(model, loss)

    def plain(self, model):
        """The logits and gradients of an ordinary forward pass."""
        ids = torch.tensor(self.examples[0].ids[None, :64], device=self.device)
        output = model(input_ids=ids, labels=ids, use_cache=False)
        return [output.logits.detach(), *_with_gradients(model, output.loss)]


def _with_gradients(model, loss):
    if loss.requires_grad:
        loss.backward()
    found = [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]
    model.zero_grad()
    return found


def process_state():
    backends = torch.backends
    flags = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.deterministic
    dynamo = torch._dynamo.config.get_config_copy()
    return flags, torch.are_deterministic_algorithms_enabled(), dynamo, AttentionInterface()["sdpa"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_undone(subject):
    model, before, process = subject.model, subject.plain(subject.model), process_state()
    with Edits(own_objects(model)) as left:
        subject.apply()
        subject.under_setup(model)
        vars(model).pop("applied").undo()
    assert_same(subject.plain(model), before)
    assert process_state() == process
    assert not [edit.place for edit in left if edit.before != edit.after]


def assert_changes_only_its_model(subject):
    other, process = deepcopy(subject.model), process_state()
    before = subject.plain(other)
    with Edits(shared_objects(other)) as shared:
        subject.apply()
    assert not [edit for edit in shared if callable(edit.before)]  # libraries cache flags on their classes
    subject.under_setup(subject.model)
    assert process_state() == process
    assert_same(subject.plain(other), before)
