"""The layout of an output folder. Nothing in it names the folder itself, so it can be moved."""

import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.records import files
from sweeper.records.examples import Steps
from sweeper.records.manifest import FORMAT, Job, Manifest
from sweeper.records.results import Result


@dataclass(frozen=True)
class CellFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def phase(self) -> Path:
        """What the worker is doing now."""
        return self.path / "phase.txt"

    @property
    def pid(self) -> Path:
        """The worker's, while it runs."""
        return self.path / "worker.pid"

    @property
    def outcome(self) -> Path:
        """The worker's own account, which its supervisor turns into the result."""
        return self.path / "outcome.json"

    @property
    def sources(self) -> Path:
        """The user's code that the worker has imported, while it runs."""
        return self.path / "sources.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def sketches(self) -> Path:
        return self.path / "sketches.safetensors"

    @property
    def later_sketches(self) -> Path:
        return self.path / "sketches-later.safetensors"

    @property
    def routing(self) -> Path:
        """The experts that the reference chose."""
        return self.path / "routing.safetensors"

    @property
    def distances(self) -> Path:
        return self.path / "distances.json"

    def read_job(self) -> Job:
        return files.read(self.config, Job)

    def read_result(self) -> Result | None:
        return files.read_if_there(self.result, Result)


@dataclass
class _Versioned:
    format: int


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "sweep.json"

    @property
    def lock(self) -> Path:
        """Held by the one process that may plan and submit."""
        return self.path / "driver.lock"

    @property
    def stop(self) -> Path:
        """Asks the driver to stop. A file reaches it on any host, as a signal would not."""
        return self.path / "stop"

    @property
    def submissions(self) -> Path:
        return self.path / "slurm.json"

    @property
    def jobs(self) -> Path:
        """submitit's own files. No command reads a pickle back from here."""
        return self.path / "jobs"

    def cell(self, cell_id: str) -> CellFolder:
        return CellFolder(self._child("cells", cell_id))

    def workload(self, workload_id: str) -> Path:
        return self._child("workloads", workload_id)

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise BadInput(f"{self.path} is not a sweep's output folder: it has no {self.manifest.name}.")
        if (found := files.read(self.manifest, _Versioned).format) > FORMAT:
            raise BadInput(f"{self.path} has format {found}; this release reads {FORMAT}. Upgrade sweeper.")
        return files.read(self.manifest, Manifest)

    def read_steps(self, workload_id: str) -> Steps:
        return Steps.from_bytes((self.workload(workload_id) / "examples.safetensors").read_bytes())

    def write_steps(self, workload_id: str, steps: Steps) -> None:
        files.write_bytes(self.workload(workload_id) / "examples.safetensors", steps.to_bytes())

    def set_aside(self, cell_id: str) -> None:
        """Make way for another run of a cell, and keep what the last one left."""
        places = (self._child("superseded", f"{cell_id}.{n}") for n in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        self.cell(cell_id).path.rename(place)

    def _child(self, kind: str, name: str) -> Path:
        # Ids come from sweep.json, which a stranger may have written.
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise BadInput(f"{self.manifest} is damaged: {name!r} is not an id.")
        return self.path / kind / name
