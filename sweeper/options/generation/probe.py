"""A short generation that two ways of generating must agree on, in any precision.

Its logits are noted, and then replaced with fixed noise. So the tokens depend only on the seed and on how they are
sampled, and the noted logits are those for given tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from sweeper.kernels import generators, noise

LENGTHS = 23, 14, 23, 9  # of the prompts. The third repeats the first.
PAD = 0
END = 1
TOKENS, END_AFTER = 7, 2  # the first row is made to end early
CANDIDATES = 240  # the tokens that may be drawn, whatever the vocabulary
# Far from neutral, so that a few tokens show the loss of one. The penalty shows in the noted logits.
SETTINGS = {"do_sample": True, "num_beams": 1, "repetition_penalty": 2.0}
SETTINGS |= {"temperature": 0.5, "top_k": CANDIDATES // 4, "top_p": 0.6}


@dataclass
class Generated:
    tokens: Tensor
    logits: Tensor  # less each position's mean, which changes no probability


def observe(generate: Callable[..., Tensor], sample: Tensor) -> Generated:
    """The prompts are cut from `sample`, a row of real tokens."""
    width = max(LENGTHS)
    device = sample.device
    ids = sample.repeat(width)[torch.arange(width) + torch.tensor(LENGTHS)[:, None]]
    mask = (torch.arange(width) >= width - torch.tensor(LENGTHS)[:, None]).long().to(device)
    steering = _Steering()
    with torch.no_grad(), generators.forked(device, seed=0):
        sequences = generate(
            input_ids=ids.where(mask == 1, PAD),
            attention_mask=mask,
            logits_processor=LogitsProcessorList([steering]),
            max_new_tokens=TOKENS,
            pad_token_id=PAD,
            eos_token_id=END,
            **SETTINGS,
        )
    logits = torch.stack(steering.logits[:TOKENS]).nan_to_num(neginf=0)  # of tokens that the model's config bans
    return Generated(sequences[:, width:], logits - logits.mean(-1, keepdim=True))


@dataclass
class _Steering:
    logits: list[Tensor] = field(default_factory=list)

    def __call__(self, _: Any, scores: Tensor) -> Tensor:
        step = len(self.logits)
        self.logits.append(scores.clone())
        steered = noise.normal(f"token {step}", scores.shape[1:], 0.5, scores.device).float().repeat(len(scores), 1)
        steered[:, END] = -torch.inf
        steered[:, CANDIDATES:] = -torch.inf
        if step == END_AFTER:
            steered[0, END] = 100
        return steered
