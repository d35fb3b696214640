"""The arithmetic that a language model's step cannot do without. Padding and recomputation are not counted."""

from collections import Counter
from typing import Any

from sweeper.records.examples import Example


def step_flops(model: Any, examples: list[Example]) -> float:
    config = model.config.get_text_config()
    tokens, labels = sum(map(len, examples)), sum(example.labels for example in examples)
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
        # A product each for the forward pass and the input's gradient, and a third only for a weight that trains.
        used = weight.numel() * (chosen / len(weight) if chosen and weight.ndim == 3 and weight.shape[1] > 1 else 1)
        total += (6 if weight.requires_grad else 4) * used * (labels if weight in head else tokens)

    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    for kind, layers in Counter(getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers).items():
        if kind in ("full_attention", "sliding_attention"):  # two products forward and four backward
            reach = window if kind == "sliding_attention" else None
            total += 12 * width * layers * sum(_pairs(len(example), reach) for example in examples)
    return total


def _pairs(length: int, window: int | None) -> int:
    """Of a token and one that it attends to."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
