"""Timing steps, detecting CPU contention, and offloading a cell between its turns."""

import os
import subprocess
import time

import pytest
from probes import example

from sweeper.cell.timing import CpuContention, RetimedCell, Stopwatch
from sweeper.config import Timing
from sweeper.loops.task.build import build
from sweeper.records.manifest import Job


def test_waiting_for_a_core_counts_as_cpu_contention_and_sleeping_does_not():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    other = subprocess.Popen(["sh", "-c", "while :; do :; done"])  # it inherits the one core
    try:
        contention, end = CpuContention(), time.monotonic() + 1
        while time.monotonic() < end:
            pass
        assert contention.seen()
        contention = CpuContention()
        time.sleep(1)
        assert not contention.seen()
    finally:
        os.sched_setaffinity(0, cores)
        other.kill()
        other.wait()


def test_an_offloaded_cell_holds_no_weights_and_trains_as_if_it_had_stayed(lab):
    study = lab.plan("model=qwen3", "adapter=full", "optimizer.lr=0.01")  # with tied weights
    job, steps = Job(study.find("baseline"), study.prepared, "", ""), lab.folder.read_steps(study.prepared.id).timed
    stays, offloaded = (RetimedCell(lambda: build(job), steps, offload) for offload in (False, True))
    for cell in (stays, offloaded) * 3:
        cell.take_turn(range(1))
    losses = [[metrics.loss.item() for metrics in cell.stopwatch.metrics] for cell in (stays, offloaded)]
    assert losses[0] == losses[1]
    assert len(set(losses[0])) == 4
    assert not any(weight.untyped_storage().nbytes() for weight in offloaded.stopwatch.loop.weights.values())


def test_tokens_per_second_agree_with_a_stopwatch(lab):
    training, _ = lab.build("budget=1000")
    steps = [[example(60), example(50)], [example(90)]]
    model = training.applied.model
    entries, updates = [], []
    model.register_forward_pre_hook(lambda *_: entries.append(time.perf_counter()) or time.sleep(0.1))
    training.optimizers[0].register_step_post_hook(lambda *_: updates.append(time.perf_counter()))

    speed = Stopwatch(training).measure(steps, Timing(passes=3, seconds=0), announce=lambda phase: None)

    # Two stopwatches that bracket the timed steps, however busy the machine. The first two steps are the warm-up.
    inside, around = sum(updates[2:]) - sum(entries[2:]), time.perf_counter() - updates[1]
    assert len(entries) == len(updates) == 8
    assert 3 * 200 / around < speed.tokens_per_s < 3 * 200 / inside
    assert speed.padding == pytest.approx(10 / 210)
