"""The reference against a plain loop that shares no code with it."""

import numpy as np
import pytest
from lab import SHAPES
from peft import LoraConfig, inject_adapter_in_model
from plain_loop import plain_step
from transformers import AutoConfig, AutoModelForCausalLM

from sweeper.cell.check import checked_step


def plain_model(shape, adapter, weights):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), attn_implementation="eager")
    if adapter == "lora":
        config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out="gpt2" in shape.values())
        inject_adapter_in_model(config, model)
    model.load_state_dict(weights)
    return model.eval()


@pytest.mark.parametrize("adapter", ["lora", "full"])
@pytest.mark.parametrize("name", SHAPES)
def test_reference_is_the_plain_loop(lab, name, adapter):
    training, steps = lab.build(f"model={name}", f"adapter={adapter}", role="reference")
    training.applied.loss_chunk = 16
    model = plain_model(SHAPES[name], adapter, training.applied.model.state_dict())
    expected = plain_step(model, steps.check)

    sketches = checked_step(training, steps.check)

    assert sketches.loss == pytest.approx(expected.mean().item(), rel=1e-6)
    np.testing.assert_allclose(sketches.token_losses, expected, rtol=1e-5)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert gradients.keys() == training.gradients().keys()
    largest = max(gradient.norm() for gradient in gradients.values())
    for name, gradient in gradients.items():
        assert (training.gradients()[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7 * largest, name


def test_no_path_hides_behind_a_zero_tensor(lab):
    training, steps = lab.build(role="reference")
    checked_step(training, steps.check)
    assert all(gradient.any() for gradient in training.gradients().values())


def test_dropout_is_off_for_the_check_and_on_again_after(lab):
    training, steps = lab.build("model=gpt2", "adapter.dropout=0.5")
    first = checked_step(training, steps.check).loss
    assert checked_step(training, steps.check).loss == first
    assert sum(part.share.item() for _, part in training.backward(training.applied.split(steps.check))) != first
