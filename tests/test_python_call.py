"""`sweeper.sweep`, from a script and from what a notebook is: another thread, a running loop and its own streams."""

import asyncio
import contextlib
import io
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from command import OUT, ROOT, environment, finished, hung_processes, patches
from lab import QUICK, TASK, head_start

import sweeper
from sweeper.errors import BadInput
from sweeper.launch.processes import is_alive
from sweeper.records import Report, files


def start_script(home, body):
    """Run an unguarded script from another folder. The modules that its sweep names lie beside it."""
    (home / "code").mkdir(exist_ok=True)
    for name in ("tasks.py", "mishaps.py"):
        shutil.copy(ROOT / "tests/support" / name, home / "code")
    (home / "code/script.py").write_text(f"import sys, sweeper\n{body}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, "code/script.py"], cwd=home, env=environment(PYTHONPATH=str(ROOT)), **pipes
    )


def test_a_script_is_interrupted_and_then_gets_its_report_without_torch(tmp_path):
    head_start(tmp_path / "out", TASK)
    body = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    sweeper.sweep({[*QUICK, TASK, OUT, *patches("hangs")]})
except KeyboardInterrupt:
    print("interrupted")
report = sweeper.sweep({[*QUICK, TASK, OUT]})
print(report.workloads[0].winner, report.folder, "torch" in sys.modules, "hydra" in sys.modules)
"""
    script = start_script(tmp_path, body)
    hung, kept = hung_processes(tmp_path), finished(tmp_path / "out")
    script.send_signal(signal.SIGINT)
    lines = script.communicate()[0].splitlines()
    winner = files.read(tmp_path / "out/report.json", Report).workloads[0].winner
    assert lines[-1] == f"{winner} {tmp_path / 'out'} False False"
    assert "interrupted" in lines
    assert not any(map(is_alive, hung))
    assert finished(tmp_path / "out") == kept
    assert TASK in (tmp_path / "out/multirun.yaml").read_text()


def test_a_script_that_its_own_sweep_imports_is_stopped_with_the_cause(tmp_path):
    script = start_script(tmp_path, f"sweeper.sweep({[*QUICK, 'task._target_=script.Mine']})")
    assert "Move the code that the sweep names into a module of its own" in script.communicate()[0]
    assert script.returncode == 1


def test_a_notebook_gets_what_report_json_holds_and_sees_the_output(tmp_path, monkeypatch):
    async def cell():
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            return sweeper.sweep(["report", folder]), shown.getvalue()

    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter does
    folder = shutil.copytree(ROOT / "tests/released/folder", tmp_path / "out")
    with ThreadPoolExecutor() as pool:
        report, shown = pool.submit(asyncio.run, cell()).result()
    assert (report, report.folder) == (files.read(folder / "report.json", Report), folder)
    assert shown.startswith("Winner: ")
    assert "folder" not in files.flatten(report)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["precision=bf17"], "Did you mean 'bf16'"),
        (["--no-such-flag"], "no command line of sweeper's"),
        (["--version"], "makes no report"),
        ("precision=bf16", "a list of strings"),
        (["task._target_=__main__.Mine"], "put that code in a module"),
    ],
)
def test_bad_input_is_raised(overrides, words):
    with pytest.raises(BadInput, match=words):
        sweeper.sweep(overrides)
