"""What release 7bbe9eb promised: its Python API, config keys and flags, and its output folders.

released/folder was written by that commit, and released/expected.json holds what it answered.
"""

import contextlib
import inspect
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

import sweeper
from sweeper import errors
from sweeper.cli import main
from sweeper.examples import compile_check, fixed_point
from sweeper.plan.presets import Presets
from sweeper.records import Folder, files

RELEASED = Path(__file__).parent / "released"
# Keys that the first release's exports lacked, which left those trainers their own defaults.
ADDED = {
    "axolotl": ("sequence_len", "excess_length_strategy", "full_determinism"),
    "llamafactory": ("cutoff_len", "full_determinism"),
}
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "folder", tmp_path / "folder")


def parameters(function):
    return {name: each.default is each.empty for name, each in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize("name", EXPECTED["signatures"])
def test_a_released_call_still_binds(name):
    """Its parameters come first and in their old order, and no other has become required."""
    root, *path = name.split(".")
    found = {"sweeper": sweeper, "errors": errors, "compile_check": compile_check, "fixed_point": fixed_point}[root]
    for attribute in path:
        found = getattr(found, attribute)
    was, now = EXPECTED["signatures"][name], parameters(found)
    assert [each for each in now if each in was] == list(was)
    assert {each for each, required in now.items() if required} <= {each for each, required in was.items() if required}


def test_a_winner_and_what_apply_returns_keep_their_members(folder):
    winner = sweeper.load_winner(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**winner.workload.model.shape))
    applied = sweeper.apply(model, folder / "winner.yaml")
    (batch,) = applied.split([{"input_ids": [1, 2, 3]}])
    objects = {"winner": winner, "applied": applied, "batch": batch, "task": sweeper.Task(), "errors": errors}
    for name in EXPECTED["members"]:
        root, *path = name.split(".")
        found = objects[root]
        for attribute in path:
            found = getattr(found, attribute)
    assert (winner.setup.packed, winner.setup.budget_tokens, winner.setup.precision.dtype) == (True, 512, "fp32")
    assert (batch.step_labels, applied.fused_optimizer, applied.loss(batch).requires_grad) == (2, True, True)


def test_every_config_key_and_option_is_still_there_with_its_default(capsys):
    assert main(["--cfg", "job"]) == 0
    assert files.flatten(yaml.safe_load(capsys.readouterr().out)).items() >= EXPECTED["config"].items()
    assert all(set(Presets().groups[group]) >= set(names) for group, names in EXPECTED["options"].items())


@pytest.mark.parametrize("command", EXPECTED["flags"])
def test_every_flag_is_still_there(command, capsys):
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    assert set(re.findall(r"(?<!\w)--?[a-z][\w-]*", capsys.readouterr().out)) >= set(EXPECTED["flags"][command])


@pytest.mark.parametrize("from_sketches", [False, True])
def test_its_folder_is_judged_as_it_was(folder, from_sketches):
    for path in folder.glob("cells/*/distances.json") if from_sketches else ():
        path.unlink()
    was, winner = files.flatten(by_id(folder)), sweeper.load_winner(folder)
    assert main(["report", str(folder)]) == 0
    now = files.flatten(by_id(folder))
    for key, value in was.items():
        if value and "interval" in key:  # that release's series for Student's t was 11% low at one degree of freedom
            (low, high), (new_low, new_high) = value, now[key]
            assert new_low * new_high == pytest.approx(low * high)
            assert math.log(high / low) <= math.log(new_high / new_low) + 1e-9 <= 1.13 * math.log(high / low) + 1e-8
        else:
            assert now[key] == (pytest.approx(value) if isinstance(value, float) else value), key
    assert (sweeper.load_winner(folder).setup, sweeper.load_winner(folder).cell) == (winner.setup, winner.cell)


def by_id(folder):
    """The report, less the sentences, whose wording may change."""
    (workload,) = json.loads((folder / "report.json").read_text())["workloads"]
    return workload | {"warnings": len(workload["warnings"]), "cells": {cell["id"]: cell for cell in workload["cells"]}}


def test_the_other_commands_open_its_folder(folder, capsys):
    assert main(["status", str(folder)]) == main(["compare", str(folder), str(folder), "--threshold", "0"]) == 0
    for cell in Folder(folder).read_manifest().cells:
        assert Folder(folder).cell(cell.id).read_job().cell.choice == cell.choice
    for target, settings in EXPECTED["exports"].items():
        capsys.readouterr()
        assert main(["export", str(folder), "--to", target]) == 0
        exported = yaml.safe_load(capsys.readouterr().out)
        assert {key: value for key, value in exported.items() if key not in ADDED.get(target, ())} == settings
