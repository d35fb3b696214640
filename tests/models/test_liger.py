"""What Liger's proof says is what the model runs. Patching needs no GPU."""

import pytest
from jobs import adapted, bare

from sweeper.errors import Unsupported
from sweeper.models import liger
from sweeper.options.kernels import Kernels

pytest.importorskip("liger_kernel.transformers")

SWITCHES = Kernels(liger=["swiglu", "rope"]).liger_switches
WITHHELD = "; the others are left to their adapters or to our kernels"


def mixtral(*target_parameters):
    model = adapted(bare("mixtral"), target_modules=["q_proj"], target_parameters=list(target_parameters))
    return model.get_base_model()


def ligers_modules(model):
    return [name for name, module in model.named_modules() if module.forward.__module__.startswith("liger_kernel")]


@pytest.mark.parametrize(
    ("with_lora", "spared", "layers", "counts"),
    [
        ([], [], [0, 1], "2 swiglu, 1 rope"),
        (["experts.down_proj"], [], [], f"0 of 2 swiglu, 1 rope{WITHHELD}"),
        (["layers.0.mlp.experts.down_proj"], [], [1], f"1 of 2 swiglu, 1 rope{WITHHELD}"),
        ([], [1], [0], f"1 of 2 swiglu, 1 rope{WITHHELD}"),
    ],
)
def test_the_proof_counts_only_the_modules_that_keep_ligers_forward_pass(with_lora, spared, layers, counts):
    model = mixtral(*with_lora)
    proof = liger.apply(model, SWITCHES, spared={model.model.layers[index].mlp.experts for index in spared})
    assert ligers_modules(model) == [f"model.layers.{index}.mlp.experts" for index in layers]
    assert proof == f"kernels: Liger replaced {counts}"


def test_a_model_that_liger_does_not_know_is_refused():
    with pytest.raises(Unsupported, match="Liger has no swiglu or rope for cohere models"):
        liger.apply(bare("cohere"), SWITCHES)
