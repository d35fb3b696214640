"""What a step's batches promise to gain from shared prefixes."""

import pytest
import torch

from sweeper.loops.sizes import prefix_gain

IDS = torch.tensor([[5, 5, 5, 7], [5, 5, 5, 8]])


@pytest.mark.parametrize(
    ("others", "gain"),
    [
        ({}, 8 / 5),
        ({"weights": torch.ones(2)}, 8 / 5),
        ({"ref_per_token_logps": torch.ones(2, 1)}, 8 / 5),
        ({"attention_mask": torch.ones(2, 4)}, 8 / 5),
        ({"pixel_values": torch.ones(6, 3)}, 1),
    ],
)
def test_placeholders_of_images_are_no_shared_prefix(others, gain):
    assert prefix_gain([{"input_ids": IDS} | others], rebatches=False) == gain
