"""A tiny model of every causal LM type in transformers, and what each option does on it."""

import contextlib
import copy
import dataclasses
from itertools import cycle, islice, repeat

import torch
from lab import row, rows
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from sweeper.errors import BadInput, summary
from sweeper.options.attention import Attention, Backend
from sweeper.options.batching import Batching, LayoutKind
from sweeper.options.budget import Budget
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 5_000_000
DEPTH = "num_hidden_layers num_layers n_layer n_layers num_blocks decoder_layers encoder_layers num_decoder_layers"
# The tiny value of each config key. Windows are longer than the options' probes, and shorter than the examples.
SIZES = {
    0: "num_kv_shared_layers num_nextn_predict_layers",
    1: "n_group n_groups topk_group num_expert_group first_k_dense_replace num_dense_layers max_window_layers depth",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads o_groups"
    " swa_num_key_value_heads zero_expert_num heads_per_ngram",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_heads"
    " linear_num_value_heads rotary_dim state_size ssm_state_size mamba_d_state split_ngram_parts index_topk_blocks",
    8: "head_dim global_head_dim swa_head_dim d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim v_head_dim"
    " linear_head_dim linear_key_head_dim linear_value_head_dim kv_lora_rank q_lora_rank o_lora_rank adapter_rank"
    " mamba_n_heads mamba_num_heads mamba_head_dim hidden_size_per_layer_input laurel_rank hc_lowrank index_block_size"
    " router_hidden_size block_multiple_of",
    16: "index_head_dim indexer_head_dim chunk_size mamba_chunk_size",
    24: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size keep_window_size"
    " index_topk indexer_budget",
    32: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size"
    " ple_embed_dim shape_embed_dim pronunciation_embed_dim out_hidden_size adapter_in_dim adapter_out_dim"
    " adapter_input_size downsample_hidden_size hidden_size_global",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim dff"
    " moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"
    " moe_shared_expert_intermediate_size mlp_only_intermediate_size ffn_hidden_size expert_ffn_hidden_size dim_ff"
    " decoder_ffn_dim encoder_ffn_dim d_inner feed_forward_size",
    64: "mamba_d_ssm",
    260: "vocab_size vocab_size_per_layer_input shape_vocab_size ngram_vocab_size_base",
    256: "unpadded_vocab_size max_position_embeddings n_positions max_seq_len",
}
TINY = {key: size for size, keys in SIZES.items() for key in keys.split()}
PER_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the rules above get wrong.
PARTICULAR = {
    "blt": {"encoder_hash_byte_group_vocab": 260},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    | {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "dots3_note_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 16}
    | {"swa_q_lora_rank": 8, "swa_kv_lora_rank": 8, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 8},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 32, "attn_resolutions": []},
    "gemma3n_text": {"intermediate_size": 48},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_num_local_tokens": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 24}
    | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 0},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2},
    # Their defaults have no attention layer, or none with a window.
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "phimoe": {"sliding_window": 24},
    "doge": {"sliding_window": 24},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
}


def under(model, attention, batching, dtype="fp32"):
    """The model under these options, applied where it is and with no reference, as in a user's own training."""
    options = {"attention": Attention(Backend(attention)), "batching": Batching(LayoutKind(batching))}
    setup = Setup(Precision(Dtype(dtype)), budget=Budget(512), **options)
    return AppliedSetup(CausalLM(), model, setup, model.device, setup.options)


def _shrunk(config):
    """The keys that make this config tiny. What it derives from other keys is left for it to derive again."""
    declared = {field.name for field in dataclasses.fields(config) if field.default is not None}
    values = config.to_dict()
    stated = {key: value for key, value in values.items() if key in declared and type(value) is int}
    kinds = {key: list(dict.fromkeys(values[key])) for key in PER_LAYER if values.get(key)}
    depth = max([2, *map(len, kinds.values())])  # one layer of each kind
    sizes = TINY | dict.fromkeys(DEPTH.split(), depth)
    shape = {key: min(value, sizes[key]) for key, value in stated.items() if key in sizes}
    shape |= {key: 0 for key, value in stated.items() if key.endswith("_token_id") and value >= TINY["vocab_size"]}
    shape |= {key: list(islice(cycle(each), depth)) for key, each in kinds.items()}
    if "kv_lora_rank" in shape:  # latent attention has no grouped heads
        shape["num_key_value_heads"] = shape["num_attention_heads"]
    if values.get("is_decoder") is False:
        shape["is_decoder"] = True
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            shape[key] = ({"model_type": part.model_type} if part.model_type else {}) | _shrunk(part)
    return shape | PARTICULAR.get(config.model_type, {})


