"""Where TRL reads a form, our tokens and labels are TRL's, under every chat template that it ships."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import trl
from checkpoints import build_model
from jinja2 import TemplateError
from outside import skip_without
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer, get_training_chat_template

from sweeper.config import Data, Workload
from sweeper.data import dataset
from sweeper.models.byte_tokenizer import byte_tokenizer
from sweeper.records import IGNORED

pytestmark = pytest.mark.xdist_group("trl_templates")

SHIPPED = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(SHIPPED.glob("*.jinja")) if "_training" not in path.stem}
CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(port, identity="abcdefgh1", written=dict):
    function = {"name": "tide", "arguments": written({"port": port, "days": 2})}
    return {"id": identity, "type": "function", "function": function}


def result(text, identity="abcdefgh1"):
    return turn("tool", text, name="tide", tool_call_id=identity)


PORT = {"type": "string", "description": "A port.", "default": None}
SCHEMA = {"type": "object", "properties": {"port": PORT, "days": {"type": "integer", "description": "How many."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide times.", "parameters": SCHEMA}}]
ASK, ANSWER = turn("user", "When is high water?"), turn("assistant", "At six, café time.")
THOUGHT = "Low was at noon.\nAdd six hours."
TAGGED = turn("assistant", f"<think>\n{THOUGHT}\n</think>\n\nAt six.")
CALLING = turn("assistant", "", tool_calls=[call("Brest")])
TWO_CALLS = turn("assistant", "Looking.", tool_calls=[call("Brest"), call("Cork", "abcdefgh2")])
PARTS = [{"type": "text", "text": "Slack water."}, {"type": "text", "text": "Then the ebb."}]
CHATS = {
    "turns": {"messages": [turn("system", "Be brief."), ASK, ANSWER, ASK, ANSWER]},
    "reasoning": {"messages": [ASK, ANSWER | {"reasoning_content": THOUGHT}, ASK, ANSWER | {"thinking": THOUGHT}]},
    "think tags": {"messages": [ASK, TAGGED, ASK, TAGGED]},
    "parts": {"messages": [turn("user", PARTS), turn("assistant", PARTS)]},
    "keywords": {"messages": [ASK, ANSWER], "chat_template_kwargs": {"enable_thinking": True}},
    "a call": {"messages": [ASK, CALLING, result("06:00"), ANSWER, ASK, ANSWER], "tools": TOOLS},
    "two calls": {"messages": [ASK, TWO_CALLS, result("06:00"), result("06:40", "abcdefgh2")], "tools": TOOLS},
}
COMPLETIONS = {
    "an answer": {"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER | {"reasoning_content": THOUGHT}]},
    "a call": {"prompt": [ASK], "completion": [CALLING, result("06:00"), ANSWER], "tools": json.dumps(TOOLS)},
    "keywords": {"prompt": [ASK], "completion": [ANSWER], "chat_template_kwargs": {"enable_thinking": False}},
}


def with_template(name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(TEMPLATES[name]))), special_tokens=True)
    return tokenizer


def labels(example):
    return [int(token) if on else IGNORED for token, on in zip(example.ids, example.labelled, strict=True)]


@pytest.fixture(scope="module")
def ours(jsonl):
    def ours(tokenizer, *rows):
        workload = Workload(data=Data(jsonl(*rows)))
        data = dataset.encode(dataset.read(workload.data, 0), workload, tokenizer, len(tokenizer), None)
        return sorted((example.ids.tolist(), labels(example)) for example in data.shuffled), data.notes

    return ours


@pytest.fixture(scope="module")
def theirs():
    """SFTTrainer's own preparation of one row, without the second that it takes to make a trainer. None: refused."""
    args = SFTConfig(use_cpu=True, bf16=False, max_length=None, report_to="none")

    def theirs(tokenizer, row):
        args.assistant_only_loss = chat = "messages" in row
        try:
            template = get_training_chat_template(tokenizer, require_prefix_preservation=False) if chat else None
            trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=template, completion_only_loss=not chat)
            rows = datasets.IterableDataset.from_generator(lambda: [row])
            (found,) = SFTTrainer._prepare_dataset(trainer, rows, tokenizer, args, False, None, "train")
        except (TemplateError, TypeError, ValueError):
            return None
        return found["input_ids"], [IGNORED, *found["labels"][1:]]

    return theirs


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_under_each_template(ours, theirs, name):
    tokenizer, compared = with_template(name), 0
    for case, row in [*CHATS.items(), *COMPLETIONS.items()]:
        expected = theirs(tokenizer, row)
        # Given parts, a template for strings prints Python's repr of the list, or nothing. We join the parts for it.
        if expected and (case != "parts" or re.search(r"Then the ebb\.(?!')", tokenizer.decode(expected[0]))):
            assert ours(tokenizer, row)[0] == [expected], case
            compared += 1
    assert compared


