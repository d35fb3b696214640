"""`sweeper.auto`, in a script that runs the same lines twice, as a notebook's cell is."""

import nbformat
import pytest
import torch
from command import ROOT, report_in
from nbclient import NotebookClient
from outside import skip_without
from transformers import AutoModelForCausalLM
from tuning import python

CELL = """
import sweeper, torch
from jobs import Job, weights

for _ in range(2):
    {line}
    trainer = Job().build("trained", max_steps=8)
    before = weights(trainer.model)
    trainer.train()
torch.save(weights(trainer.model) - before, "update.pt")
"""


def trained(home, line):
    (home / "cell.py").write_text(CELL.format(line=line))
    status, output = python(home, home / "cell.py")
    assert status == 0, output
    return torch.load(home / "update.pt"), output


@pytest.mark.usefixtures("nothing_remembered")
def test_each_training_tunes_itself_once_and_trains_the_same(tmp_path):
    plain, _ = trained(tmp_path, "pass")
    ours, output = trained(tmp_path, "sweeper.auto('checkpointing=full')")
    assert (ours - plain).norm() < 1e-3 * plain.norm()
    assert output.count("took 8 steps") == 2
    report = report_in(tmp_path / "outputs/LATEST")
    assert "checkpointing=full" in report.cell(report.winner).overrides


@pytest.mark.slow
def test_the_example_notebook_teaches_a_pretrained_model_its_format(tmp_path, monkeypatch):
    try:
        AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        skip_without("a model from the Hub")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "SFTTrainer took 12 steps" in printed
    assert "Total: " in printed
    assert (tmp_path / "trained/notebook/adapter_model.safetensors").exists()
