"""The result of the job that starts a user's command to look at it."""

from dataclasses import dataclass

from sweeper.config import Adapter, Lengths, ModelFacts
from sweeper.records.choice import Move
from sweeper.records.script import Script


@dataclass
class Survey:
    script: Script
    model: ModelFacts
    model_path: str | None
    adapter: Adapter
    lengths: Lengths
    step_tokens: int  # the most that a setup can put in one micro-batch
    notes: list[str]
    prefix_gain: float = 1
    has_dropout: bool = False
    likely: Move | None = None  # to the setup that `run --` would start from
