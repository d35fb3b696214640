"""`compare --threshold` fails on a changed gradient, and passes on rounding."""

import shutil

import numpy as np
import pytest
from lab import Lab, row

from sweeper.cli import main
from sweeper.records import Folder, Sketches

pytestmark = pytest.mark.xdist_group("gradient_gate")


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("gate"))
    return lab.sweep("task._target_=tasks.Regression", "precision=bf16"), lab.folder


@pytest.fixture
def after(before, tmp_path):
    return Folder(shutil.copytree(before[1].path, tmp_path / "after"))


def gate(before, after, *flags):
    return main(["compare", str(before[1].path), str(after.path), "--threshold", "0.05", *flags])


def move_gradient(cell, distance):
    sketches, random = Sketches.read(cell.sketches), np.random.default_rng(0)
    for name, gradient in sketches.gradients.items():
        sketches.gradients[name] = gradient * (1 + distance * random.choice([-1, 1], len(gradient)))
    cell.sketches.write_bytes(sketches.to_bytes())


@pytest.mark.parametrize("role", ["reference", "baseline", "candidate"])
@pytest.mark.parametrize("distance", [0.58, 0.1])
def test_a_moved_gradient_fails_unless_the_gate_is_on_speed_alone(before, after, capsys, role, distance):
    move_gradient(after.cell(row(before[0], role=role).id), distance)
    assert gate(before, after) == 1
    assert f"its gradient moved by {distance}" in capsys.readouterr().out
    assert gate(before, after, "--speed-only") == 0


def test_rounding_passes_in_bf16_and_not_in_fp32(before, after):
    two_roundings = 2 * row(before[0], role="yardstick").errors.grad
    move_gradient(after.cell(row(before[0]).id), two_roundings)
    move_gradient(after.cell(row(before[0], role="reference").id), 1e-5)
    assert gate(before, after) == 0
    move_gradient(after.cell(before[0].baseline), two_roundings)
    assert gate(before, after) == 1


def test_a_missing_sketch_does_not_let_the_gate_pass(before, after, capsys):
    after.cell(before[0].baseline).sketches.unlink()
    assert gate(before, after) == 1
    assert "cannot be compared" in capsys.readouterr().out


def test_a_first_folder_with_nothing_equivalent_is_refused(before, after):
    after.cell(row(before[0], role="reference").id).result.write_text("{")
    assert main(["compare", str(after.path), str(before[1].path), "--threshold", "0.05"]) == 2
