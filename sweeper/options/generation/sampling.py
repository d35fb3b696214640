"""`generate` on a `Decoder`. transformers still reads the arguments, and makes the processors and stopping criteria."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from sweeper.libraries import is_users
from sweeper.options.generation.decoder import Decoder

Generate = Callable[..., Any]
ARGUMENTS = {"inputs", "input_ids", "attention_mask", "generation_config", "logits_processor", "stopping_criteria"}
SETTINGS = vars(GenerationConfig()).keys()
PLAIN_MODES = ("sample", "greedy_search")
OWN_METHODS = ("generate", "_sample", "prepare_inputs_for_generation")
UNSET = ("return_dict_in_generate", "cache_implementation", "guidance_scale", "stop_strings", "token_healing")


class NotHonoured(Exception):
    """A call needs the model's own `generate`. Nothing has been computed or drawn. The message says why."""


def generate(decoder: Decoder, own: Generate, /, *args: Any, **kwargs: Any) -> Tensor:
    """`own` is the model's method."""
    unknown = {name for name, value in kwargs.items() if value is not None} - ARGUMENTS - SETTINGS
    if unknown:
        raise NotHonoured(f"it is given `{min(unknown)}`")
    if len(args) > 1:
        raise NotHonoured("it is given several positional arguments")
    return own(*args, **kwargs, custom_generate=partial(_sample, decoder))


def _sample(
    decoder: Decoder,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_inputs: Any,
) -> Tensor:
    """It draws as transformers' loop does, so the same logits and the same seed give the same tokens."""
    _require_plain(model, generation_config)
    prompts = _prompts(input_ids, model_inputs.get("attention_mask"))
    has_end_token = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    is_running = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    with decoder.attending():
        logits = decoder.prefill(prompts, generation_config.max_length - input_ids.shape[1])
        while True:
            tokens = _draw(logits_processor(input_ids, logits.float()), generation_config.do_sample)
            if has_end_token:
                tokens = tokens.where(is_running, generation_config._pad_token_tensor)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            is_running &= ~stopping_criteria(input_ids, None)
            if not is_running.any():
                return input_ids
            logits = decoder.step(tokens)


def _draw(scores: Tensor, at_random: bool) -> Tensor:
    return torch.multinomial(scores.softmax(-1), 1)[:, 0] if at_random else scores.argmax(-1)


def _require_plain(model: Any, config: Any) -> None:
    for name in OWN_METHODS:
        if name in vars(model) or is_users(getattr(type(model), name)):
            raise NotHonoured(f"the model has a `{name}` of its own")
    mode = config.get_generation_mode().value
    if mode not in PLAIN_MODES:
        raise NotHonoured(f"it asks for {mode.replace('_', ' ')}")
    for name in UNSET:
        if getattr(config, name, None):
            raise NotHonoured(f"it sets `{name}`")


def _prompts(ids: Tensor, mask: Tensor | None) -> list[tuple[int, ...]]:
    """The prompts without their padding, which must be on the left."""
    width = ids.shape[1]
    real = torch.ones_like(ids, device="cpu") if mask is None else mask.cpu()
    paddings = width - real.sum(1)
    if not (real[:, -1].all() and (real == (torch.arange(width) >= paddings[:, None])).all()):
        raise NotHonoured("its prompts are not padded on the left")
    return [tuple(row[int(padding) :]) for row, padding in zip(ids.tolist(), paddings, strict=True)]
