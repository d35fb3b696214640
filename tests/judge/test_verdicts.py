"""Verdicts on users' patches, through both checks, and the labels of cells."""

import pytest
from lab import row, rows

from sweeper.judge.verdicts import labels_across
from sweeper.records import files


def test_progress_names_a_workload_by_what_sets_it_apart(lab):
    lab.plan("seed=0,1")
    names = labels_across(lab.manifest.studies)
    assert [names[study.cells[0].id] for study in lab.manifest.studies] == ["seed=0: reference", "seed=1: reference"]


def patched(lab, name, *overrides):
    workload = lab.sweep("kernels=custom", f"kernels.patch=patches.{name}", *overrides)
    return workload, row(workload)


@pytest.mark.parametrize("name", ["honest_norm", "honest_loss"])
@pytest.mark.slow
def test_an_honest_patch_is_equivalent(lab, name):
    workload, cell = patched(lab, name, "precision=bf16")
    assert (cell.verdict, cell.logic) == ("equivalent", "passed")
    assert workload.cell(cell.twin).roles == ["twin"]


def test_the_twin_catches_a_fault_that_bf16_rounding_hides(lab):
    workload, cell = patched(lab, "wrong_epsilon", "precision=bf16", "check.factor=100", "check.tensor_factor=100")
    assert (cell.verdict, cell.logic) == ("different", "failed")
    assert "in fp32, the gradient of model.layers." in cell.reason
    assert workload.winner == workload.baseline


@pytest.mark.parametrize(
    ("name", "words"),
    [("loss_without_token_count", "is off by"), ("nan_gradient", "NaN or inf in"), ("no_gradient", "is off by 1 ")],
)
def test_a_faulty_patch_is_different(lab, name, words):
    _, cell = patched(lab, name, "budget=200")
    assert (cell.status, cell.verdict) == ("ok", "different")
    assert words in cell.reason


@pytest.mark.parametrize(("name", "words"), [("nothing", "changed nothing"), ("copy_of_model", "in place")])
def test_a_patch_that_does_not_act_is_unsupported(lab, name, words):
    _, cell = patched(lab, name)
    assert cell.status == "unsupported"
    assert words in cell.reason


@pytest.mark.slow
def test_an_fp32_cell_is_the_twin_of_its_setup(lab):
    workload = lab.sweep("precision=bf16,bf16-pure,fp16,fp32", "check.logic=all")
    assert not rows(workload, role="twin")
    assert {(cell.twin, cell.logic) for cell in rows(workload)} == {(workload.baseline, "passed")}


def test_a_twin_short_of_memory_retries_and_says_so(lab):
    overrides = "kernels=custom", "kernels.patch=patches.hungry_in_fp32", "checkpointing=none", "precision=bf16,fp32"
    workload = lab.sweep(*overrides)
    assert row(workload, "precision=fp32").status == "oom"
    cell = row(workload, "precision=bf16")
    assert cell.logic == "passed"
    assert "for lack of memory, the twin checkpointed every layer" in cell.uncovered[0]


@pytest.mark.parametrize("field", ["weights", "examples"])
def test_a_cell_with_another_starting_point_is_unchecked(lab, field):
    workload = lab.sweep("budget=100")
    place = lab.folder.cell(row(workload).id)
    result = place.read_result()
    setattr(result.fingerprints, field, "another")
    files.write(place.result, result)
    cell = row(lab.report())
    assert cell.verdict == "unchecked"
    assert f"other {field} than the reference" in cell.reason


def test_judging_again_reads_no_sketches(lab):
    before = lab.sweep("precision=bf16")
    for path in lab.folder.path.glob("cells/*/sketches*"):
        path.unlink()
    assert lab.report() == before


def test_two_names_for_one_fp32_setup_are_each_their_own_twin(lab):
    lab.option("kernels", "same", {"liger": []})
    workload = lab.sweep("kernels=none,same")
    assert [(cell.twin, cell.verdict) for cell in rows(workload)] == [
        (cell.id, "equivalent") for cell in rows(workload)
    ]
