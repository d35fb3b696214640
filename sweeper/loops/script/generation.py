"""A cell's generation, which is checked and timed apart from its training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from sweeper.cell.sketch import sketch
from sweeper.cell.timing import clock
from sweeper.loops.script.recorded import Recorded
from sweeper.loops.trainer.steps import Steps
from sweeper.models.dropout import without_dropout
from sweeper.options.generation import probe
from sweeper.options.generation.decoder import Decoder
from sweeper.records import Vector

WARM_UP_TOKENS = 3
TIMED_TOKENS = 24


class CellGeneration:
    def __init__(self, trainer: Any, recorded: Recorded, steps: Steps | None) -> None:
        """`steps` are those of the cell's setup, if it has one."""
        self.trainer = trainer
        self.steps = steps
        batch = recorded[: trainer.args.steps_per_generation]  # of one generation
        self.ids = torch.cat([each["prompt_ids"] for each in batch]).to(recorded.device)
        self.mask = torch.cat([each["prompt_mask"] for each in batch]).to(recorded.device)
        self.longest_answer = max(each["completion_ids"].shape[1] for each in batch)
        self.trained_tokens = trainer.num_iterations * sum(int(each["attention_mask"].sum()) for each in batch)

    def observed(self) -> Vector:
        """A sketch of its logits for given tokens. A token that is sampled wrongly changes all that follow it."""
        with without_dropout(self.trainer.model), self._generating() as generate:
            return sketch("generated", probe.observe(generate, self.ids[0][self.mask[0] == 1]).logits)

    def seconds_per_trained_token(self) -> float:
        """The recorded answers' longest decides how long a generation takes. Its first tokens stand for all."""
        self._clock_at_tokens(WARM_UP_TOKENS)
        start, _, *later = self._clock_at_tokens(min(TIMED_TOKENS, max(WARM_UP_TOKENS, self.longest_answer)))
        # The second token's time may include a capture, once for each generation.
        per_token = (later[-1] - later[0]) / (len(later) - 1)
        return (later[0] - start + max(0, self.longest_answer - 2) * per_token) / self.trained_tokens

    def fill_cache(self) -> None:
        """Generate with a static cache at its largest, so that the peak memory includes it.

        The model's own grows only as it is used.
        """
        with patch.object(Decoder, "first_tokens", self.trainer.args.max_completion_length or Decoder.first_tokens):
            self._clock_at_tokens(WARM_UP_TOKENS)

    def _clock_at_tokens(self, count: int) -> list[float]:
        """The time at the start, and after each of so many tokens."""
        times = []

        def stop(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            times.append(clock(ids.device))
            return torch.full(ids.shape[:1], len(times) > count, device=ids.device)

        settings = {"generation_config": self.trainer.generation_config, "min_new_tokens": count}
        settings["max_new_tokens"] = max(count, self.trainer.generation_config.max_new_tokens or 0)
        with self._generating() as generate:
            times.append(clock(self.ids.device))
            generate(
                input_ids=self.ids, attention_mask=self.mask, stopping_criteria=StoppingCriteriaList([stop]), **settings
            )
        return times[: count + 1]

    @contextmanager
    def _generating(self) -> Iterator[Callable[..., Tensor]]:
        """Yields the model's `generate`, as the trainer calls it."""
        from trl.models import unwrap_model_for_generation

        trainer = self.trainer
        trainer.model_wrapped.train()
        with ExitStack() as stack:
            if self.steps:
                stack.enter_context(self.steps.rolling_out())
            model = stack.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator))
            yield model.generate
