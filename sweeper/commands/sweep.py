"""Start a sweep, of a configured workload or of a user's command, or resume one."""

import os
import shlex
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from sweeper import exports
from sweeper.commands import Outcome, places
from sweeper.commands.folder import conclude
from sweeper.config import LauncherKind, Settings
from sweeper.errors import BadInput, Damaged
from sweeper.launch import locks, sbatch, stages, tracking
from sweeper.launch.driver import Launcher, advance_detached, drive, prepare
from sweeper.launch.forkserver import ForkServer
from sweeper.launch.local import LocalLauncher, early_fork_server, visible_gpus
from sweeper.launch.slurm import SlurmLauncher
from sweeper.launch.survey import Surveys, WaitingSurvey, refusal
from sweeper.plan import requests, secrets
from sweeper.plan.cells import carry_over, plan_study
from sweeper.plan.command_line import reading
from sweeper.plan.composer import override
from sweeper.plan.presets import ConfigFlags
from sweeper.plan.tuning import read_tuning
from sweeper.records import FAILED, UNFINISHED, Folder, Manifest, PrepareRequest, Steps, Study, files
from sweeper.records.manifest import Rule
from sweeper.redaction import Vault
from sweeper.report import outputs, summary
from sweeper.report.terminal import console, say

RESUME_KEYS = ("select", "check", "timing", "launcher", "tracker", "files", "price_per_gpu_hour")


def sweep(
    overrides: list[str], flags: ConfigFlags, dry_run: bool, verbose: bool, command: Sequence[str] = ()
) -> Outcome:
    vault = Vault()
    command = vault.hide(list(command))
    with reading(overrides, flags) as line:
        composer = line.composer
        multirun = line.multirun()
        asked = read_tuning(line.overrides, command, composer) if command else requests.read(line.overrides, composer)
        models = composer.presets.standalone("model")
        order = PrepareRequest(asked.requests, asked.settings, str(Path.cwd()), models, dry_run)
        ignored = line.ignored
        if ignored:
            say(console(stderr=True), f"Warning: a sweep has no use for {', '.join(ignored)}.", "yellow")
    secrets.refuse_those_of_environment(files.to_json(multirun), ())
    secrets.refuse_those_of_environment(files.to_json([order, line.given]), composer.variables_read)
    if not (dry_run or asked.dated):
        Folder(asked.folder).require_no_foreign_files()
        Folder(asked.folder).require_writable()
    if command and not dry_run:
        places.unlink_latest(asked.folder)  # if the command is refused, the link must not name another script's winner
    server = early_fork_server(order)
    secrets.hide(order, vault)
    typed = vault.hide(["tune", *line.given, "--", *command] if command else line.given)
    multirun = vault.hide(multirun)
    with ExitStack() as stack:
        surveys = Surveys(stack)
        manifest, steps = _plan(order, typed, asked.folder, vault, surveys)
        if dry_run:
            summary.show_plan(manifest.studies, verbose)
            return Outcome(0, outputs.planned(manifest), None)
        folder = places.make_folder(asked.folder, asked.dated)
        if command:
            places.link_latest(folder)
        with locks.driving(folder):
            return _run(folder, manifest, vault, steps, verbose, surveys.waiting, multirun=multirun, server=server)


def resume(path: str, overrides: list[str], retry_failed: bool, verbose: bool = False) -> Outcome:
    """Plan again from the original request, so that a result is reused only if its inputs are unchanged."""
    folder = Folder.named(path)
    vault = folder.read_vault()
    earlier = folder.read_manifest(vault)
    if earlier.is_of_run:
        raise BadInput(f"{path} is the folder of a run, which has no cells to resume. Its next run goes on from it.")

    def overridden(settings: Settings) -> Settings:
        return files.mapped(override(settings, overrides, RESUME_KEYS), vault.hide)

    secrets.refuse_those_of_environment(files.to_json(overrides), ())
    settings = overridden(earlier.settings)
    folder.require_writable()
    with locks.driving(folder), ExitStack() as stack:
        surveys = Surveys(stack)
        order = PrepareRequest([study.request for study in earlier.studies], settings, earlier.cwd, [], dry_run=False)
        manifest, steps = _plan(order, earlier.command, folder.path, vault, surveys)
        # Preparing can take minutes, in which `report` may have set another rule.
        manifest.settings = overridden(folder.with_last_rule(settings))
        return _run(folder, manifest, vault, steps, verbose, surveys.waiting, retry_failed)


