"""Sweeps inside the test's own process: the real plan, workers and judge, with no process started per cell."""

import gc
import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from uuid import uuid4

import torch

from sweeper.launch import sbatch, stages
from sweeper.launch.driver import drive
from sweeper.launch.going_on import GoingOn
from sweeper.launch.supervisor import finish
from sweeper.loops import jobs
from sweeper.loops.task.build import build
from sweeper.plan import requests
from sweeper.plan.cells import plan_study
from sweeper.plan.composer import composing
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Job, Manifest, PrepareRequest
from sweeper.records.results import Speed
from sweeper.report import outputs
from sweeper.worker import main as worker
from sweeper.worker.prepare import prepare_all

QUICK = ["device=cpu", "step_tokens=400", "timing.seconds=0", "timing.steps=1", "adapter.rank=4", "adapter.alpha=8"]
QUICK += ["timing.rematch_seconds=0"]
TASK = "task._target_=tasks.Regression"  # its workers start in half the time, without transformers and PEFT
GLOBAL = "# @package _global_\n"  # the header of an experiment's YAML

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 260}
DENSE = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
SHAPES = {
    "llama": DENSE | {"model_type": "llama"},
    "qwen2": SMALL | {"model_type": "qwen2", "intermediate_size": 48, "num_key_value_heads": 2},  # has key biases
    "qwen3": DENSE | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3.5": DENSE
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
    },
    "gemma": DENSE
    | {"model_type": "gemma2", "sliding_window": 24, "attn_logit_softcapping": 0.002, "final_logit_softcapping": 0.5},
    "gpt2": SMALL | {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0},
    "moe": DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": SMALL | {"model_type": "granite", "intermediate_size": 48, "logits_scaling": 3.0},
}
COMPOSED = {}  # Hydra's work, shared between labs with the same options


class InProcess:
    """A launcher that runs cells in this process. With `reuse`, labs share references, yardsticks and baselines."""

    poll_s = 0

    def __init__(self, folder, reuse=False, goes_on=True):
        """Without `goes_on`, each job is one cell, so that a test can change its result before the next is planned."""
        self.folder, self.reuse, self.goes_on = folder, reuse, goes_on

    def submit(self, cell_ids):
        for cell_id in cell_ids:
            place = self.folder.cell(cell_id)
            job = place.read_job()
            if (shared := self.reuse and shared_copy(job)) and shared.exists():
                shutil.copytree(shared, place.path, dirs_exist_ok=True)
                continue
            if job.goes_on and self.goes_on:
                self._go_on(job)
                continue
            finish(place, result := worker.run(job, self.folder))
            if shared and result.status == "ok":
                draft = shutil.copytree(place.path, f"{shared}.{uuid4()}", ignore=shutil.ignore_patterns("config.*"))
                with suppress(OSError):  # the other test process was first
                    Path(draft).rename(shared)
            torch.use_deterministic_algorithms(False)  # a worker counts on its exit for this too
            if job.prepared.model.parameters > 10**7:  # a worker counts on its exit to free the model
                gc.unfreeze()
                gc.collect()

    def _go_on(self, job):
        search = GoingOn(self.folder, job)
        with jobs.one_after_another() as measure:
            finish(self.folder.cell(job.cell.id), result := measure(job, self.folder))
            while job := search.job_after(job, result):
                finish(self.folder.cell(job.cell.id), result := measure(job, self.folder))
                if not search.keeps(job, result):
                    return

    def poll(self):
        return set()

    def cancel(self):
        pass


def shared_copy(job):
    """Where labs keep this cell's files, or None if it must run every time. Its id hashes all its inputs."""
    cell, setup, root = job.cell, job.cell.choice.setup, os.environ.get("SWEEPER_TEST_CELLS")
    special = job.prepared.workload.own_task or setup.user_code or setup.compiled or cell.processes > 1
    if root and not special and cell.roles in (["reference"], ["yardstick"], ["baseline"]):
        return Path(root, cell.id)
    return None


def prepare_here(order, vault=None):
    """What the driver's `prepare` returns, without its subprocess."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Folder(Path(name))
        return [(prepared, scratch.read_steps(prepared.id)) for prepared in prepare_all(order, scratch)]


class Lab:
    def __init__(self, path: Path, reuse=True):
        self.path, self.reuse = path, reuse
        self.numbers = count()
        self.conf = path / "conf"
        for name, shape in SHAPES.items():
            self.option("model", name, {"shape": shape})

    def option(self, group, name, content, header=""):
        (self.conf / group).mkdir(parents=True, exist_ok=True)
        (self.conf / group / f"{name}.yaml").write_text(header + json.dumps(content))

    def ask(self, *overrides):
        options = frozenset((path.relative_to(self.conf), path.read_bytes()) for path in self.conf.glob("*/*.yaml"))
        with composing(str(self.conf), COMPOSED.setdefault(options, {})) as composer:
            return requests.read(list(overrides), composer)

    def plan(self, *overrides):
        asked = self.ask(*QUICK, *overrides)
        self.folder = Folder(self.path / f"out{next(self.numbers)}")
        order = PrepareRequest(
            asked.requests, asked.settings, str(self.path), [], False, sbatch.cluster(asked.settings)
        )
        prepared = prepare_all(order, self.folder)
        studies = [plan_study(*pair, asked.settings) for pair in zip(asked.requests, prepared, strict=True)]
        self.manifest = Manifest(list(overrides), str(self.path), asked.settings, studies)
        return studies[0]

    def build(self, *overrides, role="candidate"):
        """One cell's training, and its workload's steps."""
        study = self.plan(*overrides)
        training = build(Job(study.find(role), study.prepared, str(self.path), study.cells[0].id))
        return training, self.folder.read_steps(study.prepared.id)

    def sweep(self, *overrides):
        self.plan(*overrides)
        return self.finish()

    def finish(self):
        drive(self.folder, self.manifest, InProcess(self.folder, self.reuse))
        return self.report()

    def report(self):
        report = stages.judged(self.folder, self.manifest)
        outputs.write(self.folder, self.manifest, report)
        return report.workloads[0]

    def retime(self, cell_id, seconds, **changes):
        retime(self.folder, cell_id, seconds, **changes)


def head_start(folder, *overrides, roles=None):
    """Leave a sweep's cells in this folder, or those with these roles, so that a real sweep need not start them."""
    lab = Lab(folder.parent / "head-start")
    lab.sweep(*overrides)
    for cell in lab.manifest.cells:
        if roles and cell.roles[0] not in roles:
            shutil.rmtree(lab.folder.cell(cell.id).path)
    for path in [*lab.folder.path.glob("report.*"), *lab.folder.path.glob("winner.yaml")]:
        path.unlink()  # the real sweep must write its own
    lab.folder.path.rename(folder)


def retime(folder, cell_id, seconds, **changes):
    """No test may rest on how fast a cell really was."""
    place = folder.cell(cell_id)
    result = place.read_result()
    steady = Speed([1000], [seconds], [[seconds * 0.999], [seconds], [seconds * 1.001]], 0)
    result.speed = replace(steady, **changes)
    if result.memory:  # a preview has none
        result.memory.allocated_gb = 1
    files.write(place.result, result)


def rows(workload, *overrides, role="candidate"):
    return [row for row in workload.cells if role in row.roles and set(overrides) <= set(row.overrides)]


def row(workload, *overrides, role="candidate"):
    (found,) = rows(workload, *overrides, role=role)
    return found
