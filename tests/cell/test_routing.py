"""Replaying the reference's choice of experts."""

import numpy as np
import pytest
import torch
from lab import row

from sweeper.batching.layout import Layout
from sweeper.cell.routing import Routing
from sweeper.models.structure import expert_blocks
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
    applied = training.applied
    (block, *_), ids = expert_blocks(applied.model).values(), np.array([[5, 6]])
    block.forward = lambda scores: scores.topk(1).indices

    def choose(routing, scores):
        with routing.during("step"):
            applied.on_layout(Layout.padded([2]), ids)
            return block(torch.tensor(scores)).tolist()

    reference = Routing(applied, exact=True, recorded=None)
    assert choose(reference, [[0.1, 0.4, 0.2]] * 2) == [[1], [1]]
    replaying = Routing(applied, exact=True, recorded=reference.choices)
    assert choose(replaying, [[0.4, 0.39999, 0.2], [0.4, 0.39, 0.2]]) == [[1], [0]]
