"""The terminal's report."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from sweeper.cli import main
from sweeper.report import summary, wording

MANY = "attention=cudnn batching=packed fusion=triton checkpointing=partial budget=12k kernels=liger-all"


def shown(capsys, report, verbose=False):
    summary.show(report, Path("out"), verbose)
    return capsys.readouterr().out.splitlines()


def test_the_answer_comes_first_and_then_a_command_that_works(folder, capsys):
    assert main(["report", str(folder.path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    answer, command = [line for line in lines if not line.startswith(" ")][:2]
    assert answer.startswith("Winner: ")
    program, *arguments = shlex.split(command.removeprefix("To use it: "))
    assert (program, main(arguments)) == ("sweeper", 0)


def test_only_verbose_has_what_does_not_vary_and_the_cells_of_the_check(report, capsys):
    brief, full = ("\n".join(shown(capsys, report, verbose)) for verbose in (False, True))
    assert "precision=bf16 kernels=liger" in brief
    for words in ("checkpointing=partial", "\nreference", "\nyardstick", "grad error"):
        assert (words in brief, words in full) == (False, True), words


@pytest.mark.parametrize("columns", [80, 200])
def test_long_setups_and_reasons_fit_and_lose_nothing(report, capsys, monkeypatch, columns):
    monkeypatch.setattr(summary, "console", lambda: summary.Console(width=columns, color_system=None))
    (workload,) = report.workloads
    for row in (row for row in workload.cells if row.roles == ["candidate"]):
        row.label, row.overrides = MANY, [*MANY.split(), f"kernels.patch={'long.' * 30}fn"]
        row.verdict, row.reason, row.tokens_per_s = "different", "a long reason " * 20 + "ends", 1_234_567
    workload.warnings = ["a long warning " * 20]
    lines = [line for line in shown(capsys, report) if ": sweeper " not in line]  # a command is never broken
    assert max(map(len, lines)) <= min(columns, 100)
    words = " ".join(lines).split()
    assert {"1,234,567", "different", "ends", "fusion=triton", "kernels=liger-all"} <= set(words)


def test_a_row_says_which_of_its_named_options_it_ran_without(report, capsys):
    (workload,) = report.workloads
    row = next(row for row in workload.cells if row.competes and row.id != workload.winner)
    row.label, row.left_out = "checkpointing=full", {"checkpointing": "it has a hook", "budget": "it forms its batches"}
    lines = shown(capsys, report)
    assert [line.strip() for line in lines if "left out" in line] == ["checkpointing is left out: it has a hook"]
    assert wording.reason(row, workload).endswith("checkpointing is left out: it has a hook")


def test_every_workloads_answer_comes_before_any_table(report, capsys):
    report.workloads.append(replace(report.workloads[0], id="other", name="seed=2", winner=None))
    lines = shown(capsys, report)
    top = "\n".join(lines[: next(index for index, line in enumerate(lines) if line.startswith("setup"))])
    assert f"sweeper export out --workload {report.workloads[0].id} --to" in top
    assert "seed=2\nNo winner" in top
