"""What the nodes of one SLURM job know of each other, and the files that they share."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sweeper.records.folder import CellFolder

HEAD_VARIABLE = "SWEEPER_HEAD_NODE"  # set by the script of a job on several nodes
LATE_FILES_S = 90  # NFS caches a folder's entries for up to 60 s by default


@dataclass(frozen=True)
class Node:
    """One node of a cell that has several. The head runs the job's script and rank 0, and writes the result."""

    name: str
    index: int
    count: int
    head: str
    head_address: str  # as SLURM's own tasks reach it, whether or not its name resolves

    @classmethod
    def here(cls) -> Self | None:
        """This process's node, or None unless it belongs to a cell on several nodes."""
        head = os.environ.get(HEAD_VARIABLE)
        if not head:
            return None
        index = int(os.environ["SLURM_NODEID"])
        count = int(os.environ["SLURM_JOB_NUM_NODES"])
        return cls(os.environ["SLURMD_NODENAME"], index, count, head, os.environ["SLURM_LAUNCH_NODE_IPADDR"])

    @property
    def is_head(self) -> bool:
        return self.name == self.head

    def on_head(self, port: int) -> str:
        """HOST:PORT for a server on the head."""
        return f"[{self.head_address}]:{port}" if ":" in self.head_address else f"{self.head_address}:{port}"

    def log(self, place: CellFolder) -> Path:
        """Each node has its own, since appending to one file from several loses lines on NFS."""
        return place.log if self.is_head else place.path / f"log-{self.name}.txt"


def other_logs(place: CellFolder) -> list[Path]:
    """The logs of a cell's nodes other than the head."""
    return sorted(place.path.glob("log-*.txt"))


def invitation(place: CellFolder) -> Path:
    """The file that tells a cell's other nodes how to connect to the head, until they have."""
    return place.path / "rendezvous.json"


def refresh(*folders: Path) -> None:
    """Make an NFS client revalidate its cached entries of these folders, which it does when one is opened."""
    for folder in folders:
        with suppress(OSError):
            os.scandir(folder).close()
