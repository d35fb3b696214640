"""Preparing a workload: its id covers all that a result depends on, and its notes come before any cell."""

import pytest

from sweeper.runtime import machine
from sweeper.worker.prepare import source_digest


def ids(lab, *overrides):
    return {cell.id for cell in lab.plan(*overrides).cells}


@pytest.mark.parametrize("override", ["seed=1", "optimizer.lr=0.1", "adapter.rank=2", "model.shape.hidden_size=32"])
def test_another_workload_shares_no_cell(lab, override):
    assert ids(lab) == ids(lab)
    assert not ids(lab) & ids(lab, override)


def test_other_data_in_the_same_file_shares_no_cell(lab):
    (path := lab.path / "rows.jsonl").write_text('{"text": "one"}')
    before = ids(lab, f"data={path}")
    path.write_text('{"text": "two"}')
    assert not before & ids(lab, f"data={path}")


@pytest.mark.parametrize(("name", "value"), [("LIBRARIES", ("torch",)), ("_processor", lambda: "another")])
def test_other_libraries_or_devices_share_no_cell(lab, monkeypatch, name, value):
    before = ids(lab)
    monkeypatch.setattr(machine, name, value)
    monkeypatch.setattr(machine, "versions", machine.versions.__wrapped__)
    assert not before & ids(lab)


@pytest.mark.parametrize(
    ("module", "stale"), [("new/nested/module.py", True), ("statistics.py", True), ("report/outputs.py", False)]
)
def test_a_change_to_any_source_outside_the_driver_makes_results_stale(tmp_path, module, stale):
    for version in ("before", "after"):
        (tmp_path / version / module).parent.mkdir(parents=True)
        (tmp_path / version / module).write_text(f"# {version}")
    assert (source_digest(tmp_path / "before") != source_digest(tmp_path / "after")) is stale


@pytest.mark.parametrize(
    ("model", "device", "told"), [("qwen3.5", "cuda", True), ("qwen3.5", "cpu", False), ("qwen3", "cuda", False)]
)
def test_a_user_who_lacks_fla_is_told_before_any_cell_runs(lab, model, device, told):
    prepared = lab.plan(f"model={model}", "launcher=slurm", f"device={device}").prepared
    if "fla-core" in prepared.machine.versions:
        pytest.skip("fla is installed")
    assert any(".[fla]" in note for note in prepared.notes) is told
