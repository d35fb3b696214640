"""A new option is one class and one YAML file."""

import shutil
import sys

import pytest
import torch
import yaml
from lab import InProcess, Lab, row, rows
from undoing import Subject, assert_undone

from sweeper.cli import main
from sweeper.errors import BadInput
from sweeper.launch.stages import stage

pytestmark = pytest.mark.xdist_group("plugin")


def with_plugin(lab):
    lab.option("activation", "mine", {"_target_": "my_options.Activation"})
    return lab


@pytest.fixture
def own(lab):
    return with_plugin(lab)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    lab = with_plugin(Lab(tmp_path_factory.mktemp("plugin")))
    grid = "activation=none,mine", "activation.rounded=true", "activation.slope=1.0,1.01", "precision=bf16"
    workload = lab.sweep("model=llama", *grid)
    for cell in workload.cells:
        if cell.competes:
            lab.retime(cell.id, 1 if "activation=mine" in cell.overrides else 4)
    return lab, lab.finish()


def test_it_is_swept_and_proves_that_it_acted(swept):
    _, workload = swept
    assert [cell.options["activation"] for cell in rows(workload)].count("none") == 1
    assert "activation: 2 layers, rounded" in row(workload, "activation.slope=1.0").proofs
    assert workload.winner == row(workload, "activation.slope=1.0").id


def test_its_twin_takes_its_fp32_form_and_catches_its_fault(swept):
    _, workload = swept
    honest, faulty = (row(workload, f"activation.slope={slope}") for slope in (1.0, 1.01))
    assert "activation: 2 layers, exact" in workload.cell(honest.twin).proofs
    assert (honest.logic, faulty.logic, faulty.verdict) == ("passed", "failed", "different")


def test_it_is_exported_without_being_imported(swept, tmp_path, monkeypatch, capsys):
    folder = str(shutil.copytree(swept[0].folder.path, tmp_path / "copy"))
    monkeypatch.setitem(sys.modules, "my_options", None)
    assert main(["report", folder]) == main(["status", folder]) == 0
    capsys.readouterr()
    assert main(["export", folder, "--to", "axolotl"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["my_silu"] is True
    assert main(["export", folder, "--to", "trl"]) == 0
    assert "activation=mine: It has no such setting" in capsys.readouterr().err
    (tmp_path / "flags.yaml").write_text("slope: {key: activation.slope, when: activation=mine}")
    assert main(["export", folder, "--to", "flags", "--flags", str(tmp_path / "flags.yaml")]) == 0
    assert capsys.readouterr().out == "--slope 1.0\n"


@pytest.mark.slow
def test_the_search_tries_it_and_keeps_it_if_it_gains(own):
    own.plan("model=llama", "+experiment=auto", "search.budgets=[1k]", "step_tokens=100")
    with torch.compiler.set_stance("force_eager"):  # which spares the time of the move compile=layers
        while cell_ids := stage(own.folder, own.manifest):
            InProcess(own.folder, goes_on=False).submit(cell_ids)
            for cell in own.manifest.cells:
                if cell.id in cell_ids and own.folder.cell(cell.id).read_result().speed:
                    own.retime(cell.id, 1 if cell.choice.setup.plugins else 4)
    assert [step.change for step in own.report().way] == ["baseline", "activation=mine"]


def test_it_says_why_it_cannot_run(own):
    cell = row(own.sweep("model=moe", "activation=mine"))
    assert (cell.status, cell.reason) == ("unsupported", "the experts have activations of their own")


def test_it_is_undone_like_any_other(own):
    assert_undone(Subject(own, "model=llama", "activation=mine"))


def test_it_can_be_the_baseline_and_help_lists_it(own, capsys):
    assert own.plan("baseline.activation=mine").find("baseline").choice.setup.plugins["activation"].values["slope"] == 1
    assert main(["--help", "--config-dir", str(own.conf)]) == 0
    assert "activation=     none, mine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("activation=mine activation.slop=2", "Did you mean 'slope'"),
        ("activation=mine activation.slope=steep", "Expected `float`"),
        ("activation.slope=2", "no option of it"),
        ("activation=mine activation._target_=patches.nothing", "subclasses sweeper.Option"),
    ],
)
def test_a_bad_config_is_refused_before_any_cell(own, overrides, words):
    with pytest.raises(BadInput, match=words):
        own.plan(*overrides.split())