def _plan(
    order: PrepareRequest, command: list[str], output: Path, vault: Vault, surveys: Surveys
) -> tuple[Manifest, dict[str, Steps]]:
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    os.environ.update(files.mapped(order, vault.reveal).settings.env)
    sbatch.validate(order.settings)
    sbatch.validate_nodes(order.requests, order.settings.launcher)
    tracking.require_installed(order.settings.tracker)
    exports.validate_flags(order.settings.flags, order.requests[0].baseline.options)
    order = replace(order, cluster=sbatch.cluster(order.settings))
    with suppress(BadInput):  # the folder has no earlier sweep whose cells could be reused
        order.began = Folder(output).read_manifest().began or order.began
    prepared = surveys.prepare(order, output, vault) if order.requests[0].workload.command else prepare(order, vault)
    studies: dict[str, Study] = {}
    for request, (facts, _) in zip(order.requests, prepared, strict=True):
        study = plan_study(request, facts, order.settings)
        # Two spellings can turn out to be one workload, such as a default and its value.
        carry_over(study.cells, studies.setdefault(facts.id + (request.control_of or ""), study))
    manifest = Manifest(command, order.cwd, order.settings, list(studies.values()), hides_secrets=True)
    return manifest, {facts.id: steps for facts, steps in prepared}


def _run(
    folder: Folder,
    manifest: Manifest,
    vault: Vault,
    steps: dict[str, Steps],
    verbose: bool,
    survey: WaitingSurvey | None,
    retry_failed: bool = False,
    multirun: object = None,
    server: ForkServer | None = None,
) -> Outcome:
    launcher = _launcher(Folder(folder.path.resolve()), manifest, server)
    if folder.manifest.exists():
        _take_over(folder, manifest)
    folder.withdraw_reports()
    folder.write_manifest(manifest)
    folder.write_vault(vault)
    if multirun:
        files.write(folder.multirun, multirun)
    folder.rule.unlink(missing_ok=True)  # the manifest now holds the last rule
    for workload_id, content in steps.items():
        folder.write_steps(workload_id, content)
    again = UNFINISHED + (FAILED if retry_failed else ())
    stages.reopen(folder, manifest, again, launcher.poll())

    say(console(stderr=True), f"Sweeping into {folder.path}")
    if isinstance(launcher, SlurmLauncher) and manifest.settings.launcher.detach:
        submitted = advance_detached(folder, manifest, launcher)
        if not submitted:
            return _finish(folder, manifest, verbose)
        say(console(), f"Submitted {submitted} cells as {launcher.name}. Later stages and the report follow.")
        say(console(), f"To see how far it is: {shlex.join(['sweeper', 'status', str(folder.path)])}")
        return Outcome(0, stages.judged(folder, manifest), folder.path)
    if survey:
        survey.hand_over(folder)
    try:
        drive(folder, manifest, launcher, survey.launcher if survey else None)
    except KeyboardInterrupt:
        conclude(folder, manifest, verbose)
        raise
    return _finish(folder, manifest, verbose)


def _finish(folder: Folder, manifest: Manifest, verbose: bool) -> Outcome:
    for study in manifest.studies:
        why = outputs.gather(folder, study).why_not_repeatable()
        if why:
            raise refusal(study.prepared, why, folder.cell(study.cells[0].id).log)
    outcome = conclude(folder, manifest, verbose)
    tracking.track(folder, manifest.settings.tracker)
    return outcome


def _take_over(folder: Folder, manifest: Manifest) -> None:
    """Keep the cells of the folder's earlier sweep, and name each limit or threshold that this one changes."""
    err = console(stderr=True)
    try:
        earlier = folder.read_manifest()
    except Damaged as error:
        say(err, f"Warning: {error}\nOnly the finished cells that this command plans again are kept.", "yellow")
        return
    if not earlier.is_of_run:
        stages.keep_earlier_cells(folder, earlier, manifest)
    old, new = (files.flatten(Rule.of(each.settings)) for each in (earlier, manifest))
    for key in (key for key in new if new[key] != old[key]):
        say(err, f"This command changes the folder's {key} from {old[key]} to {new[key]}.", "yellow")


def _launcher(folder: Folder, manifest: Manifest, server: ForkServer | None) -> Launcher:
    """Create the launcher. On SLURM, it takes over the jobs that an earlier driver left."""
    settings = manifest.settings
    slurm = SlurmLauncher(folder, settings)
    if settings.launcher.kind is LauncherKind.local:
        if slurm.may_have_jobs and slurm.live_jobs():
            raise locks.busy(folder)
        return LocalLauncher(folder, settings.launcher, visible_gpus(manifest.studies[0].prepared.machine), server)
    if slurm.record.follow_up in slurm.live_jobs():
        raise locks.busy(folder)
    slurm.cancel_strays()
    slurm.record.follow_up = slurm.record.refusal = None
    if folder.submissions.exists():  # in a new folder, sweep.json must be the first record
        slurm.save()
    return slurm
