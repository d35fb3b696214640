"""A backend for torch.compile that puts torch's fused attention in the place of one that is written out.

It finds `dropout(softmax(masked_fill(query @ key.mT * scale, mask, -inf))) @ value`, which inductor does not.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from sweeper.kernels import generators

# A method's node has its name as the target.
MATMULS = operator.matmul, torch.matmul, "matmul"
SOFTMAXES = F.softmax, torch.softmax, "softmax"
FILLS = torch.masked_fill, "masked_fill"
PRODUCTS = operator.mul, torch.mul, "mul"
QUOTIENTS = operator.truediv, torch.div, "div"


@dataclass
class _Attention:
    """Its nodes' values are (batch, heads, tokens, ...), but for the keys, whose last two dimensions are exchanged."""

    query: fx.Node
    keys: fx.Node
    value: fx.Node
    hidden: fx.Node  # the mask of the scores that are left out
    scale: float
    dropout: float
    inner: list[fx.Node]  # which nothing else reads, from the last to the first


def compile_graph(module: fx.GraphModule, inputs: list[Any], mode: str = "default") -> Callable[..., Any]:
    fuse_attention(module)
    return torch._inductor.compile(module, inputs, torch._inductor.list_mode_options(mode))


def fuse_attention(module: fx.GraphModule) -> None:
    """Rewrite a graph that dynamo has traced. In fp32, only attention that can skip its future scores gains."""
    graph = module.graph
    for node in list(graph.nodes):
        found = _attention_ending_at(node)
        if not found:
            continue
        is_causal = _is_always_causal(found.hidden, _example(found.inner[-1]))
        dtype = _example(node).dtype
        if dtype is torch.float32 and not is_causal:
            continue
        operands = found.query, found.keys, found.value, None if is_causal else found.hidden
        with graph.inserting_before(node):
            fused = graph.call_function(_attend, (*operands, found.scale, found.dropout, dtype))
        node.replace_all_uses_with(fused, propagate_meta=True)
        for each in (node, *found.inner):
            graph.erase_node(each)
    module.recompile()


def _attend(
    query: Tensor, keys: Tensor, value: Tensor, hidden: Tensor | None, scale: float, dropout: float, dtype: torch.dtype
) -> Tensor:
    """Without `hidden`, it is causal. The output is contiguous, as a matmul's is, since the script may `view` it."""
    heads = query.to(dtype), keys.mT.to(dtype), value.to(dtype)
    mask = None if hidden is None else ~torch.atleast_2d(hidden)
    return F.scaled_dot_product_attention(*heads, mask, dropout, is_causal=hidden is None, scale=scale).contiguous()


def _attention_ending_at(output: fx.Node) -> _Attention | None:
    if not _is_matmul(output):
        return None
    node, value = output.args
    inner: list[Any] = []
    dropout = 0.0
    if _calls(node, (F.dropout,)):
        given = _arguments(node, p=0.5, training=True, inplace=False)
        dropout = given["p"] if given["training"] else 0.0
        node = _step_back(node, inner)
    if not _calls(node, SOFTMAXES):
        return None
    given = _arguments(node, dim=None)
    if given["dim"] not in (-1, 3) or not isinstance(dropout, int | float) or dropout == 1:
        return None
    node = _step_back(node, inner)
    if not _calls(node, FILLS):
        return None
    fill = _arguments(node, mask=None, value=None)
    node = _step_back(node, inner)
    scale = 1.0
    while _calls(node, PRODUCTS + QUOTIENTS) and not node.kwargs and isinstance(node.args[1], int | float):
        scale *= node.args[1] if node.target in PRODUCTS else 1 / node.args[1]
        node = _step_back(node, inner)
    if not (_is_matmul(node) and fill["value"] == -math.inf and scale > 0):
        return None
    found = _Attention(*node.args, value, fill["mask"], scale, dropout, [*inner, node])  # type: ignore[call-arg]
    return found if _is_replaceable(found, output) else None


def _is_replaceable(found: _Attention, output: fx.Node) -> bool:
    """The fused call stands where the last matmul did, so nothing may have written to its operands."""
    heads = [_example(each) for each in (found.query, found.keys, found.value)]
    scores = _example(found.inner[-1])
    return (
        all(len(each.users) == 1 for each in found.inner)
        and all(each.ndim == 4 and each.shape[:2] == scores.shape[:2] for each in heads)
        and _example(found.inner[0]).shape == scores.shape
        and not any(each._version for each in (*heads, _example(found.hidden)))
        and all(_example(each).dtype.itemsize >= scores.itemsize for each in found.inner)
        and scores.dtype is _example(output).dtype
    )


def _is_always_causal(mask: fx.Node, scores: Tensor) -> bool:
    """Whether it is made of constants alone, and hides just the future. A buffer's values might change."""
    sources = _ancestors(mask)
    queries, keys = scores.shape[-2:]
    if any(each.op not in ("call_function", "call_method") for each in sources):
        return False
    if not (isinstance(queries, int) and isinstance(keys, int) and queries == keys):
        return False
    if any(isinstance(example := _example(each), Tensor) and example._version for each in sources):
        return False
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for each in sorted(sources):
        copies[each] = graph.node_copy(each, copies.__getitem__)
    graph.output(copies[mask])
    with generators.forked(scores.device):
        before = generators.Generators(scores.device)
        hidden = fx.GraphModule({}, graph)()
        if generators.Generators(scores.device) != before:
            return False
    return bool((hidden == hidden.new_ones(queries, keys).triu(1)).all())


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found = set()
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _step_back(node: Any, passed: list[Any]) -> Any:
    passed.append(node)
    return node.args[0]


def _calls(node: Any, targets: tuple[Any, ...]) -> bool:
    return isinstance(node, fx.Node) and node.op.startswith("call_") and node.target in targets and bool(node.args)


def _is_matmul(node: Any) -> bool:
    return _calls(node, MATMULS) and len(node.args) == 2 and not node.kwargs


def _arguments(node: Any, **defaults: Any) -> dict[str, Any]:
    """A call's arguments after the first, by name."""
    return defaults | dict(zip(defaults, node.args[1:], strict=False)) | node.kwargs


def _example(node: Any) -> Any:
    """The fake tensor that dynamo has traced it with."""
    return node.meta.get("example_value")
