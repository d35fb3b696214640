from functools import wraps

from jobs import bare
from transformers.models.llama.modeling_llama import LlamaMLP

from sweeper.models.recognition import computes_as


def test_a_patch_on_the_class_or_the_instance_is_not_the_known_code(monkeypatch):
    first, second = (layer.mlp for layer in bare("qwen2").model.layers)
    original = type(first).forward
    first.forward = wraps(original)(lambda x: 2 * original(first, x))
    assert (computes_as(first, LlamaMLP), computes_as(second, LlamaMLP)) == (False, True)
    monkeypatch.setattr(type(second), "forward", wraps(original)(lambda self, x: 2 * original(self, x)))
    assert not computes_as(second, LlamaMLP, type(second))
