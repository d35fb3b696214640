"""Replaying the reference's choice of experts."""

import numpy as np
import pytest
import torch
from lab import row

from sweeper.cell.routing import Routing
from sweeper.records import files
from sweeper.records.results import Result


@pytest.mark.parametrize(("reference", "others"), [("oom", "skipped"), ("cancelled", "pending")])
def test_cells_that_await_the_routing_of_a_failed_reference_say_so(lab, reference, others):
    place = lab.plan("model=moe").find("reference").id
    lab.folder.cell(place).path.mkdir(parents=True)
    files.write(lab.folder.cell(place).result, Result(reference))
    cell = row(lab.report())
    assert cell.status == others
    assert (f"has no result ({reference})" in cell.reason) == (others == "skipped")


def test_a_tied_choice_of_experts_is_replayed_and_a_clear_one_is_not(lab):
    training, _ = lab.build("model=moe")
    routing = Routing(
        training.applied.model, training.applied.setup.precision.exact, {"s/block/1": np.array([[1], [1]])}
    )
    routing.expect("s", 2, np.arange(2), np.arange(2))
    scores = torch.tensor([[0.4, 0.39999, 0.2], [0.4, 0.39, 0.2]])
    assert routing._choose("block", 1, scores, scores.topk(1).indices).tolist() == [[1], [0]]
