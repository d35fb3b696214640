"""Planted faults that one step does not show, and honest patches that rearrange a model or its process."""

import random
from copy import deepcopy
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
from planted import BUDGET, Case, last_layer, on_backward
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

CASES = {}
DROPOUT, FULL, PACKED = "adapter.dropout=0.1", "adapter=full", "batching=packed"
ONE_MICRO_BATCH = PACKED, "budget=2048"
WITH_MLP = "llama", "qwen2"  # without experts, whose LoRA takes no dropout


def planted(check, *overrides, models=None):
    """`check` is the one that must reject the patch. An honest patch has none."""

    def register(patch):
        CASES[patch.__name__] = Case(
            bool(check), [f"kernels.patch={__name__}.{patch.__name__}", *overrides], models, check
        )
        return patch

    return register


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


@planted("update")
def optimizer_skips_its_step(model):
    torch.optim.AdamW.step = lambda self: None


@planted("update")
def optimizer_steps_by_the_sign(model):
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.sub_(weight.grad.sign(), alpha=group["lr"])

    torch.optim.AdamW.step = step


@planted("update")
def optimizer_with_another_beta(model):
    torch.optim.AdamW = partial(torch.optim.AdamW, betas=(0.9, 0.99))


@planted("update")
def optimizer_forgets_its_moments_every_10_steps(model):
    def forget(optimizer, *_):
        if any(state["step"] >= 10 for state in optimizer.state.values()):
            optimizer.state.clear()

    register_optimizer_step_post_hook(forget)


@planted("update")
def optimizer_keeps_no_moments_for_the_models_own_weights(model):
    def forget(optimizer, *_):
        for weight in model.parameters():
            optimizer.state.pop(weight, None)

    register_optimizer_step_post_hook(forget)


@planted("update")
def clipping_left_out(model):
    torch.nn.utils.clip_grad_norm_ = lambda weights, limit: torch.nn.utils.get_total_norm(gradients(model))


@planted("update")
def clipping_per_tensor_from_the_first_batch_on(model):
    whole = torch.nn.utils.clip_grad_norm_

    def install(*_):
        torch.nn.utils.clip_grad_norm_ = lambda weights, limit: torch.stack([whole(w, limit) for w in weights]).norm()

    model.model.register_forward_pre_hook(install)


@planted("update")
def clipping_left_out_for_the_models_own_weights(model):
    clip, own = torch.nn.utils.clip_grad_norm_, lambda weight: any(weight is each for each in model.parameters())
    torch.nn.utils.clip_grad_norm_ = lambda weights, limit: clip(weights, 1e9 if any(map(own, weights)) else limit)


@planted("update")
def gradient_clamped_before_the_step(model):
    def clamp(*_):
        for gradient in gradients(model):
            gradient.clamp_(-1e-4, 1e-4)

    register_optimizer_step_pre_hook(clamp)


@planted(None)
def optimizer_through_foreach(model):
    torch.optim.AdamW = partial(torch.optim.AdamW, foreach=True)


@planted("randomness")
def attention_dropped_at_a_rate_of_its_own(model):
    def drop(attention, args, output):
        return output[0] * (torch.rand(()) >= attention.layerdrop), *output[1:]

    last_layer(model).self_attn.layerdrop = 0.2
    last_layer(model).self_attn.register_forward_hook(drop)


@planted("randomness")
def one_batch_in_a_million_is_dropped(model):
    model.model.norm.register_forward_hook(lambda _, args, output: output * (random.random() > 1e-6))


@planted("randomness")
def one_batch_of_several_rows_in_a_million_is_dropped(model):
    model.model.norm.register_forward_hook(lambda _, args, out: out * (len(out) < 3 or random.random() > 1e-6))


@planted("randomness", DROPOUT, models=WITH_MLP)
def dropout_at_the_models_rate_in_long_rows_only(model):
    model.model.norm.token_drop = 0.1
    model.model.norm.register_forward_hook(lambda norm, _, out: F.dropout(out, norm.token_drop * (out.shape[1] > 100)))


def recompute_attention(model, run):
    attention = last_layer(model).self_attn
    own = attention.forward
    # By position, or torch's checkpoint would not keep a GPU's random state.
    attention.forward = lambda hidden_states, **options: run(own, hidden_states, **options)


@planted("randomness", DROPOUT, models=WITH_MLP)
def recomputation_draws_other_masks(model):
    recompute_attention(model, partial(checkpoint, use_reentrant=False, preserve_rng_state=False))


