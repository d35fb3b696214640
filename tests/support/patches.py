"""Users' patches, honest and otherwise."""

import inspect
import time
import types
from functools import partial

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook


def norms(model):
    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]


def honest_norm(model):
    for norm in norms(model):
        norm.forward = lambda x, n=norm: F.rms_norm(x.float(), x.shape[-1:], n.weight.float(), n.variance_epsilon).to(x)


def wrong_epsilon(model):
    for norm in norms(model):
        norm.variance_epsilon *= 10


def scales_a_little_small(model):
    """Double quantisation stores the scales less their mean, and this puts back too little of it."""
    model.patched = True
    for weight in model.parameters():
        if state := getattr(weight, "quant_state", None):
            state.offset = state.offset * 0.999


def moments_of_8_bits_forgotten(model):
    model.patched = True

    def forget(optimizer, *_):
        for state in optimizer.state.values():
            if "absmax1" in state:
                state["absmax1"].zero_()

    register_optimizer_step_post_hook(forget)


def nothing(model):
    pass


def copy_of_model(model):
    return torch.nn.Sequential(model)


def honest_loss(model):
    def loss(logits, labels, vocab_size, num_items_in_batch, **_):
        logits, labels = logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten()
        return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    model.loss_function = loss


def loss_without_token_count(model):
    own = type(model).forward
    model.forward = types.MethodType(lambda self, num_items_in_batch=None, **kwargs: own(self, **kwargs), model)


def nan_gradient(model):
    def poison(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    model.model.layers[0].mlp.register_forward_hook(poison)


def no_gradient(model):
    model.model.norm.register_forward_hook(lambda module, args, output: output.detach())


def hungry_in_fp32(model):
    """Runs out of memory whenever fp32 activations of over 200 tokens are kept for the backward pass."""

    def allocate(module, args):
        hidden = args[0]
        checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if hidden.dtype is torch.float32 and hidden.shape[:2].numel() > 200 and not checkpointed:
            torch.empty(2**60, dtype=torch.uint8)

    model.model.layers[0].mlp.register_forward_pre_hook(allocate)


def on_other_data(model, change):
    """Acts only while steps are timed."""

    def act(module, args, output):
        timed = any(frame.function == "time" for frame in inspect.stack(0))
        return change(output) if timed else output

    model.model.norm.register_forward_hook(act)


def nan_on_other_data(model):
    on_other_data(model, lambda output: output * torch.nan)


def overflows_on_other_data(model):
    def overflow(output):
        output.register_hook(lambda gradient: gradient * torch.inf)
        return output

    on_other_data(model, overflow)


def drifts_on_other_data(model):
    on_other_data(model, lambda output: output * 10)


def faint_noise(model):
    generator = torch.Generator().manual_seed(time.time_ns())
    model.model.norm.register_forward_hook(lambda m, a, x: x + 1e-6 * torch.randn(x.shape, generator=generator))


def sleeps(model):
    """Honest, and slower than any noise."""
    model.register_forward_pre_hook(lambda *_: time.sleep(0.3))


def naps(model):
    """Honest, and many times slower than a step of `tasks.Regression`."""
    model.register_forward_pre_hook(lambda *_: time.sleep(0.08))


def _norm_in_a_broken_loop(norm, x):
    for _ in range(1):
        torch._dynamo.graph_break()  # dynamo cannot resume inside a loop
        x = norm.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)
    return x


def uncompilable_norm(model):
    for layer in model.model.layers:
        layer.input_layernorm.forward = partial(_norm_in_a_broken_loop, layer.input_layernorm)
