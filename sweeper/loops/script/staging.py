"""The copy of an output folder that a cell's command works in.

The real folder is among the user's files, where the command must change nothing: a script that empties outputs/ would
delete the sweep.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from sweeper.records import Folder, Job, files


class Staging:
    def __init__(self, job: Job, real: Folder, private: Folder) -> None:
        self.private = private
        self._in_both: set[Path] = set()
        self.begin(job, real)

    def begin(self, job: Job, real: Folder) -> None:
        """Copy in what the cell reads."""
        self.real = real
        self.cell_id = job.cell.id
        self._phase = ""
        config = self.private.cell(job.cell.id).config
        files.write(config, job)
        self._in_both.add(config.relative_to(self.private.path))
        inputs = list(real.workload(job.prepared.id).glob("*.safetensors"))
        if job.reference != job.cell.id:
            inputs += [real.cell(job.reference).routing, real.cell(job.reference).log_probs]
        for name in {path.relative_to(real.path) for path in inputs if path.exists()} - self._in_both:
            (self.private.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(real.path / name, self.private.path / name)
            self._in_both.add(name)

    def show_phase(self) -> None:
        with suppress(FileNotFoundError):
            phase = self.private.cell(self.cell_id).phase.read_text()
            if phase and phase != self._phase:
                self.real.cell(self.cell_id).phase.write_text(phase)
                self._phase = phase

    def collect(self) -> None:
        """Copy out what the cell has written, once it has ended."""
        self.private.cell(self.cell_id).phase.unlink(missing_ok=True)
        for path in filter(Path.is_file, self.private.path.rglob("[!.]*")):
            name = path.relative_to(self.private.path)
            if name not in self._in_both:
                self._in_both.add(name)
                files.write_bytes(self.real.path / name, path.read_bytes(), private=not path.stat().st_mode & 0o077)
