"""The model FLOPs of a language model's step, for MFU. Padding and recomputation are not counted.

A frozen matrix costs two matmuls, and a trained one three.
"""

from typing import Any

from sweeper.models.quantized import elements
from sweeper.models.structure import head_sizes, layer_configs


def step_flops(model: Any, lengths: list[int], labels: int) -> float:
    config = model.config.get_text_config()
    head = set(model.get_output_embeddings().parameters())
    tables = {
        module.weight
        for module in model.modules()
        if type(module).__name__.endswith("Embedding") and hasattr(module, "weight")
    }
    chosen = getattr(config, "num_experts_per_tok", None)

    total = 0.0
    for weight in model.parameters():
        if weight.ndim < 2 or (weight in tables and weight not in head):
            continue
        # One matmul each for the forward pass and the input's gradient, and a third only for a weight that trains.
        used = elements(weight) * (chosen / len(weight) if chosen and weight.ndim == 3 and weight.shape[1] > 1 else 1)
        total += (6 if weight.requires_grad else 4) * used * (labels if weight in head else sum(lengths))
    return total + sum(_attention_flops(layer, index, lengths) for index, layer in enumerate(layer_configs(config)))


def _attention_flops(config: Any, index: int, lengths: list[int]) -> int:
    """One layer's attention FLOPs, from its own config: Gemma 4's head size differs between layers."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    reach = {"full_attention": None, "hybrid": None, "sliding_attention": window, "hybrid_sliding": window}
    kind = kinds[index] if kinds else "sliding_attention"
    if kind not in reach or not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    width = heads * sum(head_sizes(config))
    # Scores and values each take one matmul forward and two backward.
    return 6 * width * sum(_pairs(length, reach[kind]) for length in lengths)


def _pairs(length: int, window: int | None) -> int:
    """The number of query-key pairs in one sequence."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