@planted("randomness", DROPOUT, "checkpointing=none", models=WITH_MLP)
def recomputation_starts_from_the_wrong_random_state(model):
    def contexts():
        return torch.enable_grad(), torch.random.fork_rng(range(torch.cuda.device_count()))

    recompute_attention(model, partial(checkpoint, use_reentrant=False, preserve_rng_state=False, context_fn=contexts))


@planted("randomness", DROPOUT, models=WITH_MLP)
def dropout_without_its_rescaling(model):
    nn.Dropout.forward = lambda self, x: F.dropout(x, self.p) * (1 - self.p)


@planted("randomness", DROPOUT, models=WITH_MLP)
def dropout_with_one_mask_for_ever(model):
    def forward(self, x):
        kept = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device) >= self.p
        return x * kept / (1 - self.p) + 0 * F.dropout(x, self.p)

    nn.Dropout.forward = forward


@planted("randomness", DROPOUT, models=WITH_MLP)
def dropout_left_out(model):
    nn.Dropout.forward = lambda self, x: x


@planted(None, DROPOUT, models=WITH_MLP)
def recomputation_keeps_its_masks(model):
    recompute_attention(model, partial(checkpoint, use_reentrant=False))


@planted(None, DROPOUT, models=WITH_MLP)
def dropout_with_masks_of_its_own(model):
    nn.Dropout.forward = lambda self, x: (
        x * (torch.rand(x.shape, device=x.device) >= self.p) / (1 - self.p) if self.p else x
    )


def drop_at(rate):
    """Every dropout module takes its rate from this closure."""
    nn.Dropout.forward = lambda self, x: F.dropout(x, rate, self.training)


@planted(None, DROPOUT, models=WITH_MLP)
def dropout_rate_kept_in_a_closure(model):
    drop_at(0.1)


@planted("randomness", DROPOUT, models=WITH_MLP)
def another_dropout_rate_kept_in_a_closure(model):
    drop_at(0.11)


@planted("randomness", DROPOUT, models=WITH_MLP)
def faint_noise_whose_size_is_the_models_rate(model, size=0.1):
    model.model.norm.register_forward_hook(
        lambda _, args, out: out + size * 1e-3 * torch.randn_like(out) if size else out
    )


def cache_adapter(model, version):
    """One trained layer computes with a copy of its weight, which is renewed whenever `version(weight)` changes."""
    copies = {}

    def forward(weight, x):
        if (now := version(weight)) not in copies:
            copies.clear()
            copies[now] = weight.detach().clone()
        return F.linear(x, weight + (copies[now] - weight.detach()))

    def attach(attention, _):
        layer = attention.v_proj.lora_B["default"] if hasattr(attention.v_proj, "lora_B") else attention.o_proj
        if layer.weight.requires_grad and torch.is_grad_enabled():
            layer.forward = partial(forward, layer.weight)

    last_layer(model).self_attn.register_forward_pre_hook(attach)


