"""A result is filed under all that it rests on."""

import pytest

from sweeper.config import Launcher, LauncherKind, Settings
from sweeper.launch import sbatch
from sweeper.worker import machine
from sweeper.worker.prepare import source_digest


def ids(lab, *overrides):
    return {cell.id for cell in lab.plan(*overrides).cells}


@pytest.mark.parametrize("override", ["seed=1", "optimizer.lr=0.1", "adapter.rank=2", "model.shape.hidden_size=32"])
def test_another_workload_shares_no_cell(lab, override):
    assert ids(lab) == ids(lab)
    assert not ids(lab) & ids(lab, override)


def test_nor_do_other_data_in_the_same_file(lab):
    (path := lab.path / "rows.jsonl").write_text('{"text": "one"}')
    before = ids(lab, f"data={path}")
    path.write_text('{"text": "two"}')
    assert not before & ids(lab, f"data={path}")


@pytest.mark.parametrize(("name", "value"), [("LIBRARIES", ("torch",)), ("_processor", lambda: "another")])
def test_nor_do_other_libraries_or_devices(lab, monkeypatch, name, value):
    before = ids(lab)
    monkeypatch.setattr(machine, name, value)
    assert not before & ids(lab)


@pytest.mark.parametrize(
    ("module", "stale"), [("new/nested/module.py", True), ("statistics.py", True), ("report/outputs.py", False)]
)
def test_a_change_to_any_source_outside_the_driver_makes_results_stale(tmp_path, module, stale):
    for version in ("before", "after"):
        (tmp_path / version / module).parent.mkdir(parents=True)
        (tmp_path / version / module).write_text(f"# {version}")
    assert (source_digest(tmp_path / "before") != source_digest(tmp_path / "after")) is stale


def test_other_nodes_are_another_place():
    def place(**launcher):
        return sbatch.cluster(Settings(launcher=Launcher(LauncherKind.slurm, **launcher)))

    assert place(constraint="a100") == place(constraint="a100", time_min=5) != place(constraint="h100")


def test_a_later_stage_takes_up_what_an_older_sweep_left_in_the_folder(lab):
    """As when the folder has served another workload in between, and its manifest lists that one's cells."""
    grid = "model=llama", "baseline.precision=bf16", "precision=bf16"
    first, folder = lab.sweep(*grid), lab.folder
    results = {path: path.read_bytes() for path in folder.path.glob("cells/*/result.json")}
    assert any("twin" in cell.roles for cell in first.cells)
    lab.plan(*grid)
    lab.folder = folder
    assert lab.finish() == first
    assert results == {path: path.read_bytes() for path in folder.path.glob("cells/*/result.json")}
