"""Secrets are found by their names and their forms, and ordinary arguments are left alone."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.errors import BadInput
from sweeper.redaction import Vault, redact

SECRET = "pl4nted-Value"
COMMANDS = [
    *(f"train.py {flag} {SECRET}" for flag in ("--hf_token", "--hub-token", "--token", "--password", "--wandb_key")),
    *(f"train.py {key}={SECRET}" for key in ("--apiKey", "--client_secret", "+logger.api_key", "db.pass", "--auth")),
    f"env AWS_SECRET_ACCESS_KEY={SECRET} python train.py",
    f"bash -c 'export HF_TOKEN={SECRET}; python train.py'",
    f"bash -c 'python train.py --use_auth_token \"{SECRET}\" --lr 1'",
    f"""train.py --kwargs '{{"token": "{SECRET}", "n": 1}}'""",
    f"train.py --header 'Authorization: Bearer {SECRET}'",
    f"train.py --data https://me:{SECRET}@host.invalid/data",
    f"train.py --data postgres://me:{SECRET}@host.invalid/data",
    f"train.py --data https://{SECRET}-and-more@host.invalid/data",
    f"train.py --data 'https://host.invalid/data?se=1&sig={SECRET}&sp=r'",
    f"train.py --data 'https://host.invalid/data?X-Amz-Signature={SECRET}'",
    f"train.py --password '{SECRET} with ,&; in it'",
    "train.py hf_pl4nted" + "aB" * 14,
    "train.py -k sk-pl4nted" + "aB" * 14,
    "train.py --openai_key pl4nted0123456789",
]
ORDINARY = [
    "train.py --max_new_tokens 128 --tokenizer_name gpt2 --pad_token '<pad>' --eos_token END --text_key input_ids",
    "train.py --use_auth_token --lr 1e-4 --hub_token $HF_TOKEN --token true --credentials /dev/null",
    "train.py --data https://host.invalid:8080/a@b --model sk-learn-like-model-with-a-long-name --first_token_loss 2",
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_secret_is_hidden_in_a_command_and_in_its_text(line):
    words = shlex.split(line)
    for node in (words, shlex.join(words)):
        vault = Vault()
        hidden = vault.hide(node)
        assert "pl4nted" not in str(hidden)
        assert "in it" not in str(hidden)
        assert vault.hide(hidden) == hidden
        assert vault.reveal(hidden) == node


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_arguments_stay(line):
    assert Vault().hide(shlex.split(line)) == shlex.split(line)
    assert redact(line) == line


def test_a_secret_of_the_environment_is_found_under_any_name(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "0123456789abcdefghij")
    assert Vault().hide(["train.py", "-x", "0123456789abcdefghij"]) == ["train.py", "-x", "@secret1@"]
    assert redact("bad: 0123456789abcdefghij") == "bad: ********"


def test_a_placeholder_without_its_value_is_refused():
    with pytest.raises(BadInput, match="Type the command again"):
        Vault().reveal(["--token", "@secret1@"])


@given(st.lists(st.text("ab1 ='\"&:/@-") | st.sampled_from(["--token", "--key=", "token=", "http://a:", SECRET])))
def test_hiding_loses_nothing(parts):
    vault, words = Vault(), [*parts, "".join(parts), " ".join(parts)]
    assert vault.reveal(vault.hide(words)) == words
