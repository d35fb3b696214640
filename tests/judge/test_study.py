"""Controls: cells that must be rejected."""

from lab import GLOBAL, rows

from sweeper.cli import main


def test_controls_are_listed_with_the_main_workload(lab):
    controls = {"pure": {"use": ["precision=bf16-pure"]}, "slow": {"use": ["precision=bf16-pure", "optimizer.lr=1e-7"]}}
    lab.option("experiment", "mine", {"controls": controls}, GLOBAL)
    workload = lab.sweep("+experiment=mine")
    assert [(cell.name, cell.verdict) for cell in rows(workload, role="control")] == [
        ("pure", "different"),
        ("slow", "different"),
    ]
    assert (len(lab.manifest.studies), (lab.folder.path / "winner.yaml").exists()) == (2, True)
    assert main(["report", str(lab.folder.path)]) == 0


def test_a_control_that_passes_means_that_the_check_is_blind(lab, capsys):
    lab.option("experiment", "mine", {"controls": {"pure": {"use": ["precision=bf16-pure"]}}}, GLOBAL)
    lab.sweep("+experiment=mine", "check.update_tolerance=10", "check.factor=10")
    assert main(["report", str(lab.folder.path)]) == 1
    assert "A CONTROL PASSED: control: pure" in capsys.readouterr().out
