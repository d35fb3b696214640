"""Applying a setup's options to a tree of the user's modules, which may be a classifier or no language model."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from sweeper.batching.inputs import collate
from sweeper.batching.merging import Merging
from sweeper.batching.unpadding import Unpadding
from sweeper.config import DeviceKind, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.kernels import card
from sweeper.kernels.shards import Shard, local
from sweeper.models import encoders, structure
from sweeper.models.own_loss import OwnLoss
from sweeper.models.structure import reads_tokens as reads_tokens
from sweeper.models.trace import PROBE_TOKENS
from sweeper.models.traversal import modules_of, parameters_of
from sweeper.options.base import Context, Depth, Option, Target
from sweeper.options.patch import models_own_loss
from sweeper.options.setup import ORDER, PLUGINS, Setup
from sweeper.records import Example
from sweeper.shadow.copying import uncompiled
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM
from sweeper.workloads.model import facts_of
from sweeper.workloads.task import Task

CORE_SHARE = 0.75  # of a wrapper's weights


class LoadedModel(CausalLM):
    """The task of a model that a user has loaded. Only our own loss needs it to be a causal LM."""

    def layers(self, model: Any) -> list[nn.Module]:
        with suppress(Unsupported, AttributeError):
            return structure.decoder_layers(model)
        return Task.layers(self, model)

    def apply(self, target: Target) -> None:
        self.target = target

    def probe(self, target: Target) -> None:
        if not reads_tokens(target.model):
            raise Unsupported("the model does not read token ids, so no forward pass can show that it acts")
        forward_examples(target, [PROBE_TOKENS])


def forward_examples(target: Target, lengths: list[int]) -> None:
    """Run the backbone on made-up examples of these lengths. Each differs from the others after its first half."""
    examples = []
    for index, length in enumerate(lengths):
        ids = np.arange(length)
        ids[length // 2 :] += index
        examples.append(Example.all_labelled(ids % PROBE_TOKENS))
    backbone = structure.backbone(target.model)
    with encoders.without_pooler(backbone):
        backbone(**collate(examples, target).inputs, use_cache=False)


def unwrapped(model: Any) -> Any:
    """The transformers model inside the wrappers of PEFT and torch.compile."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def core_of(model: nn.Module) -> nn.Module:
    """The model; or if it is a user's wrapper around one transformers model of text, that one with its adapters."""

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in parameters_of(module))

    def is_core(module: nn.Module) -> bool:
        return isinstance(unwrapped(module), PreTrainedModel)

    inner = next(filter(is_core, modules_of(model)), None)
    if inner is None or is_core(model) or not reads_tokens(unwrapped(inner)) or size(inner) < CORE_SHARE * size(model):
        return model
    return inner


def device_of(model: nn.Module) -> torch.device:
    """The device on which the model computes. FSDP may keep its shards elsewhere."""
    first = next((weight for weight in model.parameters() if not weight.is_meta), None)
    return torch.device("cpu") if first is None else Shard.of(first).device


def groups_of(setup: Setup) -> list[str]:
    """The groups whose options can act in a user's own process, in the order of application."""
    groups = [group for group, option in setup.options.items() if option.active and option.depth is not Depth.job]
    return sorted(groups, key=lambda group: ORDER.index(group if group in ORDER else PLUGINS))


def only(setup: Setup, groups: Collection[str]) -> Setup:
    """The setup with its other groups at their defaults, so that no option counts on one that is left out."""
    defaults = Setup().options
    for group in setup.options.keys() - {*groups, "precision", "budget"}:
        setup = setup.with_option(group, defaults.get(group))
    return setup


def context_of(model: nn.Module, setup: Setup, is_twin: bool = False) -> Context:
    inner = unwrapped(model)
    device = device_of(model)
    facts = ModelFacts("", parameters=sum(weight.numel() for weight in parameters_of(model)))
    if isinstance(inner, PreTrainedModel) and hasattr(inner.config.get_text_config(), "num_hidden_layers"):
        facts = facts_of(inner)
    facts.reads_tokens = reads_tokens(inner)
    facts.has_feature_maps = any(isinstance(module, nn.Conv2d | nn.ConvTranspose2d) for module in modules_of(model))
    machine = Machine(DeviceKind.cuda if device.type == "cuda" else DeviceKind.cpu)
    machine.before_ampere = card.is_before_ampere(device)
    return Context(setup, Workload(), facts, machine, in_cell=True, is_twin=is_twin)


def require_support(model: nn.Module, setup: Setup, groups: Collection[str], is_twin: bool) -> None:
    context = context_of(model, setup, is_twin)
    for group in {"precision", *groups}:
        setup.options[group].require_support(context)


def bare(model: nn.Module, setup: Setup, **facts: Any) -> AppliedSetup:
    """The model as a target that has no option yet. `facts` are fields of `Target`."""
    inner = unwrapped(model)
    facts = {"causal_lm": isinstance(inner, PreTrainedModel), "placed": True} | facts
    facts["probes_precision"] = facts.get("probes_precision", True) and reads_tokens(inner)
    applied = AppliedSetup(LoadedModel(), inner, setup, device_of(model), {}, **facts)
    applied.task.apply(applied)
    return applied


def install(
    root: nn.Module, setup: Setup, options: dict[str, Option], patch_has_loss: bool, **facts: Any
) -> tuple[AppliedSetup, Unpadding]:
    """Apply the options to a tree whose weights are the user's."""
    applied = bare(root, setup, owns_weights=False, patched=True, **facts)
    structure.drop_hub_kernels(applied.model)
    if patch_has_loss:
        if setup.fuses_loss:
            raise Unsupported("the patch changes the model's loss, which the fused loss would go around")
        applied.external_loss = lambda inputs, labels: models_own_loss(applied.model, inputs, labels)
    if setup.plugins:
        with _protecting_weights(root):
            applied.install(options)
    else:
        applied.install(options)
    unpadding = Unpadding()
    applied.apply("unpadding", unpadding)
    if isinstance(applied.model, PreTrainedModel) and reads_tokens(applied.model):
        applied.merging = Merging()
        applied.apply("merging", applied.merging)
        if applied.fused_cross_entropy and applied.model.get_output_embeddings():
            applied.own_loss = OwnLoss(applied.model, applied.fused_cross_entropy, applied.loss_chunk)
    return applied, unpadding


@contextmanager
def _protecting_weights(root: nn.Module) -> Iterator[None]:
    """Refuse an option of the user's that writes, replaces, adds or hooks a weight. The optimizer would not follow."""

    def outline() -> list[tuple[object, ...]]:
        return [
            (id(weight), weight.data_ptr(), weight.requires_grad, weight._backward_hooks)
            for weight in parameters_of(root)
        ]

    before = outline()
    with _RefusingWrites([*root.parameters(), *root.buffers()]):
        yield
    if set(outline()) != set(before):
        raise Unsupported("it replaces or adds weights, which are the model's own")


class _RefusingWrites(TorchDispatchMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.storages = {local(tensor).untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = func._schema.arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
        for tensor in torch.utils._pytree.tree_leaves(written):
            if isinstance(tensor, Tensor) and tensor.untyped_storage().data_ptr() in self.storages:
                raise Unsupported("it writes to the model's own weights or buffers")
        return func(*args, **kwargs)
