"""The winner in the user's own training loop."""

import pytest
from trainers import as_rows, assert_is_the_reference, gradient, new_model

import sweeper
from sweeper.errors import BadInput


def test_a_plain_loop(tuned):
    folder, examples = tuned
    applied = sweeper.apply(model := new_model(), sweeper.load_winner(folder / "winner.yaml"))
    batches = applied.split(as_rows(examples))
    for batch in batches:
        applied.loss(batch).backward()
    assert 1 < len(batches) < 6
    assert_is_the_reference(gradient(model), examples)
    with pytest.raises(BadInput, match="unshifted"):
        applied.split([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}])
