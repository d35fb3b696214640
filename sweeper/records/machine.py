"""Where something ran."""

from dataclasses import dataclass, field

from sweeper.config.settings import DeviceKind


@dataclass
class Machine:
    kind: DeviceKind
    device: str | None = None  # the GPU's or the processor's model; a cluster's login node cannot know it
    memory_gb: float | None = None
    capped: bool = False  # memory_gb is less than the device has
    gpus: list[str] = field(default_factory=list)  # the UUIDs of those visible
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None  # of the repository that the sweep was started in
