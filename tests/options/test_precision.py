"""The dtypes of weights and arithmetic, and loss scaling."""

import numpy as np
import pytest
import torch

from sweeper.cell.check import checked_step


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
