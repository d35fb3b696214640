"""The arithmetic that a language model's step cannot do without. Padding and recomputation are not counted."""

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
    return total + sum(_attention_flops(layer, index, examples) for index, layer in enumerate(config.per_layer_config))


def _attention_flops(config: Any, index: int, examples: list[Example]) -> int:
    """`config` is the layer's own: Gemma 4's heads are twice as wide in some layers as in others."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    reach = {"full_attention": None, "hybrid": None, "sliding_attention": window, "hybrid_sliding": window}
    kind = kinds[index] if kinds else "sliding_attention"
    if kind not in reach or not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    usual = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = heads * sum(getattr(config, key, None) or usual for key in ("qk_head_dim", "v_head_dim"))
    # Scores and values each take one product forward and two backward.
    return 6 * width * sum(_pairs(len(example), reach[kind]) for example in examples)


def _pairs(length: int, window: int | None) -> int:
    """Of a token and one that it attends to."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