def tiny_model(model_type, auto=AutoModelForCausalLM, **changes):
    """The model with noise in every weight, since an exact zero would hide the layer behind it."""
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(_shrunk(CONFIG_MAPPING[model_type]()) | changes))
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < MOST_PARAMETERS, "it is not tiny"
    torch.manual_seed(0)
    model = auto.from_config(config)
    for weight in model.parameters():
        weight.data = (weight.data + 0.02 * torch.randn_like(weight)).bfloat16().to(weight.dtype)
    return model


# The options that run on a CPU, combined so that few cells try them all. The baseline has sdpa and full checkpointing.
SETUPS = [
    ("batching=packed", "checkpointing=partial checkpointing.threshold=64", "fusion=all", "budget=128"),
    ("batching=packed attention=eager", "checkpointing=selective", "fusion=lora-uncast"),
    ("batching=fixed", "attention=eager", "precision=bf16", "checkpointing=above checkpointing.threshold=64"),
    ("precision=fp16", "tiling.tokens=32"),
]
COMPILED = [("compile=layers",)]
WORKLOAD = "model=./checkpoint data=benchmark data.lengths=lengths.csv step_tokens=160"
LENGTHS = "tokens,labelled_last\n70,60\n41,30\n29,28\n11,5\n7,6\n"
FINE = ("equivalent", "unsupported")
Outcomes = dict[str, tuple[str, str | None]]


def survey(lab, model_type, setups=SETUPS):
    """The outcome and the reason, by option. A type that gets no cell has one entry, under `model`."""
    try:
        whole = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES  # as such checkpoints are published
        model = tiny_model(model_type, AutoModelForImageTextToText if whole else AutoModelForCausalLM)
        model(input_ids=torch.arange(3, 83).view(2, 40), use_cache=False).logits.sum().backward()
        model.save_pretrained(lab.path / "checkpoint")
    except Exception as error:  # none of sweeper has run yet
        return {"model": ("unbuilt", summary(error))}
    (lab.path / "lengths.csv").write_text(LENGTHS)
    for adapter in ("lora", "full"):
        try:
            return _outcomes(lab, setups, f"adapter={adapter}")
        except BadInput as error:
            refusal = str(error)
            if "adapter.targets" not in refusal:  # PEFT refuses the default targets of a Mamba model
                break
    return {"model": ("refused", refusal)}


def _outcomes(lab, setups, *overrides):
    """A setup that is not equivalent is split into its first option and the rest. A faulty one stays listed too."""
    lab.numbers, found = repeat(0), {}  # one folder, so that the reference and the baseline run once
    while setups:
        results, setups = _sweep(lab, setups, *overrides), []
        if results["baseline",][0] == "unsupported":
            return {"model": ("refused", results["baseline",][1])}
        for setup, (outcome, reason) in results.items():
            if outcome == "equivalent" or len(setup) == 1 or results["baseline",][0] != "equivalent":
                found |= dict.fromkeys(setup, (outcome, reason))
                continue
            setups += [setup[:1], setup[1:]]
            found |= {} if outcome in FINE else {" ".join(setup): (outcome, reason)}
    return found


def _sweep(lab, setups, *overrides):
    """The outcome of the baseline and of each setup. Those run as controls, which are checked and not timed."""
    controls = {str(index): {"use": " ".join(setup).split()} for index, setup in enumerate(setups)}
    lab.option("experiment", "generated", {"controls": controls}, "# @package _global_\n")
    with contextlib.chdir(lab.path), torch.compiler.set_stance(force_backend="aot_eager"):  # no code is built
        torch.compiler.reset()
        workload = lab.sweep("+experiment=generated", *WORKLOAD.split(), *overrides)
    cells = {setups[int(cell.name)]: cell for cell in rows(workload, role="control")}
    cells["baseline",] = row(workload, role="baseline")
    return {key: (cell.verdict if cell.status == "ok" else cell.status, cell.reason) for key, cell in cells.items()}
