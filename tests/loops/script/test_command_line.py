"""The hook in real processes: behind launchers, and under `sweeper run`."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from command import SWEEPER, environment, run, start, wait_for
from tuning import EXAMPLES, forking, python

from sweeper.cli import main
from sweeper.launch.processes import is_alive

WINNER = Path(__file__).parents[2] / "released/folder"
BIN = Path(sys.executable).parent


@pytest.fixture
def tune(tmp_path, monkeypatch, capfd):
    """This process drives, and the command is really started. Gives the exit status and all that was said."""

    def tune(*arguments):
        with forking(tmp_path, psutil.Popen):
            status = main(["tune", "--dry-run", "batching=packed", *map(str, arguments)])
        return status, " ".join("".join(capfd.readouterr()).split())

    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "inputs/cache"))
    return tune


@pytest.mark.slow
def test_trl_sft_is_reached_through_accelerates_launcher(tune, tmp_path):
    python(tmp_path, EXAMPLES / "make_inputs.py", "inputs")
    config = {"model_name_or_path": "inputs/model", "output_dir": "trained", "use_cpu": True, "bf16": False}
    config["datasets"] = [{"path": "json", "data_files": "inputs/sft.jsonl"}]
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(config))
    status, said = tune("--", BIN / "trl", "sft", "--config", "sft.yaml")
    assert status == 0, said
    assert "as written" in said
    assert {path.name for path in tmp_path.iterdir()} == {"inputs", "log.txt", "sft.yaml"}


@pytest.mark.slow
def test_torchrun_needs_neither_its_port_nor_its_other_nodes(tune):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        torchrun = BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2", f"--master-port={taken.getsockname()[1]}"
        status, said = tune("--", *torchrun, "-m", "train", "generating")
    assert (status, "generates text during its step" in said) == (2, True), said


def test_a_command_that_drops_the_hook_is_stopped_before_it_trains(tune):
    status, said = tune("--", "env", "PYTHONPATH=", sys.executable, "-c", "import torch, signal; signal.pause()")
    assert (status, "loaded torch without sweeper's hook" in said) == (2, True), said


def test_run_passes_streams_and_the_exit_status_through_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.GREETING = 'hello'")
    code = "import sys; print(GREETING, input()); print('careful', file=sys.stderr); sys.exit(7)"
    env = environment()
    env["PYTHONPATH"] += f":{tmp_path}"
    command = [*SWEEPER, "run", WINNER, "--", sys.executable, "-c", code]
    done = subprocess.run(command, input="there", capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout, done.stderr.splitlines()[0]) == (7, "hello there\n", "careful")


def test_run_passes_signals_through():
    script = "trap 'exit 5' USR1; echo ready; while :; do sleep 0.1; done"
    command = [*SWEEPER, "run", WINNER, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 5


def test_run_ends_by_the_signal_that_ends_its_command_and_takes_the_command_along():
    assert run("run", WINNER, "--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    with start("run", WINNER, "--", "sh", "-c", "echo $$; exec sleep 100") as process:
        command = psutil.Process(int(process.stdout.readline()))
        process.kill()
    wait_for(lambda: not is_alive(command), 10)


OLD_PYTHON = "import sys, runpy; sys.version_info = 3, 10; runpy.run_module('sitecustomize')"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([sys.executable, "-c", "import torch"], "did not step a torch optimizer"),
        (["env", "PYTHONPATH=", sys.executable, "-c", "pass"], "add to that variable instead of replacing it"),
        (["env", sys.executable, "-S", "-c", OLD_PYTHON], "needs 3.11 or newer"),
    ],
)
def test_run_says_why_nothing_was_applied(command, cause, capfd):
    assert main(["run", "--strict", str(WINNER), "--", *command]) == 2
    assert cause in capfd.readouterr().err
    assert main(["run", str(WINNER), "--", "true"]) == 0
    assert "Warning: nothing was applied" in capfd.readouterr().err


def test_a_command_that_fails_early_gets_no_advice_on_the_hook(capfd):
    assert main(["run", "--", sys.executable, "-c", "import no_such_library"]) == 1
    assert "nothing was applied: the command failed before" in " ".join(capfd.readouterr().err.split())


def test_run_refuses_a_python_that_would_ignore_the_hook():
    done = run("run", WINNER, "--", sys.executable, "-I", "train.py")
    assert (done.returncode, "With -I" in done.stderr) == (2, True)


def test_run_goes_on_although_its_winner_is_deleted_meanwhile(tmp_path):
    folder = shutil.copytree(WINNER, tmp_path / "folder")
    code = f"import os; os.remove({str(folder / 'winner.yaml')!r}); import torch; print('imported')"
    done = run("run", folder, "--", sys.executable, "-c", code)
    assert (done.returncode, done.stdout) == (0, "imported\n"), done.stderr


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--strict",), 2)])
def test_a_python_without_our_dependencies_trains_as_written_and_says_so(flags, status, tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n    def train(self):\n        print('trained')")
    code = "import sys; sys.modules['msgspec'] = None; from transformers.trainer import Trainer; Trainer.train(None)"
    (tmp_path / "transformers/__init__.py").touch()
    done = run("run", *flags, WINNER, "--", sys.executable, "-c", code, cwd=tmp_path)
    assert (done.returncode, "trained" in done.stdout) == (status, not flags), done.stderr
    assert "lacks the package msgspec" in done.stderr


def test_a_refused_tune_leaves_no_link_to_an_older_winner(tmp_path):
    shutil.copytree(WINNER, tmp_path / "outputs/older")
    (tmp_path / "outputs/LATEST").symlink_to("older")
    assert run("tune", "--run", "--", "false", cwd=tmp_path).stderr.startswith("Error: `tune` trains nothing")
    with forking(tmp_path, psutil.Popen):
        assert main(["tune", "batching=packed", "--", "false"]) == 2
    assert [path.name for path in (tmp_path / "outputs").iterdir()] == ["older"]
