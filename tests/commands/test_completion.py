"""Tab completion."""

import shlex
import subprocess

import pytest
from command import SWEEPER, environment

from sweeper.cli import COMMANDS, parser_of
from sweeper.commands.completion import candidates


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sweeper prec", "precision. precision="),
        ("sweeper -m precision=fp32,bf", "precision=fp32,bf16 precision=fp32,bf16-pure"),
        ("sweeper select.m", "select.memory_gb= select.min_gain="),
        ("sweeper ~select.me", "~select.memory_gb"),
        ("sweeper +experiment=la", "+experiment=ladder"),
        ("sweeper launcher.detach=t", "launcher.detach=true"),
        ("sweeper hydra/launcher=submitit_s", "hydra/launcher=submitit_slurm"),
        ("sweeper hydra.launcher.part", "hydra.launcher.partition="),
        ("sweeper re", "report resume"),
        ("sweeper seed=1 re", ""),
        ("sweeper export out --to t", "trainer trl"),
        ("sweeper resume out --f", "--failed"),
        ("sweeper report ", ""),
        ("sweeper -cd conf budget=o", "budget=own"),
        ("sweeper -cd nowhere budget=8", "budget=8k"),
        ("sweeper data=ro", "data=rows.csv"),
        ("sweeper data.path=conf/bu", "data.path=conf/budget"),
        ("sweeper tune -- python --", ""),
    ],
)
def test_the_candidates(line, expected, tmp_path, monkeypatch):
    (tmp_path / "conf/budget").mkdir(parents=True)
    (tmp_path / "conf/budget/own.yaml").touch()
    (tmp_path / "rows.csv").touch()
    monkeypatch.chdir(tmp_path)
    assert candidates(line, COMMANDS, parser_of) == expected.split()


def test_bash_installs_it_and_completes(tmp_path):
    (tmp_path / "sweeper").write_text(f'#!/bin/sh\nexec {shlex.join(SWEEPER)} "$@"')
    (tmp_path / "sweeper").chmod(0o755)
    script = f"""
        PATH={tmp_path}:$PATH
        eval "$(sweeper -sc install=bash)"
        function=$(complete -p sweeper | sed 's/.*-F //; s/ .*//')
        COMP_LINE='sweeper -m kernels=li' COMP_CWORD=2
        $function && echo "${{COMPREPLY[@]}}"
    """
    assert (
        subprocess.check_output(["bash", "-c", script], env=environment(), text=True)
        == "kernels=liger kernels=liger-all\n"
    )
