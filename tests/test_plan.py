"""From overrides to cells."""

import pytest
import yaml
from lab import row, rows

from sweeper.cli import main
from sweeper.errors import BadInput
from sweeper.judge.verdicts import labels_across
from sweeper.options.precision import Dtype
from sweeper.plan.presets import Presets

GLOBAL = "# @package _global_\n"
EVERY_OPTION = [f"{group}={option}" for group in Presets().groups for option in Presets().standalone(group)]


def options(request, group):
    return [choice.options[group] for choice in request.candidates]


@pytest.mark.parametrize("override", EVERY_OPTION)
def test_every_option_composes(lab, override):
    assert lab.ask(override).requests[0].candidates


def test_glob_range_and_numbers(lab):
    (request,) = lab.ask("precision=glob(bf*)", "budget=range(100,301,100)").requests
    assert sorted(set(options(request, "precision"))) == ["bf16", "bf16-pure"]
    assert [choice.setup.budget.tokens for choice in request.candidates] == [100, 200, 300] * 2


def test_workload_keys_make_workloads_and_setup_keys_make_cells(lab):
    requests = lab.ask("adapter=lora,full", "seed=0,1", "attention=sdpa,eager").requests
    assert [options(request, "attention") for request in requests] == [["sdpa", "eager"]] * 4


def test_progress_names_a_workload_by_what_sets_it_apart(lab):
    lab.plan("seed=0,1")
    names = labels_across(lab.manifest.studies)
    assert [names[study.cells[0].id] for study in lab.manifest.studies] == ["seed=0: reference", "seed=1: reference"]


def test_a_users_option_is_swept_like_ours(lab):
    lab.option("budget", "mine", {"tokens": 77})
    assert lab.ask("budget=glob(mi*)").requests[0].candidates[0].setup.budget.tokens == 77
    lab.option("budget", "2k", {"tokens": 1})
    with pytest.raises(BadInput, match="name of a built-in option"):
        lab.ask()


def test_a_key_meant_for_the_candidates_reaches_neither_reference_nor_baseline(lab):
    study = lab.plan("precision.dtype=bf16", "baseline.checkpointing=none")
    dtypes = {cell.roles[0]: cell.choice.setup.precision.dtype for cell in study.cells}
    assert dtypes == {"reference": Dtype.fp32, "yardstick": Dtype.bf16, "baseline": Dtype.fp32, "candidate": Dtype.bf16}
    assert study.find("baseline").choice.options["checkpointing"] == "none"


def test_cfg_job_shows_the_first_point_of_a_grid(capsys):
    assert main(["-m", "budget=4k,8k", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["budget"] == {"tokens": 4096}


def test_help_lists_a_users_options(lab, capsys):
    assert main(["--help", "--config-dir", str(lab.conf)]) == 0
    assert "granite" in capsys.readouterr().out


def test_the_ladder_shrinks_for_a_smoke_test(lab):
    study = lab.plan("+experiment=ladder", "model=qwen3-4b", "data=benchmark", "shrink=64", "step_tokens=32768")
    budgets = {cell.choice.name: cell.choice.setup.budget.tokens for cell in study.cells if cell.timing}
    assert budgets == {"A": 256, "B": 256, "C": 128, "D": 128, "E": 192}
    assert (study.prepared.workload.step_tokens, study.prepared.model.layers) == (512, 4)
    assert study.find("baseline").choice.name == "A"


def test_a_named_setup_runs_only_when_its_condition_holds(lab):
    setups = {
        "sound": {"use": ["budget=100"]},
        "faulty": {"use": ["kernels=custom", "kernels.patch=patches.wrong_epsilon"]},
        "allowed": {"use": ["budget=110"], "when": {"equivalent": "sound", "peak_under_gb": 100}},
        "too_large": {"use": ["budget=120"], "when": {"equivalent": "sound", "peak_under_gb": 0.001}},
        "unfounded": {"use": ["budget=130"], "when": {"equivalent": "faulty"}},
    }
    lab.option("experiment", "mine", {"setups": setups}, GLOBAL)
    workload = lab.sweep("+experiment=mine")
    assert {cell.name for cell in rows(workload) if cell.status == "skipped"} == {"too_large", "unfounded"}
    assert row(workload, "budget=110").verdict == "equivalent"
    assert row(workload, "budget=130").reason == "runs only if faulty is equivalent, and it is different"


def test_a_dry_run_shows_the_cells_and_an_example_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("Question;Answer\n[red]Why?;Because.\n")
    assert main(["data=rows.csv", "precision=bf16", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("yardstick", "4 cells", "[red]Why?⟦Because."))
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
