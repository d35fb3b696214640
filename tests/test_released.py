"""What the releases promise: the names that their docs show, config keys and flags, and their output folders.

7bbe9eb wrote released/folder, and expected.json holds what it answered. bd6c8cf wrote released/tuned for train.py.
"""

import contextlib
import inspect
import json
import math
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM
from tuning import python, run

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


@pytest.fixture
def tuned(tmp_path):
    return shutil.copytree(RELEASED / "tuned", tmp_path / "tuned")


def parameters(function):
    return {name: each.default is each.empty for name, each in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize("name", EXPECTED["signatures"])
def test_a_released_call_still_binds(name):
    """Its parameters come first and in their old order, and no other has become required."""
    root, *path = name.split(".")
    found = {"sweeper": sweeper, "compile_check": compile_check, "fixed_point": fixed_point}[root]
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
    objects = {"winner": winner, "applied": applied, "task": sweeper.Task(), "errors": errors}
    for name in EXPECTED["members"]:
        root, *path = name.split(".")
        found = objects[root]
        for attribute in path:
            found = getattr(found, attribute)
    setup = winner.setup
    assert (setup.batching.layout, setup.budget.tokens, setup.precision.dtype) == ("packed", 512, "fp32")
    assert (applied.fused_optimizer, applied.loss(batch).requires_grad) == (True, True)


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


def test_a_tuned_folder_is_judged_as_it_was(tuned):
    was, winner = files.flatten(by_id(tuned)), sweeper.load_winner(tuned)
    assert main(["report", str(tuned)]) == 0
    now = files.flatten(by_id(tuned))
    for key, value in was.items():
        assert now[key] == (pytest.approx(value) if isinstance(value, float) else value), key
    assert replace(sweeper.load_winner(tuned), sources={}, versions={}) == winner
    assert main(["status", str(tuned)]) == main(["compare", str(tuned), str(tuned), "--threshold", "0"]) == 0
    assert main(["export", str(tuned), "--to", "trainer"]) == 0


def test_a_tuned_folder_trains_its_script_the_same(tuned, tmp_path):
    adapters = []
    for start in (python, partial(run, out=tuned, strict=True)):
        status, output = start(tmp_path, RELEASED / "train.py")
        assert status == 0, output
        adapters.append(safetensors.torch.load_file(tmp_path / "trained/adapter_model.safetensors"))
    assert "training with" in output
    torch.testing.assert_close(*adapters, rtol=1e-3, atol=1e-7)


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
