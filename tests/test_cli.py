"""Bad input gives exit status 2 and a message that names the cause, and leaves nothing behind."""

import pytest

from sweeper.cli import main


@pytest.fixture
def refused(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("BROKEN", "high\ntouch taken")
    monkeypatch.setenv("MY_TOKEN", "hf_a1b2c3d4e5f6")

    def refuse(*arguments):
        assert main(list(arguments)) == 2
        message = capfd.readouterr().err
        assert "Traceback" not in message
        assert not (tmp_path / "outputs").exists()
        return message

    return refuse


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("precision=bf17,fp32", ["'bf17'", "Did you mean 'bf16'", "bf16-pure, fp16, fp32"]),
        ("precison=bf16 kernels=liger,none", ["Did you mean 'precision'"]),
        ("select.memory=3", ["select.memory_gb"]),
        ("+adapter.rnak=3", ["adapter.rank"]),
        ("adapter.rank=many", ["adapter.rank", "many"]),
        ("adapter.rank=0", ["adapter.rank", ">= 1"]),
        ("budget=0", ["budget.tokens"]),
        ("budget=lots", ["2k, 4k, 8k", "NUMBER"]),
        ("kernels=custom", ["kernels.patch must be set"]),
        ("kernels=custom kernels.patch=nowhere.fn", ["no module 'nowhere'"]),
        ("budget=range(1,300)", ["299 cells", "limit of 256"]),
        ("device=cpu,cuda", ["takes one value"]),
        ("baseline.kernel=liger", ["baseline.kernels"]),
        ("+experiment=ladder budget=2k", ["sets budget itself"]),
        ("+setups.mine.use=[budget\\=2k]", ["+setups={mine:{use:["]),
        ("bf16", ["'bf16' is not an override"]),
        ("data=missing.jsonl", ["missing.jsonl does not exist"]),
        ("model=no-such/model", ["'no-such/model'", "Presets: ", "tiny"]),
        ("--config-dir nowhere", ["nowhere is not a folder"]),
        ("launcher.partition=gpu", ["needs launcher=slurm"]),
        ("launcher=slurm +launcher.sbatch.array=1", ["cannot take 'array'"]),
        ("launcher=slurm launcher.qos=${oc.env:BROKEN}", ["qos holds a line break"]),
        ("launcher=slurm launcher.setup=[${oc.env:MY_TOKEN}]", ["holds a secret"]),
        ("report .", ["no sweep.json"]),
    ],
)
def test_a_bad_command_line(refused, arguments, words):
    message = refused(*arguments.split())
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ["is empty"]),
        ('{"text": "whole"}\n\n{"text": "to', ["line 3", "not valid JSON"]),
        ('{"title": "a", "body": "b"}', ["line 1", "`title`, `body`", "`messages`"]),
        ('{"messages": [{"role": "robot", "content": "a"}]}', ["line 1", "'robot'", "assistant"]),
    ],
)
def test_a_bad_file(refused, tmp_path, content, words):
    (tmp_path / "my data (1).jsonl").write_text(content)
    message = refused("data=my data (1).jsonl")
    assert all(word in message for word in words), message


def test_a_gpu_that_is_not_there_is_not_replaced_by_the_cpu(refused, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "sees no GPU" in refused("device=cuda")
