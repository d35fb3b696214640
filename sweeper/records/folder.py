"""The layout of an output folder. Nothing in it names the folder itself, so it can be moved."""

import re
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.records import files
from sweeper.records.examples import Steps
from sweeper.records.manifest import FOLDER_FORMAT, Job, Manifest, migrate
from sweeper.records.results import Result


@dataclass(frozen=True)
class _Entry:
    """A class attribute that reads as the path `folder.path / name`."""

    name: str

    def __get__(self, folder: "CellFolder | Folder", _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class CellFolder:
    path: Path

    config = _Entry("config.yaml")
    log = _Entry("log.txt")
    phase = _Entry("phase.txt")  # what the worker is doing now
    pid = _Entry("worker.pid")  # exists while the worker runs
    outcome = _Entry("outcome.json")  # written by the worker; its supervisor turns it into result.json
    sources = _Entry("sources.json")  # the user's code that the running worker has imported
    result = _Entry("result.json")
    sketches = _Entry("sketches.safetensors")
    later_sketches = _Entry("sketches-later.safetensors")
    routing = _Entry("routing.safetensors")  # the experts that the reference chose
    distances = _Entry("distances.json")

    def read_job(self) -> Job:
        return files.read(self.config, Job, migrate)

    def read_result(self) -> Result | None:
        return files.read_if_there(self.result, Result)


@dataclass
class _Versioned:
    format: int


@dataclass(frozen=True)
class Folder:
    path: Path

    manifest = _Entry("sweep.json")
    lock = _Entry("driver.lock")  # held by the one process that may plan and submit
    stop = _Entry("stop")  # asks the driver to stop; unlike a signal, a file reaches it on any host
    submissions = _Entry("slurm.json")
    jobs = _Entry("jobs")  # submitit's own files; no command reads a pickle back from here

    def cell(self, cell_id: str) -> CellFolder:
        return CellFolder(self._child("cells", cell_id))

    def workload(self, workload_id: str) -> Path:
        return self._child("workloads", workload_id)

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise BadInput(f"{self.path} is not a sweep's output folder: it has no {self.manifest.name}.")
        if (found := files.read(self.manifest, _Versioned).format) > FOLDER_FORMAT:
            raise BadInput(f"{self.path} has format {found}; this release reads {FOLDER_FORMAT}. Upgrade sweeper.")
        return replace(files.read(self.manifest, Manifest, migrate if found == 1 else None), format=FOLDER_FORMAT)

    def read_steps(self, workload_id: str) -> Steps:
        return Steps.from_bytes((self.workload(workload_id) / "examples.safetensors").read_bytes())

    def write_steps(self, workload_id: str, steps: Steps) -> None:
        files.write_bytes(self.workload(workload_id) / "examples.safetensors", steps.to_bytes())

    def set_aside(self, cell_id: str) -> None:
        """Move a cell's folder into superseded/, so that the cell can run again."""
        targets = (self._child("superseded", f"{cell_id}.{n}") for n in count(1))
        target = next(target for target in targets if not target.exists())
        target.parent.mkdir(exist_ok=True)
        self.cell(cell_id).path.rename(target)

    def _child(self, kind: str, name: str) -> Path:
        # Ids come from sweep.json, which may be untrusted.
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise BadInput(f"{self.manifest} is damaged: {name!r} is not an id.")
        return self.path / kind / name
