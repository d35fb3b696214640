"""Copying a module tree, so that the copy computes with the model's own weights and can be edited freely."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from functools import partial, update_wrapper
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from transformers import PretrainedConfig

from sweeper.libraries import is_users, package_of
from sweeper.models.quantized import is_packed
from sweeper.models.rebinding import Copyable, cell_contents
from sweeper.models.traversal import modules_of
from sweeper.shadow import sharding

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
MAPPINGS = (dict, OrderedDict, defaultdict)
COLLECTIONS = (list, tuple, set, deque)
ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}

Hook = Callable[..., Any]
ReplaceHook = Callable[[nn.Module, Hook], Hook]  # from the user's module and a hook on it, to the copy's hook


class Rebinder:
    """Makes values refer to a copy's modules and tensors in place of the model's.

    It looks into methods, closures, default arguments and plain containers. A value that holds nothing of the model
    comes back as it is, and so is shared.
    """

    def __init__(self, counterparts: Mapping[int, Any]) -> None:
        self.counterparts = counterparts  # by the id of a part of the model
        self._done: dict[int, tuple[Any, Any]] = {}  # by id: a value, kept alive, and its result

    def __call__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) in self.counterparts:
            return self.counterparts[id(value)]
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # it may refer to itself
            self._done[id(value)] = value, self._rebind(value)
        return self._done[id(value)][1]

    def _rebind(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            before_compilation = vars(value).get("_torchdynamo_orig_callable")  # the setup decides what is compiled
            return self(before_compilation) if before_compilation else self._function(value)
        if isinstance(value, MethodType):
            parts = [value.__func__, value.__self__]
            rebound = list(map(self, parts))
            return value if same_objects(parts, rebound) else MethodType(*rebound)
        if type(value) is partial:
            parts = [value.func, *value.args, *value.keywords.values()]
            if same_objects(parts, list(map(self, parts))):
                return value
            keywords = {key: self(each) for key, each in value.keywords.items()}
            call = partial(self(value.func), *map(self, value.args), **keywords)
            vars(call).update(vars(value))
            return call
        if isinstance(value, Copyable):
            return self(value.function)
        if type(value) in MAPPINGS or type(value) in COLLECTIONS:
            rebuilt = self.rebuilt(value)
            return value if same_objects(contents(value), contents(rebuilt)) else rebuilt
        return value

    def rebuilt(self, container: Any) -> Any:
        """A new container of the same type, with each key and value rebound."""
        if type(container) is tuple:
            return tuple(map(self, container))
        new = copy(container)
        new.clear()
        if isinstance(container, dict):
            new.update((self(key), self(value)) for key, value in container.items())
        elif isinstance(container, set):
            new.update(map(self, container))
        else:
            new.extend(map(self, container))
        return new

    def cell(self, cell: CellType, function: FunctionType) -> CellType:
        """The cell itself where possible, so that a `nonlocal` write reaches the user's closure."""
        held = cell_contents(cell)
        rebound = list(map(self, held))
        return cell if same_objects(held, rebound) else CellType(*rebound)

    def _function(self, function: FunctionType) -> FunctionType:
        cells = [self.cell(cell, function) for cell in function.__closure__ or ()]
        defaults = list(map(self, function.__defaults__ or ()))
        keywords = {name: self(value) for name, value in (function.__kwdefaults__ or {}).items()}
        before = [
            *(function.__closure__ or ()),
            *(function.__defaults__ or ()),
            *(function.__kwdefaults__ or {}).values(),
        ]
        if same_objects(before, [*cells, *defaults, *keywords.values()]):
            return function
        new = FunctionType(function.__code__, function.__globals__, function.__name__, tuple(defaults), tuple(cells))
        new.__kwdefaults__ = keywords
        update_wrapper(new, function)
        return new


