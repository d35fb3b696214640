"""Tune scripts/benchmark-job.py, and time it as written, under `sweeper run`, and with the mixin.

    scripts/benchmark-tune sft|dpo [--layers N] [--steps N] [--stages tune,run,plain,mixin] [OVERRIDE...]

Each stage keeps its figures in --dir, so they can be run one at a time, and an interrupted `tune` goes on where it
stopped. Speeds are compared on the same steps, less the first, which holds the start-up check and any compilation.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

SWEEPER = [sys.executable, "-m", "sweeper"]
NAMES = {"plain": "as written", "run": "sweeper run", "mixin": "with_winner"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("objective", choices=["sft", "dpo"])
parser.add_argument("overrides", nargs="*", help="for sweeper tune; any option of a setup makes it a grid")
parser.add_argument("--layers", default="36")
parser.add_argument("--steps", default="100", help="of the whole run")
parser.add_argument("--short", metavar="STEPS", help="stop the stages `plain` and `mixin` after so many steps")
parser.add_argument("--stages", default="tune,run,plain,mixin", help="empty: only print the figures so far")
parser.add_argument("--dir", type=Path, help="default: outputs/benchmark-tune-OBJECTIVE")
parser.add_argument("--tiny", action="store_true", help="a narrow model and short examples, for a CPU")
options = parser.parse_intermixed_args()
folder = options.dir or Path(f"outputs/benchmark-tune-{options.objective}")
job = [sys.executable, str(Path(__file__).with_name("benchmark-job.py")), options.objective]
job += ["--layers", options.layers, "--steps", options.steps, *["--tiny"] * options.tiny]


def run_stage(stage):
    record, sweep = folder / f"{stage}.json", folder / "sweep"
    timed, short = [*job, "--times", str(record)], ["--stop-after", options.short] if options.short else []
    command = {
        "tune": [*SWEEPER, "tune", f"hydra.sweep.dir={sweep}", *options.overrides, "--", *job],
        "run": [*SWEEPER, "run", str(sweep), "--", *timed],
        "plain": [*timed, *short],
        "mixin": [*timed, *short, "--mixin", str(sweep)],
    }[stage]
    record.write_text("{}")
    start = time.time()
    subprocess.run(command, check=True)
    record.write_text(json.dumps(read(stage) | {"wall_s": time.time() - start}))


def read(stage):
    record = folder / f"{stage}.json"
    return json.loads(record.read_text()) if record.exists() else {}


def print_figures():
    report = json.loads((folder / "sweep/report.json").read_text())["workloads"][0]
    estimate, cells = report["estimate"], {cell["id"]: cell for cell in report["cells"]}
    last_call_s = read("tune").get("wall_s", 0)
    print(f"\ntune: {last_call_s:.0f} s in its last call, {3600 * estimate['tuning_hours']:.0f} s of jobs")
    runs = {stage: found for stage in NAMES if "wall_s" in (found := read(stage))}
    for stage, found in runs.items():
        ends, side = found["ends"], "baseline" if stage == "plain" else "winner"
        step_s, expected_s = (ends[-1] - ends[0]) / (len(ends) - 1), estimate[f"{side}_step_s"] or float("nan")
        steps = f"{len(ends)} steps of {step_s:.3f} s (estimated {expected_s:.3f})"
        print(f"{NAMES[stage]}: {steps}, {found['wall_s']:.1f} s in all")
        if len(ends) == estimate["steps"] and (hours := estimate[f"{side}_hours"]):
            print(f"  the estimate, {3600 * hours:.1f} s, is off by {3600 * hours / found['wall_s'] - 1:+.1%}")
        if found["peak_gb"]:
            print(f"  peak {found['peak_gb']:.1f} GB; reported {cells[report[side]]['peak_memory_gb']} GB")
    for stage in runs.keys() - {"run"} if "run" in runs else ():
        ours, theirs = runs["run"]["ends"], runs[stage]["ends"]
        last = min(len(ours), len(theirs)) - 1
        speed = (theirs[last] - theirs[0]) / (ours[last] - ours[0])
        print(f"sweeper run against {NAMES[stage]}, on steps 2 to {last + 1}: {speed:.3f}x")


folder.mkdir(parents=True, exist_ok=True)
for name in filter(None, options.stages.split(",")):
    run_stage(name)
print_figures()
