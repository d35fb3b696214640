"""Planted secrets reach no file that others can read, no tracker and no terminal, and the command still gets them."""

import shlex
import shutil
from pathlib import Path

import leaky
import pytest
from command import report_in
from tuning import QUICK, forking, make_winner, run, tune

from sweeper.cli import main
from sweeper.records import Folder, files

LEAKY, RELEASED = Path(leaky.__file__), Path(__file__).parents[1] / "released"
OVERRIDES = "batching=packed", "+hydra.job.env_set.OTHER_TOKEN=pl4nted-override"


def leaks(*folders, said=""):
    """The files that anyone but their owner can read, and that hold a secret or the script's own output."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o77)
    contents = {path: path.read_bytes() for path in paths} | {"the terminal": said.encode()}
    return [name for name, content in contents.items() if b"pl4nted" in content or leaky.PRIVATE.encode() in content]


@pytest.fixture(autouse=True)
def _environment(tmp_path, monkeypatch):
    variables = {"MY_API_KEY": "pl4nted-environment", "OTHER_TOKEN": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= dict.fromkeys(("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))
    for name, value in (variables | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_a_tune_its_resume_its_run_and_both_trackers(tmp_path, capfd):
    assert tune(tmp_path, LEAKY, *OVERRIDES, arguments=leaky.GIVEN) == 0
    folder, said = Folder(tmp_path / "out"), "".join(capfd.readouterr())
    assert folder.secrets.stat().st_mode & 0o777 == 0o600
    winner = make_winner(folder.path, "batching=packed").winner
    folder.set_aside(winner)
    with forking(tmp_path):
        assert main(["resume", "out"]) == 0
        assert report_in(folder.path).cell(winner).status == "ok"
        make_winner(folder.path, "batching=packed")
        for words in (["tracker=mlflow"], ["tracker=wandb"], ["--verbose"]):
            assert main(["report", "out", *words]) == 0
        assert main(["export", "out", "--to", "trainer"]) == main(["compare", "out", "out"]) == 0
    said += "".join(capfd.readouterr())
    assert said.count("Logged to") == 2
    assert not leaks(tmp_path, said=said)

    advised = shlex.split(said.rpartition("To train with it: ")[2].partition("\n")[0])
    status, output = run(tmp_path, *advised[advised.index("python") + 1 :])
    assert status == 0, output
    assert "pl4nted" not in "".join(line for line in output.splitlines() if leaky.PRIVATE not in line)

    folder.secrets.unlink()
    with forking(tmp_path):
        assert main(["resume", "out"]) == 2
    assert "Type the command again" in capfd.readouterr().err


def test_a_refusal_quotes_the_error_without_its_secrets(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    assert tune(tmp_path, LEAKY, *OVERRIDES, arguments=leaky.GIVEN) == 2
    said = "".join(capfd.readouterr())
    assert "RuntimeError: denied" in said
    assert not leaks(tmp_path, said=said)


def test_a_knob_cannot_carry_a_secret_and_a_shown_config_hides_one(capfd):
    assert main(["--dry-run", *QUICK, "+knobs.api_key=pl4nted-knob"]) == 2
    assert main(["--cfg", "job", "+task.api_key=pl4nted-task"]) == 0
    with pytest.raises(SystemExit):
        main(["python", "train.py", "--hf_token", "pl4nted-flag"])
    assert not leaks(said="".join(capfd.readouterr()))


def test_a_new_report_of_a_released_folder_is_clean(tmp_path, capfd):
    folder = Folder(shutil.copytree(RELEASED / "tuned", tmp_path / "out"))
    for path in (folder.manifest, folder.report_json):
        text = path.read_text().replace("python train.py", "python train.py --hf_token pl4nted-old")
        path.write_text(text.replace('"train.py"', '"train.py", "--hf_token", "pl4nted-old"'))
    folder.winner.write_text(folder.winner.read_text().replace("- train.py", "- train.py\n  - --token=pl4nted-old"))
    failed = {"status": "crashed", "reason": "bad pl4nted-old", "log_tail": leaky.PRIVATE}
    files.write(folder.cell(report_in(folder.path).baseline).result, failed)

    assert main(["export", str(folder.path), "--to", "trainer"]) == main(["run", str(folder.path), "--", "true"]) == 0
    assert main(["status", str(folder.path)]) == main(["report", str(folder.path), "--verbose"]) == 0
    found = leaks(folder.path, said="".join(capfd.readouterr()))
    assert {path.name for path in found} == {"sweep.json", "result.json"}
