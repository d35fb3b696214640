"""The digests of a task's examples, and its default layers."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from lab import row
from torch import nn

from sweeper import Task
from sweeper.errors import BadInput
from sweeper.records import Item
from sweeper.workloads.digest import digest
from sweeper.workloads.task import digested

T5_TASK = """
import torch, transformers, sweeper

class T5(sweeper.Task):
    def build(self):
        shape = dict(vocab_size=32, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_decoder_layers=1, num_heads=2)
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**shape, decoder_start_token_id=0))

    def examples(self):
        return list(torch.randint(1, 32, (40, 50)))

    def loss(self, model, examples):
        ids = torch.stack(examples)
        return model(ids, labels=ids).loss * len(ids)
"""


@dataclass(slots=True)
class Slotted:
    value: object = field(repr=False)


class Private:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value

    def __repr__(self):
        return "an example"


def cyclic(value):
    example = Slotted([value])
    example.value.append(example)
    return example


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Private,
        cyclic,
        lambda n: deque([np.arange(5000) == 2500 + n]),
        lambda n: Slotted(torch.tensor([n], dtype=torch.bfloat16)),
        lambda n: torch.tensor([2**60 + n]),
        lambda n: torch.tensor([n * 1j]),
        lambda n: torch.tensor([n]).to_sparse(),
        lambda n: {Private(n), Private(0)},
        lambda n: lambda: n,
        lambda n: partial(max, n),
    ],
)
def test_a_digest_follows_the_values_and_nothing_else(make):
    first, same, other = make(1), make(1), make(2)
    assert digest(first) == digest(same) != digest(other)


def test_a_path_is_digested_with_its_file(tmp_path):
    (path := tmp_path / "image").write_text("one")
    before = digest(path)
    path.write_text("two")
    assert digest(path) != before


def test_an_example_that_hides_its_state_is_refused():
    task = Task()
    task.examples_at = [Slotted(n for n in range(3))]
    with pytest.raises(BadInput, match=r"cannot be digested.*generator"):
        digested(task, [Item(0, 1, 1)])


def test_both_stacks_of_t5_are_checkpointed(lab, monkeypatch):
    (lab.path / "t5_task.py").write_text(T5_TASK)
    monkeypatch.syspath_prepend(lab.path)
    from t5_task import T5

    model = T5().build()
    assert T5().layers(model) == [*model.encoder.block, *model.decoder.block]
    assert row(lab.sweep("task._target_=t5_task.T5")).verdict == "equivalent"


def test_stacks_of_any_container_are_found_and_a_shared_layer_is_listed_once():
    blocks = [nn.TransformerEncoderLayer(4, 1, 4) for _ in range(7)]
    model = nn.Module()
    model.pairs = nn.ModuleList([nn.ModuleList(blocks[:2]), nn.ReLU(inplace=True)])
    model.sequence = nn.Sequential(*blocks[2:4])
    model.by_name = nn.ModuleDict({"a": blocks[4], "b": blocks[5]})
    model.shared = nn.ModuleList([blocks[6], blocks[6], blocks[0]])
    assert Task().layers(model) == blocks


def test_a_model_without_a_stack_is_one_layer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    assert Task().layers(model) == [model]
