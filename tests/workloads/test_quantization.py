"""QLoRA and the 8-bit optimizer, with the real bitsandbytes."""

import json
import sys
from copy import deepcopy

import bitsandbytes
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from checkpoints import build_model, save
from jobs import Job, adapted, bare, in_4_bits, winner
from lab import GLOBAL, TASK, row
from peft import prepare_model_for_kbit_training
from undoing import assert_same

import sweeper
from sweeper.cell.optimizers import require_elementwise
from sweeper.config import Model, Optimizer, OptimizerKind, Quantization, QuantizationKind, Workload
from sweeper.errors import BadInput, Unsupported
from sweeper.exports import export
from sweeper.models import quantized
from sweeper.workloads.model import load_model

NF4 = "quantization=nf4"
FUSED = "batching=packed", "fusion=all", "checkpointing=partial", "budget=128"
CPU = torch.device("cpu")


def sweep(lab, setups, *overrides):
    lab.option("experiment", "listed", {"setups": {name: {"use": use} for name, use in setups.items()}}, GLOBAL)
    report = lab.sweep("+experiment=listed", "check.logic=all", *overrides)
    return {cell.name: cell for cell in report.cells if cell.name}


@pytest.mark.slow
def test_options_are_equivalent_on_4_bit_weights_and_a_fault_is_caught(lab):
    setups = {
        "fused": FUSED,
        "bf16": ["precision=bf16", *FUSED],
        "fp16": ["precision=fp16"],
        "selective": ["checkpointing=selective", "fusion=lora", "attention=eager"],
        "stock": ["trainer=stock"],
        "patched": ["kernels=custom", "kernels.patch=patches.honest_norm"],
        "faulty": ["kernels=custom", "kernels.patch=patches.scales_a_little_small"],
        "sharded": ["parallel=fsdp"],
    }
    cells = sweep(lab, setups, "model=qwen2", NF4)
    faulty, sharded = cells.pop("faulty"), cells.pop("sharded")
    assert {(cell.verdict, cell.logic) for cell in cells.values()} == {("equivalent", "passed")}, cells
    assert "fusion: 14 LoRA layers, of which 14 add in place" in cells["bf16"].proofs
    assert "precision: 14 layers of 4 bits are dequantised to bf16" in cells["bf16"].proofs
    assert (faulty.verdict, faulty.diagnosis.check) == ("different", "logic")
    assert (sharded.status, "4-bit" in sharded.reason) == ("unsupported", True)
    assert any("as nf4 and with double" in each for each in export(sweeper.load_winner(lab.folder.path), "trl").remarks)


@pytest.mark.parametrize("model", ["gpt2", "moe"])
@pytest.mark.slow
def test_other_kinds_of_layer(lab, model):
    cell = sweep(lab, {"fused": FUSED}, f"model={model}", NF4)["fused"]
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_it_quantises_as_transformers_does(tmp_path, name):
    model = bare(name).bfloat16()
    workload = Workload(Model(str(save(model, tmp_path))), quantization=Quantization(QuantizationKind.nf4))
    assert_same(load_model(workload, str(tmp_path), CPU).state_dict(), in_4_bits(model).state_dict())


def test_the_reference_is_fp32_on_the_dequantised_weights_and_a_quantised_checkpoint_is_the_same_model(lab):
    model, gradients = build_model("llama").bfloat16(), []
    plain, packed = deepcopy(model).float(), in_4_bits(model)
    for name, weight in packed.named_parameters():
        if quantized.is_packed(weight):
            (state := deepcopy(weight.quant_state)).dtype = torch.float32
            plain.get_parameter(name).data = dequantize_4bit(weight, state)
    for name, each, overrides in ("whole", model, [NF4]), ("packed", packed, []), ("dequantised", plain, []):
        training, steps = lab.build(f"model={save(each, lab.path / name)}", *overrides, role="reference")
        training.backward(training.split(steps.later))
        gradients.append(training.gradients())
        assert lab.manifest.studies[0].prepared.workload.quantization.active is (name != "dequantised")
    assert_same(gradients[0], gradients[1])
    torch.testing.assert_close(gradients[0], gradients[2], rtol=1e-5, atol=1e-8)
    cell = row(lab.sweep(f"model={lab.path / 'packed'}", "trainer=stock"))
    assert (cell.verdict, cell.logic) == ("equivalent", "passed"), cell.reason


