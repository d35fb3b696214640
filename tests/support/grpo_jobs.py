"""Jobs whose trainers generate, and faults to plant in their generation."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from trl_jobs import PAIRS, job

from sweeper.options.generation import sampling
from sweeper.options.generation.decoder import Decoder

PROMPTS = [{"prompt": "Please, " * (index % 4) + pair["prompt"]} for index, pair in enumerate(PAIRS)]
SCORING = "scoring the answers"  # is printed at each call of the reward function
ENDS = list(range(258, 200, -1))  # so many end tokens that answers differ in length


def variety(completion_ids, **_):
    print(SCORING)
    return [float(sum(ids) % 7) for ids in completion_ids]


def generating_job(name="GRPO", keywords=dict, **fields):
    arguments = {"num_generations": 3, "max_completion_length": 6, "temperature": 0.8, "top_p": 0.9, "beta": 0.1}
    arguments |= {"generation_kwargs": {"eos_token_id": ENDS}} | fields.pop("arguments", {})
    made = job(name, PROMPTS, lambda _: {"reward_funcs": variety} | keywords(), arguments=arguments, **fields)
    return replace(made, trainer=_without_collator(made.trainer))


def _without_collator(kind):
    def init(self, model, data_collator, **more):
        tokenizer = deepcopy(more.pop("processing_class"))
        tokenizer.model_input_names = ["input_ids", "attention_mask"]  # transformers 4 would add token types
        kind.__init__(self, model, processing_class=tokenizer, **more)

    return type(kind.__name__, (kind,), {"__init__": init})


def stale_weights():
    own, first = Decoder._logits, {}

    def logits(decoder, *args, **kwargs):
        weights = [weight for weight in decoder.module.parameters() if weight.requires_grad]
        present = [weight.data for weight in weights]
        for weight, old in zip(weights, first.setdefault(decoder, [each.clone() for each in present]), strict=True):
            weight.data = old
        found = own(decoder, *args, **kwargs)
        for weight, values in zip(weights, present, strict=True):
            weight.data = values
        return found

    return patch.object(Decoder, "_logits", logits)


def positions_with_padding():
    own = Decoder._logits

    def logits(decoder, ids, positions, attention, **kwargs):
        is_step = ids.shape[1] == 1
        return own(decoder, ids, positions.max().expand_as(positions) if is_step else positions, attention, **kwargs)

    return patch.object(Decoder, "_logits", logits)


def _losing(argument, word):
    own = sampling._sample

    def sample(*args, **kwargs):
        kwargs[argument] = type(kwargs[argument])(each for each in kwargs[argument] if word not in type(each).__name__)
        return own(*args, **kwargs)

    return patch.object(sampling, "_sample", sample)


def shared_random_numbers():
    def draw(scores, _):
        return (scores.softmax(-1) / torch.empty_like(scores[0]).exponential_()).argmax(-1)

    return patch.object(sampling, "_draw", draw)


FAULTS = {
    "stale weights": stale_weights,
    "positions that count the padding": positions_with_padding,
    "a lost temperature": partial(_losing, "logits_processor", "Temperature"),
    "a lost top-p": partial(_losing, "logits_processor", "TopP"),
    "a lost top-k": partial(_losing, "logits_processor", "TopK"),
    "a lost repetition penalty": partial(_losing, "logits_processor", "RepetitionPenalty"),
    "shared random numbers": shared_random_numbers,
    "a missed end token": partial(_losing, "stopping_criteria", "Eos"),
}
