"""A job that goes on with a search after its first cell, so that one start of a worker serves many setups.

It asks the same plan as the driver, which takes over whenever the job cannot go on.
"""

from sweeper.judge.study import assess_all
from sweeper.launch import stages
from sweeper.plan.stages import can_share_worker
from sweeper.records import Folder, Job, Result, files
from sweeper.report.outputs import gather

TRUSTED = ("ok", "oom")  # a worker goes on only if it has given its memory back


class GoingOn:
    def __init__(self, folder: Folder, first: Job) -> None:
        """A survey goes on only where the folder has one search, since its workload had no id yet."""
        self.folder = folder
        self.manifest = folder.read_manifest()
        searches = [study for study in self.manifest.studies if study.is_search]
        is_survey = "survey" in first.cell.roles
        (self.study,) = (study for study in searches if is_survey or study.prepared.id == first.prepared.id)

    def job_after(self, last: Job, result: Result) -> Job | None:
        """The next cell's job, with its config written. None if the driver must decide, or start a new process."""
        folder = self.folder
        study = self.study
        manifest = self.manifest
        is_retried = manifest.settings.launcher.retries and stages.would_mislead(folder, last.cell, result)
        if not result.goes_on or is_retried:
            return None
        manifest.settings = folder.with_last_rule(manifest.settings)
        cells = stages.next_to_run(folder, study, manifest.settings)
        files.write(folder.planned_cells(study), study.cells)
        free = (cell for cell in cells if can_share_worker(cell, study) and not folder.cell(cell.id).path.exists())
        cell = next(free, None)
        if not cell:
            return None
        job = stages.job_of(cell, study, manifest, goes_on=True)
        files.write(folder.cell(cell.id).config, job)
        return job

    def keeps(self, job: Job, result: Result) -> bool:
        """An earlier cell may be what made a later one fail. So that is set aside, to run in a process of its own."""
        if result.status in TRUSTED:
            rows = assess_all(gather(self.folder, self.study), self.manifest.settings)
            if rows[job.cell.id].verdict != "different":
                return True
        self.folder.set_aside(job.cell.id)
        return False
