"""Choosing the targets of LoRA, and fusing the layers that share an input."""

import numpy as np
import pytest
import torch
from checkpoints import checkpoint_of

from sweeper.errors import BadInput
from sweeper.records import Example


def test_a_router_is_refused_as_a_target(lab):
    with pytest.raises(BadInput, match="'router' is a router"):
        lab.plan(checkpoint_of(lab, "phimoe"), "adapter.targets=[q_proj,router]")


def test_where_peft_refuses_the_default_targets_the_setting_is_named(lab):
    with pytest.raises(BadInput, match=r"adapter\.targets, from: .*in_proj"):
        lab.plan(checkpoint_of(lab, "mamba"))


def test_an_adapter_target_that_the_model_lacks_is_refused(lab):
    with pytest.raises(BadInput, match="Did you mean 'v_proj'"):
        lab.plan("adapter.targets=[q_proj,v_prj]")


@pytest.mark.parametrize("upset", ["nothing", "input", "scale", "adapter"])
def test_lora_layers_compute_as_one_only_while_that_is_right(lab, upset):
    def outputs_and_gradients(fusion):
        training, _ = lab.build("model=qwen2", f"fusion={fusion}")
        attention = training.applied.model.model.layers[0].self_attn
        x = torch.linspace(-1, 1, 96).view(1, 3, 32).requires_grad_()
        attention.k_proj.scale_layer(3 if upset == "scale" else 1)
        attention.k_proj.enable_adapters(upset != "adapter")
        outputs = attention.q_proj(x), attention.k_proj(2 * x if upset == "input" else x), attention.v_proj(x)
        torch.cat(outputs, -1).sin().sum().backward()
        gradients = [weight.grad for weight in attention.parameters() if weight.grad is not None]
        return training.applied.proofs, [*outputs, x.grad, *gradients]

    (proofs, fused), (_, plain) = map(outputs_and_gradients, ("lora", "none"))
    assert any("4 groups of LoRA layers share an input" in proof for proof in proofs)
    torch.testing.assert_close(fused, plain)


def test_fusion_stays_on_under_dropout_and_draws_pefts_masks(lab):
    def loss_and_gradients(fusion):
        training, _ = lab.build("adapter.dropout=0.3", f"fusion={fusion}")
        torch.manual_seed(0)
        [(_, loss)] = training.backward([[Example.all_labelled(np.arange(20))]])
        return training.applied.proofs, [loss.share, training.gradients()]

    (proofs, fused), (_, plain) = map(loss_and_gradients, ("lora", "none"))
    assert "fusion: 14 LoRA layers, of which 14 add in place" in proofs
    torch.testing.assert_close(fused, plain)
