"""Examples that begin alike, and faults in the sharing of their prefixes."""

from dataclasses import replace

import numpy as np

from sweeper.batching import inputs
from sweeper.batching.layout import Layout
from sweeper.workloads import causal_lm


def chats(count=24, labelled_prompt=False):
    """One system prompt, one of two tools, and an exchange. Some are copies, and some end where another goes on."""
    random = np.random.default_rng(0)
    system, *tools = (random.integers(10, 200, length).tolist() for length in (21, 7, 9))
    rows = []
    for index in range(count):
        prompt, answer = system + tools[index % 2], random.integers(10, 200, random.integers(4, 15)).tolist()
        rows.append(
            {"input_ids": prompt + answer, "labels": (prompt if labelled_prompt else [-100] * len(prompt)) + answer}
        )
    rows[1::6] = rows[::6]
    rows[3::6] = [{key: values[:-2] for key, values in row.items()} for row in rows[2::6]]
    return rows


def a_branch_sees_its_sibling(monkeypatch):
    own = Layout.branches

    def branches(layout):
        added, paths = own(layout)
        shares = layout.size < len(layout.tokens)
        return added, [np.arange(path[-1] + 1) if shares else path for path in paths]

    monkeypatch.setattr(Layout, "branches", branches)


def a_branch_counts_its_positions_from_zero(monkeypatch):
    own = Layout.of_paths

    def of_paths(*arguments):
        layout = own(*arguments)
        return replace(layout, positions=np.concatenate(list(map(np.arange, layout.branches()[0]))))

    monkeypatch.setattr(Layout, "of_paths", of_paths)


def a_fork_keeps_only_one_label(monkeypatch):
    def collate(examples, target):
        batch = inputs.collate(examples, target)
        batch.targets = batch.targets[(batch.positions[:, None] == batch.positions).int().argmax(1)]
        return batch

    monkeypatch.setattr(causal_lm, "collate", collate)


FAULTS = a_branch_sees_its_sibling, a_branch_counts_its_positions_from_zero, a_fork_keeps_only_one_label
