"""The layout of an output folder. Nothing in it names the folder itself, so it can be moved."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from sweeper.config import Settings
from sweeper.errors import BadInput, Damaged
from sweeper.records import files
from sweeper.records.examples import Steps
from sweeper.records.manifest import FOLDER_FORMAT, Cell, Job, Manifest, Rule, Study, migrate
from sweeper.records.results import Result
from sweeper.redaction import Vault

T = TypeVar("T")

SUBFOLDERS = ("cells", "workloads", "superseded")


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
    next_cell = _Entry("next.json")  # from the supervisor to a worker that goes on: its next cell's folder and id
    handover = _Entry("handover.json")  # from the driver to a survey that goes on: the folder of the search
    result = _Entry("result.json")
    sketches = _Entry("sketches.safetensors")
    later_sketches = _Entry("sketches-later.safetensors")
    routing = _Entry("routing.safetensors")  # the experts that the reference chose
    log_probs = _Entry("log-probs.safetensors")  # that the reference's loss was made of
    distances = _Entry("distances.json")

    def read_job(self) -> Job:
        return files.read(self.config, Job, migrate)

    def read_result(self) -> Result | None:
        """The cell's result, if it has one. A damaged result counts as lost, so that the cell runs again."""
        try:
            result = files.read_if_there(self.result, Result)
        except Damaged as error:
            return Result("lost", str(error))
        return result and result.redacted()  # an older folder's may hold a secret of its command

    def is_intact(self, result: Result) -> bool:
        """Whether the files that later cells and comparisons need beside this result can be read."""
        sketches = [self.sketches, self.later_sketches] if result.status == "ok" and result.fingerprints else []
        try:
            self.read_job()
            for path in {*sketches, *self.path.glob("*.safetensors")}:
                safe_open(path, framework="numpy")  # checks the header against the file's size
        except (Damaged, FileNotFoundError, SafetensorError):
            return False
        return True


@dataclass
class _Versioned:
    format: int


@dataclass(frozen=True)
class Folder:
    path: Path

    manifest = _Entry("sweep.json")
    rule = _Entry("rule.json")  # set by `sweeper report`; not in sweep.json, which a running driver rewrites
    multirun = _Entry("multirun.yaml")  # as Hydra writes it
    report_json = _Entry("report.json")
    report_csv = _Entry("report.csv")
    report_html = _Entry("report.html")
    winner = _Entry("winner.yaml")
    tracked = _Entry("tracker.json")
    tracker_log = _Entry("tracker.log")
    secrets = _Entry("secrets.json")  # the values of the other files' placeholders; only its owner can read it
    lock = _Entry("driver.lock")  # held by the one process that may plan and submit
    stop = _Entry("stop")  # asks the driver to stop; unlike a signal, a file reaches it on any host
    submissions = _Entry("slurm.json")
    jobs = _Entry("jobs")  # submitit's own files; no command reads a pickle back from here

    @classmethod
    def named(cls, path: str) -> "Folder":
        """The folder that a path names now. A link, such as outputs/LATEST, may be moved while a command works."""
        given = Path(path)
        return cls(given.resolve() if given.is_symlink() else given)

    def cell(self, cell_id: str) -> CellFolder:
        return CellFolder(self._child("cells", cell_id))

    def workload(self, workload_id: str) -> Path:
        return self._child("workloads", workload_id)

    def read_manifest(self, vault: Vault | None = None) -> Manifest:
        """It holds no secret. Those of an older folder go to `vault`."""
        if not self.manifest.is_file():
            raise BadInput(f"{self.path} is not a sweep's output folder: it has no {self.manifest.name}.")
        found = files.read(self.manifest, _Versioned).format
        if found > FOLDER_FORMAT:
            raise BadInput(f"{self.path} has format {found}; this release reads {FOLDER_FORMAT}. Upgrade sweeper.")
        manifest = files.read(self.manifest, Manifest, migrate if found == 1 else None)
        if found == 1 and (rule := files.read_if_intact(self.report_json, Rule)):  # its only record of the last rule
            manifest.settings = replace(manifest.settings, **vars(rule))
        self.catch_up(manifest)
        manifest.hide_secrets(vault or Vault())
        return replace(manifest, settings=self.with_last_rule(manifest.settings), format=FOLDER_FORMAT)

    def write_manifest(self, manifest: Manifest) -> None:
        """Call it when no job is going on."""
        files.write(self.manifest, manifest)
        for study in manifest.studies:
            self.planned_cells(study).unlink(missing_ok=True)

    def planned_cells(self, study: Study) -> Path:
        """A search's cells as its last job has planned them, since only the driver may write the manifest."""
        return self.workload(study.prepared.id) / "planned.json"

    def catch_up(self, manifest: Manifest) -> None:
        for study in manifest.studies:
            if study.is_search:
                study.add(files.read_if_intact(self.planned_cells(study), list[Cell]) or [])

    def read_vault(self) -> Vault:
        """The folder's secrets. The vault is empty for anyone but the folder's owner."""
        with suppress(PermissionError, NotADirectoryError):
            return Vault(files.read_if_intact(self.secrets, dict[str, str]) or {})
        return Vault()

    def write_vault(self, vault: Vault) -> None:
        if vault.values:
            files.write_bytes(self.secrets, files.to_json(vault.values).encode(), private=True)
        else:
            self.secrets.unlink(missing_ok=True)

    def revealed(self, record: T) -> T:
        """The record with its secrets, to run it."""
        return files.mapped(record, self.read_vault().reveal)

    def private_jobs(self) -> Path:
        """The folder of submitit's files, which hold the jobs' scripts, variables and output."""
        self.jobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.jobs

    def with_last_rule(self, settings: Settings) -> Settings:
        """These settings, with the limits, thresholds and price last given to `sweeper report`."""
        try:
            rule = files.read_if_there(self.rule, Rule)
        except Damaged as error:
            raise Damaged(f"{error}\nDelete it, and give its limits to sweeper report again.") from error
        return replace(settings, **vars(rule)) if rule else settings

    def winners(self) -> list[Path]:
        return [*self.path.glob(self.winner.name), *self.path.glob(f"workloads/*/{self.winner.name}")]

    def withdraw_reports(self) -> None:
        """Delete the winners and the reports, before a change to the results that they were judged from."""
        for path in (*self.winners(), self.report_json, self.report_csv, self.report_html):
            path.unlink(missing_ok=True)

    def require_writable(self) -> None:
        if self.path.is_dir() and not os.access(self.path, os.W_OK | os.X_OK):
            cause = "is on a read-only file system" if os.statvfs(self.path).f_flag & os.ST_RDONLY else "is read-only"
            raise BadInput(f"{self.path} {cause}. Get permission to write to it, or work on a copy.")

    def require_no_foreign_files(self) -> None:
        """Refuse a folder that no sweep has used, if a sweep would overwrite or delete something in it."""
        if self.lock.exists() and any(self.path.glob("cells/*/config.yaml")):  # even if its sweep.json is damaged
            return
        names = [entry.name for entry in vars(Folder).values() if isinstance(entry, _Entry)] + list(SUBFOLDERS)
        taken = [name for name in names if name != self.lock.name and os.path.lexists(self.path / name)]
        if self.manifest.is_file():
            with suppress(Damaged):
                self.read_manifest()
                return
        if taken:
            raise BadInput(
                f"{self.path} is not a sweep's output folder, and a sweep would write over its {', '.join(taken)}. "
                "Choose another hydra.sweep.dir."
            )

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
