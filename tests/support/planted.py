"""Planted faults and honest rewrites, as a user's patches. Each changes one model, and nothing else in the process."""

import types
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sweeper.kernels.varlen import BOUNDS, Bounds

BUDGET = 512
DENSE = ("llama", "qwen2", "mixtral")


@dataclass
class Case:
    faulty: bool
    overrides: list[str]
    models: tuple[str, ...] | None = None  # the model types that it applies to; none: all
    check: str | None = None  # the one that rejects it in fp32, where a test asks


CASES = {}


def planted(faulty, *overrides, models=None):
    def register(patch):
        CASES[patch.__name__] = Case(faulty, [f"kernels.patch=planted.{patch.__name__}", *overrides], models)
        return patch

    return register


def norms(model):
    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]


def last_layer(model):
    return model.model.layers[-1]


def on_gradient(model, part, change):
    """Adapters come after the patch, so the hook waits for them."""
    hooked = []

    def attach(*_):
        for name, weight in model.named_parameters():
            if (
                weight.requires_grad
                and f"layers.{len(model.model.layers) - 1}." in name
                and part in name
                and not hooked
            ):
                hooked.append(weight.register_hook(change))

    model.register_forward_pre_hook(attach)


def on_backward(module, change, when=lambda output: True):
    def attach(_, args, output):
        output = output[0] if isinstance(output, tuple) else output
        if output.requires_grad and when(output):
            output.register_hook(change)

    module.register_forward_hook(attach)


def zeroed(gradient, index):
    gradient = gradient.clone()
    gradient[index] = 0
    return gradient


def own_loss(model, logits_of):
    def forward(self, input_ids, labels=None, num_items_in_batch=None, **options):
        logits = logits_of(self.model(input_ids=input_ids, **options)[0])
        if labels is None:
            return types.SimpleNamespace(logits=logits)
        total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="sum")
        return types.SimpleNamespace(loss=total / num_items_in_batch)

    model.forward = types.MethodType(forward, model)


def forget_bounds(module):
    def merge(_, args, options):
        if bounds := options.get(BOUNDS):
            options[BOUNDS] = Bounds([sum(bounds.lengths)], bounds.device)
        return args, options

    module.register_forward_pre_hook(merge, with_kwargs=True)


@planted(True, "batching=packed")
def packed_examples_attend_to_each_other(model):
    forget_bounds(last_layer(model).self_attn)
    last_layer(model).self_attn.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"attention_mask": None}), with_kwargs=True
    )


@planted(True, "batching=packed", models=("qwen3_5_text",))
def recurrent_state_crosses_examples(model):
    forget_bounds(model.model.layers[0].linear_attn)


@planted(True)
def mean_of_micro_batch_means(model):
    own = type(model).forward
    model.forward = types.MethodType(lambda self, num_items_in_batch=None, **kwargs: own(self, **kwargs), model)


@planted(True, models=("gemma2",))
def fused_loss_skips_the_soft_cap(model):
    own_loss(model, lambda hidden: model.lm_head(hidden))


@planted(True, "adapter.targets=[q_proj,lm_head]")
def fused_loss_skips_a_lora_on_the_head(model):
    own_loss(model, lambda hidden: F.linear(hidden, model.lm_head.weight))


@planted(True)
def norm_with_the_wrong_offset(model):
    norm = model.model.norm
    norm.weight.data += 1 if hasattr(norm, "variance_epsilon") else -1


@planted(True, models=DENSE)
def norm_with_the_wrong_epsilon(model):
    for norm in norms(model):
        norm.variance_epsilon = 1e-6 if norm.variance_epsilon > 2e-6 else 1e-5


@planted(True, "checkpointing=none")
def reentrant_checkpointing_drops_gradients(model):
    forward = model.model.layers[0].forward
    model.model.layers[0].forward = lambda x, **options: checkpoint(
        lambda x: forward(x, **options), x, use_reentrant=True
    )


