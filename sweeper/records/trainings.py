"""What one `train()` under `sweeper run` has done: the note that its process leaves for the command's end."""

from dataclasses import dataclass, field


@dataclass
class Training:
    trainer: str  # the name of its class
    steps: int = 0
    applied: list[str] = field(default_factory=list)  # the overrides that its latest step ran under
    left_out: dict[str, str] = field(default_factory=dict)  # by group: why