@pytest.mark.parametrize("kind", ["adamw-8bit", "paged-adamw-8bit"])
@pytest.mark.slow
def test_an_8_bit_optimizer_is_swept_and_a_fault_in_it_is_caught(lab, kind):
    setups = {"fused": FUSED, "faulty": ["kernels=custom", "kernels.patch=patches.moments_of_8_bits_forgotten"]}
    workload = "model=llama", "model.shape.intermediate_size=128", "adapter=full", f"optimizer={kind}"
    cells = sweep(lab, setups, *workload)
    assert cells["fused"].verdict == "equivalent", cells["fused"].reason
    assert (cells["faulty"].verdict, cells["faulty"].diagnosis.check) == ("different", "update")

    training, steps = lab.build(*workload, role="baseline")
    training.step(steps.later)
    states = {weight: state for each in training.optimizers for weight, state in each.state.items()}
    assert states[training.weights["model.layers.0.mlp.up_proj.weight"]]["state1"].dtype is torch.uint8
    assert states[training.weights["model.embed_tokens.weight"]]["exp_avg"].dtype is torch.float32


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_a_users_qlora_trains_the_same_with_all_of_a_winner(tmp_path, storage):
    def model():
        loaded = in_4_bits(bnb_4bit_quant_storage=storage)
        return adapted(prepare_model_for_kbit_training(loaded, use_gradient_checkpointing=False))

    ours, _ = Job(model).compare(tmp_path, winner(), strict=True)
    assert "fusion: 14 LoRA layers, of which 14 add in place" in ours.applied.proofs
    assert any("quantization=none, not nf4" in warning for warning in ours.warned)


@pytest.fixture
def repacking_cpu(monkeypatch):
    """On it, bitsandbytes' first pass in eval mode turns a layer into one that passes no gradient on."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    return lambda: adapted(in_4_bits(bare(hidden_size=64, intermediate_size=128)))


def test_no_probe_repacks_the_weights_for_inference(tmp_path, repacking_cpu):
    job = Job(repacking_cpu)
    stock, ours = job.run(tmp_path), job.run(tmp_path, winner(), strict=True)
    assert (ours.update - stock.update).norm() < 1e-4 * stock.update.norm()


def test_weights_that_are_repacked_for_inference_are_named(tmp_path, repacking_cpu):
    weight = quantized.layers_of(model := repacking_cpu())[0].weight
    weight.data, _ = bitsandbytes.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(BadInput, match="repacked its 4-bit weights for inference"):
        Job(lambda: model).run(tmp_path, winner(), strict=True)


@pytest.mark.parametrize(
    ("overrides", "stored", "message"),
    [
        ([NF4, "adapter=full"], None, "needs adapter=lora"),
        ([NF4, TASK], None, "quantises in its `build`"),
        ([], {"quant_method": "gptq", "bits": 4}, "quantised with gptq"),
        ([], {"quant_method": "bitsandbytes", "load_in_8bit": True}, "quantised to 8 bits"),
        ([NF4], {"quant_method": "bitsandbytes", "load_in_4bit": True}, "already quantised to fp4"),
    ],
)
def test_what_cannot_be_trained_is_refused(lab, overrides, stored, message):
    if stored:
        config = save(build_model("llama"), lab.path / "stored") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": stored}))
        overrides = [f"model={config.parent}", *overrides]
    with pytest.raises(BadInput, match=message):
        lab.plan(*overrides)


@pytest.mark.parametrize("override", [NF4, "optimizer=adamw-8bit"])
def test_without_bitsandbytes_the_error_says_how_to_install_it(lab, monkeypatch, override):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(BadInput, match=r'pip install "\.\[bnb\]"'):
        lab.plan(override)


def test_a_users_4_bit_embedding(tmp_path):
    def model():
        loaded = in_4_bits()
        embedding = bitsandbytes.nn.EmbeddingNF4(*loaded.model.embed_tokens.weight.shape)
        embedding.load_state_dict(loaded.model.embed_tokens.state_dict())
        loaded.model.embed_tokens = embedding.to("cpu")
        return adapted(loaded)

    assert Job(model).compare(tmp_path, strict=True)[0].applied.left_out == {}


def test_an_8_bit_optimizer_is_shown_not_to_suit_fsdp():
    with pytest.raises(Unsupported, match="depends on other elements"):
        require_elementwise(Optimizer(OptimizerKind.adamw_8bit), CPU)