@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss", "llama3_1", "qwen2_5", "qwen3_instruct_2507"])
def test_under_a_template_that_trl_does_not_know_the_answers_are_found_all_the_same(ours, theirs, name):
    known, unknown = with_template(name), with_template(name)
    unknown.chat_template += "{# edited #}"
    for case in ("turns", "a call"):
        (ids, found), (_, expected) = ours(unknown, CHATS[case])[0][0], theirs(known, CHATS[case])
        differing = [token for token, a, b in zip(ids, found, expected, strict=True) if a != b]
        assert not known.decode(differing).strip(), case  # TRL also labels the line end after a turn


def test_a_turn_of_weight_zero_is_left_out_of_trls_labels(ours):
    tokenizer = with_template("qwen3")
    skipped = [ASK, CALLING | {"weight": 0}, result("06:00"), turn("assistant", "Wrong.", weight=0)]
    ((_, found),), _ = ours(tokenizer, {"messages": [*skipped, ASK, ANSWER], "tools": TOOLS})
    text = tokenizer.decode([token for token in found if token != IGNORED])
    assert text.strip().removeprefix("<think>\n\n</think>\n\n") == "At six, café time.<|im_end|>"


@pytest.mark.parametrize(("name", "converted"), [("qwen3", False), ("gptoss", True), ("qwen3_coder", True)])
def test_arguments_in_json_text_are_parsed_only_for_a_template_that_cannot_print_them(ours, name, converted):
    as_text = turn("assistant", None, tool_calls=[call("Brest", written=json.dumps)])
    tokenizer = with_template(name)
    (one, notes), (other, _) = (ours(tokenizer, {"messages": [ASK, each]}) for each in (as_text, CALLING))
    assert one == other
    assert any("were converted" in note for note in notes) == converted


def test_calls_get_ids_for_a_template_that_insists_on_them(ours):
    turns = ("human", "When?"), ("function_call", '{"name": "tide", "arguments": {}}'), ("observation", "6")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{{ raise_exception('No id') if call.id | length != 9 }}{{ call.id }}{% endfor %}"
        "{{ m.tool_call_id }}{% endfor %}"
    )
    ((ids, _),), _ = ours(tokenizer, {"conversations": [{"from": who, "value": text} for who, text in turns]})
    assert tokenizer.decode(ids) == "When?" + "000000000" + "6" + "000000000"


def test_without_trl_the_models_own_template_is_used_and_what_it_drops_is_named(ours, monkeypatch):
    assert not ours(with_template("deepseek_r1_distill"), CHATS["think tags"])[1]
    monkeypatch.setitem(sys.modules, "trl.chat_template_utils", None)
    advice, dropped = ours(with_template("deepseek_r1_distill"), CHATS["think tags"])[1]
    assert ".[trl]" in advice
    assert "leaves out a part of the answer, such as its reasoning, in 1 row" in dropped


@pytest.mark.parametrize(
    ("case", "named"),
    [("turns", []), ("reasoning", ["the reasoning"]), ("a call", ["tool calls", "the definitions of tools"])],
)
def test_what_a_template_has_no_place_for_is_named(ours, case, named):
    notes = ours(with_template("smollm2"), CHATS[case])[1]
    assert notes == [f"The chat template leaves out {what} in 1 row." for what in named]


IDS = {"input_ids": [1, 50, 60, 70, 80, 2]}
WHOLE_SETS = {
    "messages": [CHATS["turns"], CHATS["think tags"]],
    "chat completions": [{"prompt": [ASK], "completion": [ANSWER]}, {"prompt": [ASK], "completion": [TAGGED]}],
    "merging tokens": [{"prompt": text, "completion": "water."} for text in ("High ", "High", "Under", "Rain\n\n")],
    "text": [{"text": "Neap tides."}, {"text": "Spring tides.<|im_end|>"}],
    "a mask": [IDS | {"assistant_masks": [0, 0, 1, 1, 0, 1]}],
    "both masks": [IDS | {"assistant_masks": [0, 0, 1, 1, 0, 1], "completion_mask": [0, 0, 0, 1, 1, 1]}],
    "labels and a mask": [IDS | {"labels": [-100, 50, 60, -100, -100, 2], "completion_mask": [0, 0, 0, 1, 1, 1]}],
}


@pytest.fixture(scope="module")
def smollm():
    try:
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        skip_without("a tokenizer from the Hub")


@pytest.mark.parametrize("case", WHOLE_SETS)
def test_a_real_tokenizer_against_a_real_trainers_batches(ours, smollm, case):
    rows = WHOLE_SETS[case]
    losses = {"assistant_only_loss": case == "messages", "completion_only_loss": case not in ("messages", "text")}
    args = SFTConfig("out", use_cpu=True, bf16=False, report_to="none", **losses)
    trainer = SFTTrainer(build_model("llama"), args, None, datasets.Dataset.from_list(rows), None, smollm)
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    expected = sorted(
        (batch["input_ids"][0].tolist(), [IGNORED, *batch["labels"][0, 1:].tolist()]) for batch in batches
    )
    assert ours(smollm, *rows)[0] == expected
