"""`tune` is a whole sweep, speaks of the user's whole run, and leaves no trace."""

import json
import shutil

import pytest
import yaml
from command import finished, report_in
from jobs import token_rows
from lab import retime, row, rows
from train import LONGEST
from tuning import TRAIN, TUNED, forking, make_winner, run, tune

from sweeper.cli import main
from sweeper.records import Folder, files

ONE_FOLDER = pytest.mark.xdist_group("tuned script")
TWO_EPOCHS = json.dumps({"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 3})


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The home of a script that would leave every kind of trace. It does 1,000 tokens/s, and tuned 10,000."""
    home = tmp_path_factory.mktemp("tuned-script")
    assert tune(home, TRAIN, *TUNED, "price_per_gpu_hour=2", arguments=["noisy", TWO_EPOCHS], out="outputs/a") == 0
    make_winner(home / "outputs/a")
    return home


@ONE_FOLDER
def test_tuning_leaves_no_trace(tuned):
    assert [path.name for path in tuned.iterdir()] == ["outputs"]
    assert (tuned / "outputs/LATEST").resolve() == tuned / "outputs/a"
    notes = " ".join(report_in(tuned / "outputs/a").notes)
    assert "Diary" in notes
    assert "leaves out evaluations and checkpoints" in notes


@ONE_FOLDER
def test_a_script_that_chooses_its_gpu_stays_on_the_cells_device(tuned):
    folder = Folder(tuned / "outputs/a")
    assert "on the devices []" in folder.cell(report_in(folder.path).baseline).log.read_text()


@ONE_FOLDER
def test_the_estimate_is_of_the_whole_run(tuned, tmp_path, capfd):
    folder = Folder(shutil.copytree(tuned / "outputs/a", tmp_path / "out"))
    report = report_in(folder.path)
    for cell_id, startup_s in ((report.baseline, 5), (report.winner, 8), (row(report, role="reference").id, 0)):
        result = folder.cell(cell_id).read_result()
        result.startup_s, result.total_s = startup_s, 100
        files.write(folder.cell(cell_id).result, result)
    assert main(["report", str(folder.path), "price_per_gpu_hour=3600"]) == 0
    found, tokens = report_in(folder.path).estimate, 2 * sum(len(each["input_ids"]) for each in token_rows())
    assert found.steps == 6  # of three, three and two batches in each epoch
    assert found.tokens == pytest.approx(tokens, rel=0.05)
    computing_s, loading_s = found.tokens / 1000, 6 * found.loader_step_s
    assert found.baseline_cost == pytest.approx(3600 * found.baseline_hours)
    assert found.baseline_cost == pytest.approx(5 + computing_s + loading_s, rel=1e-3)
    assert found.winner_cost == pytest.approx(8 + computing_s / 10 + loading_s, rel=1e-3)
    assert 3600 * found.tuning_hours >= 300
    saved_s = 0.9 * computing_s / 6
    assert found.pays_back_after_steps == pytest.approx((3600 * found.tuning_hours + 3) / saved_s, rel=2e-3)
    said = " ".join(capfd.readouterr().out.split())
    assert all(words in said for words in ("as written (cost", "with the winner (cost", "pays back in a run of"))


@ONE_FOLDER
def test_resume_runs_only_the_missing_cell_and_compare_finds_no_change(tuned, tmp_path):
    copy = shutil.copytree(tuned / "outputs/a", tmp_path / "out")
    shutil.rmtree(copy / "cells" / (winner := report_in(copy).winner))
    kept = finished(copy)
    with forking(tmp_path):
        assert main(["resume", "out"]) == 0
    assert [path.parent.name for path, _ in finished(copy).items() - kept.items()] == [winner]
    make_winner(copy)
    assert main(["compare", str(tuned / "outputs/a"), str(copy), "--threshold=0.05"]) == 0


@ONE_FOLDER
def test_an_export_keeps_the_scripts_batches(tuned, capfd):
    assert main(["export", str(tuned / "outputs/LATEST"), "--to", "trainer"]) == 0
    said = capfd.readouterr()
    settings = yaml.safe_load(said.out)
    assert settings["bf16"] is False
    assert not {"per_device_train_batch_size", "gradient_accumulation_steps", "train_sampling_strategy"} & set(settings)
    assert "sweeper run" in said.err


@pytest.mark.slow
def test_a_tie_goes_to_the_setup_with_fewer_options_although_the_script_has_none_of_ours(tmp_path):
    assert tune(tmp_path, TRAIN, "precision=fp32", "fusion=none,all", arguments=["plain"]) == 0
    folder, report = Folder(tmp_path / "out"), report_in(tmp_path / "out")
    plain, fused = row(report, "fusion=none").id, row(report, "fusion=all").id
    for fused_s, winner in ((0.0999, plain), (0.02, fused)):
        for cell_id, seconds in ((report.baseline, 1), (plain, 0.1), (fused, fused_s)):
            retime(folder, cell_id, seconds)
        assert main(["report", str(folder.path)]) == 0
        assert report_in(folder.path).winner == winner


@pytest.mark.slow
def test_the_peak_covers_the_longest_example_although_no_timed_step_has_it(tmp_path):
    (tmp_path / "widths.txt").touch()
    assert tune(tmp_path, TRAIN, *TUNED, "files.writable=[widths.txt]", arguments=["one long example"]) == 0
    report = report_in(tmp_path / "out")
    steps = Folder(tmp_path / "out").read_steps(report.id)
    assert all(len(batch) < LONGEST for step in (steps.check, steps.later, *steps.timed) for batch in step)
    # The baseline has one batch of it. The candidate has one as a part of a step, and one as its fullest micro-batch.
    assert (tmp_path / "widths.txt").read_text().split().count(str(LONGEST)) >= 2


@pytest.mark.slow
def test_a_search_finds_what_fits_for_a_script_that_runs_out_of_memory(tmp_path):
    search = "search.moves=[[batching=packed]]".replace("batching=packed", "'batching=packed'"), "search.budgets=[100]"
    assert tune(tmp_path, TRAIN, *search, arguments=["small card"]) == 0
    report = report_in(tmp_path / "out")
    assert report.cell(report.baseline).status == "oom"
    assert report.cell(report.winner) in rows(report, "budget=100")
    assert report.estimate.baseline_hours is None
    status, output = run(tmp_path, TRAIN, "small card")
    assert status == 0, output


@pytest.mark.slow
def test_a_searchs_cell_counts_what_it_would_keep_although_the_script_checkpoints(tmp_path):
    checkpointed = ["plain", json.dumps({"gradient_checkpointing": True})]
    assert tune(tmp_path, TRAIN, "search.moves=[['batching=packed']]", arguments=checkpointed) == 0
    (cell,) = rows(report_in(tmp_path / "out"), "batching=packed")
    folder = Folder(tmp_path / "out")
    model = folder.read_manifest().studies[0].prepared.model
    widths = folder.cell(cell.id).read_result().memory.kept_gb_per_token * 1e9 / (4 * model.hidden * model.layers)
    assert 10 < widths < 100  # a checkpointed layer keeps one


@pytest.mark.slow
def test_the_first_move_from_a_script_is_named_without_the_defaults(tmp_path):
    assert tune(tmp_path, TRAIN, "search.moves=[['checkpointing=none']]", arguments=["plain"]) == 0
    assert [step.change for step in make_winner(tmp_path / "out").way] == ["baseline", "checkpointing=none"]


@pytest.mark.slow
def test_a_chat_template_prints_one_time_in_every_cell_and_the_true_one_in_the_real_run(tmp_path):
    assert tune(tmp_path, TRAIN, "checkpointing=none", arguments=["dated"]) == 0
    folder, report = Folder(tmp_path / "out"), make_winner(tmp_path / "out")
    stopped = f"It is {folder.read_manifest().began:%X.%f}"
    assert {cell.status for cell in report.cells} == {"ok"}
    assert all(stopped in folder.cell(cell.id).log.read_text() for cell in report.cells)
    status, output = run(tmp_path, TRAIN, "dated")
    assert (status, "It is" in output, stopped in output) == (0, True, False)


@pytest.mark.slow
def test_a_slow_data_loader_is_named(tmp_path):
    assert tune(tmp_path, TRAIN, "checkpointing=none", arguments=["slow loader", '{"max_steps": 1}']) == 0
    report = make_winner(tmp_path / "out")
    assert report.estimate.loader_step_s >= 0.2
    assert report.estimate.winner_step_s > report.estimate.loader_step_s
    assert any("The data loader, not the model, sets the pace" in warning for warning in report.warnings)


def test_a_searchs_close_leaders_are_timed_again(tmp_path):
    assert tune(tmp_path, TRAIN, "search.minutes=60", "search.moves=[[fusion\\=optimizer]]", arguments=["plain"]) == 0
    folder = tmp_path / "out"
    for cell in report_in(folder).cells:
        if cell.tokens_per_s:
            retime(Folder(folder), cell.id, 1 if "baseline" in cell.roles else 0.9)
    with forking(tmp_path):
        assert main(["resume", "out", "timing.rematch_seconds=0.1", "timing.heats=1"]) == 0
    cells = report_in(folder).cells
    assert {cell.status for cell in cells} == {"ok"}
    assert sum(cell.retimed for cell in cells) >= 2