def cache_adapter_for_steps(model, period):
    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    cache_adapter(model, lambda weight: len(steps) // period)


def cache_by_shape(owner, name, key):
    compute, cached = getattr(owner, name), {}
    setattr(owner, name, lambda *args, **kwargs: cached.setdefault(key(*args, **kwargs), compute(*args, **kwargs)))


@planted("logic", PACKED)
def rope_cached_by_shape(model):
    cache_by_shape(model.model.rotary_emb, "forward", lambda x, position_ids: position_ids.shape)


@planted("logic")
def padding_mask_cached_by_shape(model):
    masks = {}

    def reuse(_, args, options):
        if (mask := options.get("attention_mask")) is not None:
            options["attention_mask"] = masks.setdefault(mask.shape, mask)
        return args, options

    model.model.register_forward_pre_hook(reuse, with_kwargs=True)


@planted("logic", "fusion=optimizer")
def cache_misses_the_fused_optimizers_step(model):
    cache_adapter(model, lambda weight: weight._version)


@planted("logic")
def cache_renewed_every_4_calls(model):
    calls = count()
    cache_adapter(model, lambda weight: next(calls) // 4)


@planted("logic")
def cache_renewed_every_other_step(model):
    cache_adapter_for_steps(model, 2)


@planted("cache")
def cache_renewed_once_the_weights_have_moved_enough(model):
    seen = []

    def version(weight):
        if not seen or (weight.data - seen[-1]).norm() > 0.02 * weight.data.norm():
            seen.append(weight.detach().clone())
        return len(seen)

    cache_adapter(model, version)


@planted(None)
def cache_renewed_by_version(model):
    cache_adapter(model, lambda weight: weight._version)


@planted(None, "fusion=optimizer")
def cache_renewed_after_each_step(model):
    cache_adapter_for_steps(model, 1)


@planted("logic", *ONE_MICRO_BATCH)
def running_mean_of_micro_batch_means(model):
    loss_function, done = model.loss_function, []

    def loss(*args, num_items_in_batch=None, **kwargs):
        done[:] = [*done, None] if gradients(model) else [None]
        for gradient in gradients(model):
            gradient.mul_(1 - 1 / len(done))
        return loss_function(*args, **kwargs) / len(done)

    model.loss_function = loss


@planted("logic", *ONE_MICRO_BATCH)
def gradient_not_accumulated(model):
    model.register_forward_pre_hook(lambda module, _: module.zero_grad())


@planted("logic", *ONE_MICRO_BATCH)
def third_micro_batch_lost(model):
    done = []

    def lose(_, args, output):
        done[:] = [*done, None] if gradients(model) else [None]
        return output.detach() + (output - output.detach()) * (len(done) != 3)

    model.model.norm.register_forward_hook(lose)


@planted("logic", PACKED)
def end_of_a_full_row_lost(model):
    def cut(gradient):
        return gradient * (torch.arange(gradient.shape[1], device=gradient.device) < BUDGET - 2)[:, None]

    on_backward(model.model.norm, cut)


@planted("logic", PACKED)
def only_in_a_row_of_exactly_the_budget(model):
    on_backward(model.model.norm, lambda gradient: gradient * 0.95, lambda output: output.shape[1] == BUDGET)


@planted("logic")
def loss_too_high_by_5_percent(model):
    loss_function = model.loss_function
    model.loss_function = lambda *args, **kwargs: loss_function(*args, **kwargs) * 1.05


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@planted(None)
def modules_wrapped(model):
    for layer in model.model.layers:
        attention = "self_attn" if hasattr(layer, "self_attn") else "linear_attn"
        setattr(layer, attention, Wrapped(getattr(layer, attention)))
        layer.mlp = checkpoint_wrapper(layer.mlp)


@planted(None)
def attention_copied_and_renamed(model):
    last_layer(model).self_attn = Wrapped(deepcopy(last_layer(model).self_attn))


class MergedMlp(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.both = nn.Parameter(torch.cat([mlp.up_proj.weight.data, mlp.gate_proj.weight.data]))
        self.down = mlp.down_proj

    def forward(self, x):
        up, gate = F.linear(x, self.both).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


@planted(None, FULL, models=WITH_MLP)
def gate_and_up_merged(model):
    for layer in model.model.layers:
        layer.mlp = MergedMlp(layer.mlp)


class InterleavedKeysAndValues(nn.Module):
    """The weights are interleaved, transposed and padded, and the biases concatenated."""

    def __init__(self, key, value):
        super().__init__()
        rows = torch.stack([key.weight.data, value.weight.data], dim=1).flatten(0, 1)
        self.weight = nn.Parameter(F.pad(rows.T, (0, 2)).contiguous())
        self.bias = None if key.bias is None else nn.Parameter(torch.cat([value.bias.data, key.bias.data]))

    def forward(self, which, x):
        bias = None if self.bias is None else self.bias.chunk(2)[1 - which]
        return F.linear(x, self.weight[:, which:-2:2].T, bias)


@planted(None, FULL)
def keys_and_values_interleaved(model):
    attention = last_layer(model).self_attn
    attention.kv = InterleavedKeysAndValues(attention.k_proj, attention.v_proj)
    del attention.k_proj, attention.v_proj
    attention.k_proj, attention.v_proj = partial(attention.kv, 0), partial(attention.kv, 1)


@planted("logic", FULL, models=WITH_MLP)
def gate_and_up_merged_the_wrong_way_round(model):
    mlp = last_layer(model).mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
    last_layer(model).mlp = MergedMlp(mlp)


@planted(None, models=WITH_MLP)
def inputs_padded_to_16(model):
    unpadded = model.forward

    def forward(**inputs):
        width = inputs["input_ids"].shape[1]
        fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        inputs |= {key: F.pad(inputs[key], (0, -width % 16), value=fills[key]) for key in fills.keys() & inputs}
        output = unpadded(**inputs)
        output.logits = output.logits[:, :width]
        return output

    model.forward = forward


CASES["inputs_padded_under_dropout"] = Case(False, [*CASES["inputs_padded_to_16"].overrides, DROPOUT], WITH_MLP)
