"""A model under torch's FSDP2: which weights are gathered together, how ranks stay in step, and the way back.

Each layer is one unit, and so is an input embedding that is not tied. The head is in the root, which stays gathered
during a micro-batch for the chunked loss. Gradients are reduced after every micro-batch, so no rank holds a whole one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from sweeper.errors import Unsupported
from sweeper.kernels.shards import Shard
from sweeper.options.parallel.split_weights import SplitWeight

T = TypeVar("T")


@dataclass
class Policy:
    gather_dtype: torch.dtype | None  # None: each weight's own
    reduce_dtype: torch.dtype
    reshard: bool
    offload: bool


class _Root(nn.Module):
    """FSDP's root, whose forward pass is a whole loss, so that the head stays gathered for a chunked or fused loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class ShardedModel:
    """Each of `parts` is a unit whose matrices are gathered and reduced together, and the model's rest is one more.

    Vectors are too small to matter and often need their fp32, so every rank keeps them whole. So it does the weights
    that the model wants in fp32.
    """

    def __init__(self, model: nn.Module, parts: list[nn.Module]) -> None:
        self.model = model
        self.root = _Root(model)
        self.originals = dict(model.named_parameters())
        self.weights = dict(self.originals)  # between steps: DTensors, and those that stay whole
        self.units: dict[Any, list[str]] = {}  # the names of the weights that each has sharded
        self._may_skip = False
        self._used = set[str]()
        self._watched = set[str]()

        names = {weight: name for name, weight in self.originals.items()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                self._places[names[weight]].append((module, attribute))
        in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        self.replicated = [n for n, w in self.originals.items() if w.ndim < 2 or any(part in n for part in in_fp32)]
        self._planned = _units(model, parts, {w: n for w, n in names.items() if n not in self.replicated})
        self._planned[self.root] = self._planned.pop(None)
        _require_plain(self.originals, self.replicated)

    @torch.no_grad()
    def shard(self, device: torch.device, policy: Policy) -> None:
        """One unit at a time, which is all that is ever whole."""
        for name in self.replicated:
            if isinstance(self.originals[name], SplitWeight):
                self._make_whole(name)
        keywords: dict[str, Any] = {
            "mesh": DeviceMesh.from_group(cast(Any, dist.group.WORLD), device.type),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if policy.offload else OffloadPolicy(),
            "ignored_params": {self.weights[name] for name in self.replicated},
        }
        for unit, names in self._planned.items():
            for name in names:
                self._make_whole(name)
            # Autocast does not cast an embedding, whose dtype is that of the whole residual stream.
            embeds = any(isinstance(module, nn.Embedding) for name in names for module, _ in self._places[name])
            dtypes = MixedPrecisionPolicy(None if embeds else policy.gather_dtype, policy.reduce_dtype, None, False)
            reshard = policy.reshard and unit is not self.root
            is_table = type(unit) is nn.Embedding and "forward" not in vars(unit)
            fully_shard(unit, reshard_after_forward=reshard, mp_policy=dtypes, **keywords)
            unit.set_unshard_in_backward(not is_table)  # a look-up's gradient needs no values
            self.units[unit] = names
            self.weights |= {name: self._present(name) for name in names}
            # Each rank's loss is already its share of the step's mean, so the ranks' gradients are only added.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # A layer is compiled inside FSDP's hooks, on plain tensors. Under this mark, dynamo would drop its guards.
        for module in self.model.modules():
            vars(module).pop("_is_fsdp_managed_module", None)

    def __call__(self, work: Callable[[], T]) -> T:
        """Run a forward pass. Every rank must, and afterwards all or none of them a backward pass."""
        self.reshard()  # a pass without a backward leaves weights gathered, and an update has made those stale
        return self.root(work)

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def gathered_units(self) -> int:
        return sum(not isinstance(self._present(names[0]), DTensor) for names in self.units.values() if names)

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """After a step's last backward pass: add up the gradients of the weights that every rank holds whole."""
        trainable = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        whole = {name: trainable[name] for name in self.replicated if name in trainable}
        if self._may_skip:
            by_rank: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(by_rank, self._used | {name for name, w in whole.items() if w.grad is not None})
            used = set[str]().union(*by_rank)
            self._used = set()
            _zero_missing(whole.values())
            for name in trainable.keys() - used:  # as in one process, where an optimizer then leaves it alone
                trainable[name].grad = None
        gradients = [weight.grad for weight in whole.values() if weight.grad is not None]
        if gradients:
            dist.all_reduce(flat := torch.cat([gradient.flatten().float() for gradient in gradients]))
            for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def allow_skipped_weights(self) -> None:
        """Give zeros to a weight that this rank's micro-batch does not reach. FSDP reduces only the gradients that
        there are, so ranks that differ in those would wait for each other for ever, or add up the wrong tensors.
        """
        self._may_skip = True
        for unit in self.units:
            unit.register_forward_hook(self._zero_in_backward, prepend=True)

    def require_lockstep(self) -> None:
        """Make ranks that are about to gather different units raise `Unsupported`, where they would hang."""
        group = dist.new_group(backend="gloo")  # on the host, so that no rank waits for its GPU

        def compare(place: int, *_: object) -> None:
            dist.all_reduce(extremes := torch.tensor([place, -place]), dist.ReduceOp.MAX, group)
            if extremes.sum():
                raise Unsupported(
                    "the ranks did not call the same layers in the same order, which FSDP needs. Call the model once "
                    "for each micro-batch, and skip no layer; or use parallel=ddp"
                )

        for place, unit in enumerate(self.units):
            unit.register_forward_pre_hook(partial(compare, place), prepend=True)
        self.root.register_forward_hook(partial(compare, len(self.units)), prepend=True)

    @torch.no_grad()
    def restore(self) -> None:
        """Put the model's original weights back, with their present values. Every rank must."""
        self.reshard()
        for name, original in self.originals.items():
            present = self.weights[name]
            if present is not original:
                original.data = Shard.of(present).whole()
                self._put(name, original)
        for unit in self.units:
            del _module_state_mapping[unit]  # or it could not be sharded again
        self.units = {}

    def _make_whole(self, name: str) -> None:
        original = self.originals[name]
        self._put(name, nn.Parameter(Shard.of(original).whole().contiguous(), original.requires_grad))
        original.data = torch.empty(0, dtype=original.dtype, device=original.device)

    def _put(self, name: str, weight: nn.Parameter) -> None:
        self.weights[name] = weight
        for module, attribute in self._places[name]:
            module._parameters[attribute] = weight

    def _present(self, name: str) -> Any:
        module, attribute = self._places[name][0]
        return module._parameters[attribute]

    def _zero_in_backward(self, unit: nn.Module, args: Any, output: Any) -> None:
        gathered = {name: self._present(name) for name in self.units[unit] if self.weights[name].requires_grad}
        for name in gathered.keys() - self._watched:  # FSDP keeps a gathered weight's object, and frees its memory
            gathered[name].register_post_accumulate_grad_hook(lambda _, name=name: self._used.add(name))
        self._watched.update(gathered)
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: _zero_missing(gathered.values()))


def _units(model: nn.Module, parts: list[nn.Module], names: dict[nn.Parameter, str]) -> dict[Any, list[str]]:
    """The parts that share no matrix with anything outside them, each with its matrices. Under None, all others."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False) if weight in names)

    left = uses(model)
    units = dict[Any, list[str]]()
    for part in parts:
        own = uses(part)
        if own and all(left[weight] == count for weight, count in own.items()):
            units[part] = [names[weight] for weight in own]
            left = left - own
    return units | {None: [names[weight] for weight in left]}


def _require_plain(weights: dict[str, nn.Parameter], replicated: list[str]) -> None:
    sharded = {name: weight for name, weight in weights.items() if name not in replicated}
    if not sharded:
        raise Unsupported("the model has no matrix for FSDP to shard")
    for name, weight in sharded.items():
        if type(weight) not in (nn.Parameter, SplitWeight):
            raise Unsupported(f"{name} is a {type(weight).__name__}, and only plain tensors are sharded")
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise Unsupported(f"{name} has a hook, which would be lost when FSDP replaces that tensor")


def _zero_missing(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
