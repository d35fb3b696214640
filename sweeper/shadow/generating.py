"""Sending the `generate` calls that a training step makes of the user's model to its shadow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers import GenerationMixin

from sweeper.cell.sketch import sketch
from sweeper.errors import BadInput, summary
from sweeper.kernels.generators import Generators
from sweeper.libraries import module_of
from sweeper.models import structure
from sweeper.models.traversal import hooks_in
from sweeper.options.generation import probe, sampling
from sweeper.options.generation.sampling import Generate, NotHonoured
from sweeper.shadow import install
from sweeper.shadow.check import release_memory
from sweeper.shadow.dispatch import Dispatcher
from sweeper.shadow.observing import Backward, Outputs, Subject
from sweeper.shadow.room import held_bytes, usable_bytes

GENERATING = "generating"  # the kind of work that the shadow is checked on
KEPT_SHARE = 0.1  # of the free memory: a larger cache is given back after each generation, and its graphs with it


class Generating:
    def __init__(self, dispatcher: Dispatcher, limit_gb: float | None) -> None:
        self.dispatcher = dispatcher
        self.shadow = dispatcher.shadow
        self.limit_gb = limit_gb
        self.has_run = False
        self._failure: str | None = None
        self._as_written: str | None = None  # why the latest call went to the model's own `generate`

    @property
    def left_out(self) -> dict[str, str]:
        why = self._failure or (None if self.has_run else self._as_written)
        return {"generation": why} if why and "generation" in self.shadow.groups else {}

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """A block inside the dispatcher's. It patches the class: an attribute would make the shadow stale."""
        own = GenerationMixin.generate
        ours = install.unwrapped(self.shadow.model)

        @wraps(own)
        def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if model is not ours:
                return own(model, *args, **kwargs)
            with self.dispatcher.suspended():
                return self._generate(partial(own, model), args, kwargs)

        with patch.object(GenerationMixin, "generate", generate):
            yield

    def _generate(self, own: Generate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Generate on the shadow if it can. After a failure, this generation and all later ones are the model's own."""
        if self._failure or "generation" not in self.shadow.groups:
            return own(*args, **kwargs)
        generators = Generators(install.device_of(self.shadow.model))
        try:
            return self._on_shadow(own, args, kwargs)
        except NotHonoured as why:
            self._as_written = f"the model's own `generate` runs, since {why}"
            if self.has_run:
                self.shadow.terms.say(f"For some calls {self._as_written}.")
        except Exception as error:
            if isinstance(error, BadInput) or not self.dispatcher.recovers:
                raise
            self._failure = f"it failed with {summary(error)}"
        if self._failure:
            generators.restore()
            self.shadow.release()
            release_memory()
        return own(*args, **kwargs)

    def _on_shadow(self, own: Generate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        shadow = self.shadow
        if not all(map(_changes_no_value, hooks_in(shadow.model))):
            raise NotHonoured("the model has a hook, which sees each pass")
        ids = next((each for each in (*args, kwargs.get("inputs"), kwargs.get("input_ids")) if each is not None), None)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise NotHonoured("it is given no token ids")
        shadow.refresh()
        found = shadow.verdict(GENERATING) or shadow.admit(GENERATING, _Trial(ids[0, -64:]), ids.shape[1])
        live = shadow.live
        if found.failure or not (live and live.applied.decoder):
            raise NotHonoured(found.failure or shadow.left_out["generation"])

        decoder = live.applied.decoder
        device = live.applied.device
        with live.applied.autocast():
            sequences = sampling.generate(decoder, own, *args, **kwargs)
        self.has_run = True
        free_bytes = usable_bytes(device, self.limit_gb) - held_bytes(device)
        if not decoder.captures_graphs or decoder.cache_bytes > KEPT_SHARE * free_bytes:
            decoder.free_cache()
        return sequences


def _changes_no_value(hook: object) -> bool:
    return structure.asks_for_input_gradient(hook) or module_of(hook) == "transformers.utils.output_capturing"


@dataclass
class _Trial:
    sample: Tensor  # of real tokens
    expected: Outputs | None = None

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        model = subject.applied.model
        decoder = subject.applied.decoder
        if self.expected and subject.is_twin and not decoder:  # no other option takes part without it
            return self.expected
        if structure.checkpoints_itself(model):  # which switches the cache off
            structure.switch_own_checkpointing(model, on=False)
        generate = model.generate
        if decoder:
            decoder.captures_graphs = False  # they check themselves
            generate = partial(sampling.generate, decoder, generate)
        seen = probe.observe(generate, self.sample)
        observed = {"what it samples": seen.tokens.float(), "its logits in generating": seen.logits}
        outputs = Outputs({name: sketch(name, values) for name, values in observed.items()})
        self.expected = self.expected or outputs
        return outputs

    def smaller(self) -> None:
        return None
