"""A causal LM's head, from hidden states to logits, separated so that it can run a chunk of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweeper.errors import Unsupported
from sweeper.models.trace import PROBE_TOKENS

SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Head:
    def __init__(self, model: Any, device: torch.device) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.cap = next(filter(None, (getattr(config, key, None) for key in SOFT_CAPS)), None)
        self.scale = 1.0
        self.unpadded = getattr(config, "unpadded_vocab_size", None)
        self._calibrate(config, device)

    @property
    def linear(self) -> torch.nn.Module:
        return self.model.get_output_embeddings()  # an adapter may wrap it at any time

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.linear(hidden)
        if self.unpadded:
            logits = logits[..., : self.unpadded]
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def hidden_states(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The head's input, one row per token, from the model's own forward pass with no logits computed."""
        with self._intercept(keep=0) as seen:
            self.model(**inputs, use_cache=False)
        return seen[0].flatten(0, -2)

    @torch.no_grad()
    def _calibrate(self, config: Any, device: torch.device) -> None:
        """Find how this model scales its logits, and check that our head reproduces them."""
        with self._intercept(keep=PROBE_TOKENS) as seen, sdpa_kernel(SDPBackend.MATH):  # cuDNN takes a second to start
            own = self.model(input_ids=torch.arange(PROBE_TOKENS, device=device)[None], use_cache=False).logits.float()
        if not seen:
            raise Unsupported("the model's forward pass does not call its head, so the loss cannot be chunked")
        # One name means a factor in some models and a divisor in others.
        stated = [getattr(config, key, None) for key in ("logit_scale", "logits_scaling", "lm_head_multiplier")]
        for self.scale in (1.0, *(value**power for value in stated if value for power in (1, -1))):
            logits = self(seen[0])
            limits = torch.finfo(logits.dtype)
            if logits.shape == own.shape and torch.allclose(
                logits.float(), own, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True
            ):
                return
        raise Unsupported("the model changes its logits in a way that the chunked loss cannot repeat")

    @contextmanager
    def _intercept(self, keep: int) -> Iterator[list[torch.Tensor]]:
        """Collect the head's input, and pass only its first `keep` positions on."""
        seen: list[torch.Tensor] = []

        def hook(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            seen.append(args[0])
            return args[0][..., :keep, :]

        with self.linear.register_forward_pre_hook(hook, prepend=True):
            yield seen
