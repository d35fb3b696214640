"""Cells that wait for the results of others."""

from lab import GLOBAL, row, rows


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