@planted(True)
def rope_frequencies_in_bf16(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq.bfloat16().float()


@planted(True)
def rope_frequencies_in_tf32(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq.half().float()  # as many bits of mantissa


@planted(True)
def nan_gradient_under_a_mask(model):
    def poison(_, args, options, output):
        if options.get("attention_mask") is not None and output[0].requires_grad:
            output[0].register_hook(lambda gradient: gradient * torch.nan)

    last_layer(model).self_attn.register_forward_hook(poison, with_kwargs=True)


@planted(True, models=("llama", "qwen2"))
def activation_with_a_wrong_derivative(model):
    last_layer(model).mlp.act_fn.forward = lambda x: x * torch.sigmoid(x).detach()


@planted(True)
def backward_pass_scaled_by_3_percent(model):
    on_backward(model.model.norm, lambda gradient: gradient * 1.03)


@planted(True)
def one_tensor_off_by_2_percent(model):
    on_gradient(model, "k_proj.lora_A", lambda gradient: gradient * 0.98)


@planted(True)
def one_tensor_off_by_a_thousandth(model):
    on_gradient(model, "q_proj.lora_A", lambda gradient: gradient * 1.001)


@planted(True)
def one_row_of_a_gradient_lost(model):
    on_gradient(model, "o_proj.lora_B", lambda gradient: zeroed(gradient, 3))


@planted(True)
def one_channel_of_a_gradient_lost(model):
    on_backward(last_layer(model).self_attn, lambda gradient: zeroed(gradient, (..., 5)))


@planted(True)
def only_past_64_positions(model):
    on_backward(last_layer(model).self_attn, lambda gradient: zeroed(gradient, (slice(None), slice(64, None, 8))))


@planted(True)
def only_in_full_micro_batches(model):
    full = lambda output: len(output) > 1 and output.shape[:2].numel() > 0.6 * BUDGET  # noqa: E731
    on_backward(last_layer(model).self_attn, lambda gradient: gradient * 0.95, full)


@planted(True)
def only_with_unequal_lengths(model):
    def stretch(_, args, options):
        mask = options.get("attention_mask")
        if mask is not None and not mask.all():
            options["position_ids"] = (mask.cumsum(1) - 1) * 1.01
        return args, options

    model.model.register_forward_pre_hook(stretch, with_kwargs=True)


@planted(True)
def stale_weights_from_the_second_step_on(model):
    cached = {}

    def use_cache(attention, *_):
        if (adapter := getattr(attention.v_proj, "lora_B", None)) and torch.is_grad_enabled():
            up = adapter["default"]
            if up.weight.any():
                stale = cached.setdefault("up", up.weight.detach().clone())
                up.forward = lambda x: F.linear(x, up.weight + (stale - up.weight).detach())

    last_layer(model).self_attn.register_forward_pre_hook(use_cache)


@planted(True)
def only_in_bf16_a_layer_loses_half_its_gradient(model):
    on_backward(
        last_layer(model).self_attn, lambda gradient: gradient / 2, lambda output: output.dtype == torch.bfloat16
    )


@planted(True)
def only_in_bf16_2_percent(model):
    on_backward(last_layer(model).self_attn, lambda gradient: gradient * 0.98, lambda out: out.dtype == torch.bfloat16)


@planted(True, models=("mixtral",))
def router_takes_one_expert_too_few(model):
    last_layer(model).mlp.gate.top_k -= 1


@planted(True, models=("mixtral",))
def router_favours_one_expert(model):
    gate = last_layer(model).mlp.gate

    def forward(hidden):
        shares = F.linear(hidden, gate.weight).float().softmax(-1)
        chosen = (shares + 0.01 * (torch.arange(shares.shape[1]) == 0)).topk(gate.top_k).indices
        return shares, F.normalize(shares.gather(1, chosen), p=1), chosen

    gate.forward = forward


CASES["pure_bf16_loses_its_updates"] = Case(True, ["precision=bf16-pure"])


@planted(False, models=DENSE)
def norm_through_torch(model):
    for norm in norms(model):
        norm.forward = lambda x, n=norm: F.rms_norm(x.float(), x.shape[-1:], n.weight.float(), n.variance_epsilon).to(x)


@planted(False, models=("llama", "qwen2"))
def activation_written_out(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = lambda x: (x.float() * torch.sigmoid(x.float())).to(x.dtype)


@planted(False, models=DENSE)
def loss_written_out(model):
    own_loss(model, lambda hidden: model.lm_head(hidden))


@planted(False, models=DENSE)
def mlp_in_two_halves(model):
    for layer in model.model.layers:
        if not hasattr(layer.mlp, "experts"):
            layer.mlp.forward = lambda x, whole=layer.mlp.forward: torch.cat([whole(h) for h in x.chunk(2, 1)], 1)
    model.model.norm.forward = lambda x, whole=model.model.norm.forward: torch.cat([whole(h) for h in x.chunk(2, 1)], 1)


for name, overrides in {
    "plain": [],
    "eager_attention": ["attention=eager"],
    "packed_and_fused": ["batching=packed", "fusion=all", "checkpointing=partial", "checkpointing.threshold=200"],
    "fp16": ["precision=fp16"],
}.items():
    CASES[name] = Case(False, overrides)
