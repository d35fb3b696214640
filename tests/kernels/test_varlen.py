"""Attention over packed sequences."""

import numpy as np
import pytest
import torch

from sweeper.kernels import varlen
from sweeper.kernels.varlen import Bounds


@pytest.mark.parametrize(("window", "cap"), [(None, None), (3, None), (3, 0.5)])
def test_the_reference_implementation_is_attention_within_each_sequence(window, cap):
    query, (key, value) = torch.randn(12, 4, 8), torch.randn(2, 12, 2, 8)
    output = varlen.plain(varlen.Call(Bounds([7, 5], query.device), 0.3, window, cap, 0), query, key, value)
    for token, head in np.ndindex(12, 4):
        seen = slice(max(0 if token < 7 else 7, token + 1 - (window or 12)), token + 1)
        scores = key[seen, head // 2] @ query[token, head] * 0.3
        weights = (cap * torch.tanh(scores / cap) if cap else scores).softmax(0)
        torch.testing.assert_close(output[token, head], weights @ value[seen, head // 2])
