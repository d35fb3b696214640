"""What one option may ask about the setup that it is a part of. `Setup` itself imports them all."""

from collections.abc import Mapping
from typing import Any, Protocol


class SetupView(Protocol):
    precision: Any
    kernels: Any
    checkpointing: Any
    budget: Any
    attention: Any
    batching: Any
    prefix: Any
    fusion: Any
    graphs: Any
    offload: Any
    parallel: Any
    trainer: Any
    deterministic: bool
    plugins: Any

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def user_code(self) -> list[str]: ...

    @property
    def runs_user_code(self) -> bool: ...

    @property
    def packed(self) -> bool: ...

    @property
    def fuses_loss(self) -> bool: ...

    @property
    def compiled(self) -> bool: ...

    @property
    def budget_tokens(self) -> int: ...

    @property
    def threshold_tokens(self) -> int: ...