class ModelCopy:
    """A second module tree. It has its own modules, tables and configs, and shares all else with the model."""

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[Tensor, Tensor],
        replace_hook: ReplaceHook,
        trusted_hooks: frozenset[int] = frozenset(),
        rebinder: Callable[[Mapping[int, Any]], Rebinder] = Rebinder,
    ) -> None:
        """`tensors` are the weights and buffers that the copy has in place of the model's.

        The user's hooks go through `replace_hook`, but for those whose ids are in `trusted_hooks`.
        """
        self.model = uncompiled(model)
        self.modules = [module for module in modules_of(self.model) if not isinstance(module, OptimizedModule)]
        self.counterparts: dict[int, Any] = {}
        self._replace_hook = replace_hook
        self._trusted_hooks = trusted_hooks
        self.configs = list(_configs(self.modules).values())
        for config in self.configs:
            deepcopy(config, self.counterparts)
        for module in self.modules:
            self.counterparts[id(module)] = object.__new__(sharding.unsharded_class(module))
            for weight in module._parameters.values():
                if weight is not None and is_packed(weight) and id(weight) not in self.counterparts:
                    self.counterparts[id(weight)] = alias(weight)
        for module in modules_of(self.model):
            self.counterparts[id(module)] = self.counterparts[id(uncompiled(module))]
        self.counterparts |= {id(own): substitute for own, substitute in tensors.items()}

        self.rebind = rebinder(self.counterparts)
        for module in self.modules:
            self._fill(module)
        self.root: Any = self.of(self.model)

    def of(self, part: Any) -> Any:
        """The copy's counterpart of a module or a config."""
        return self.counterparts[id(part)]

    def _fill(self, module: nn.Module) -> None:
        attributes = vars(self.of(module))
        for name, value in vars(module).items():
            if name in HOOK_TABLES:
                # The root's hooks have run by the time that a call is sent to the copy.
                attributes[name] = OrderedDict() if module is self.model else self._hooks(module, value)
            elif name == "forward" and module is self.model:
                attributes[name] = self.rebind(without_autocast(value))
            elif name in ("_parameters", "_buffers", "_modules"):
                attributes[name] = {key: self.counterparts.get(id(each), each) for key, each in value.items()}
            elif name in MODULE_TABLES or is_mirrored_container(module, value):
                attributes[name] = copy(value)
            elif name not in ("_compiled_call_impl", "_original_forward"):
                attributes[name] = self.rebind(value)
        attributes["_parameters"] = sharding.gathering(attributes["_parameters"])

    def _hooks(self, module: nn.Module, table: dict[int, Hook]) -> dict[int, Hook]:
        hooks: dict[int, Hook] = OrderedDict()
        for key, hook in table.items():
            if is_users(hook) and key not in self._trusted_hooks:
                hooks[key] = self._replace_hook(module, hook)
            elif not sharding.is_fsdp_hook(hook):
                hooks[key] = self.rebind(hook)
        return hooks


def is_mirrored_container(owner: object, value: object) -> bool:
    """Whether a copy has its own version of this attribute: PEFT keeps its adapters' state in lists and dicts.

    Other containers are shared, since the user's code may hold on to them.
    """
    return type(value) in (dict, list, set) and (package_of(owner) == "peft" or isinstance(owner, PretrainedConfig))


def alias(weight: Any) -> nn.Parameter:
    """Another frozen parameter of the same class on the same storage. A 4-bit weight gets its own compute dtype."""
    new: Any = Tensor._make_subclass(type(weight), weight.detach(), False)
    vars(new).update(vars(weight))
    if is_packed(weight):
        new.quant_state = copy(weight.quant_state)
    return new


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def without_autocast(forward: Any) -> Any:
    """A model's `forward`, less the autocast that accelerate has wrapped around it."""
    function = getattr(forward, "__func__", forward)
    wrapper = getattr(function, "__wrapped__", None)
    if not (isinstance(wrapper, ConvertOutputsToFp32) and package_of(function) == "accelerate"):
        return forward
    inner = wrapper.model_forward.__wrapped__
    return without_autocast(MethodType(inner, forward.__self__) if isinstance(forward, MethodType) else inner)


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _configs(modules: list[nn.Module]) -> dict[int, PretrainedConfig]:
    """The modules' configs and the configs inside those, by id."""
    found: dict[int, PretrainedConfig] = {}
    waiting = [vars(module).get("config") for module in modules]
    while waiting:
        config = waiting.pop()
        if isinstance(config, PretrainedConfig) and id(config) not in found:
            found[id(config)] = config
            waiting += vars(config).values()
    return found
