"""Validate the launcher's settings, and translate them into sbatch options.

sbatch lets its SBATCH_* variables win over a script's #SBATCH lines. Here a setting wins, and they fill in the rest.
"""

import math
import os
import re
from typing import Any

from sweeper.config import DeviceKind, Launcher, LauncherKind, Settings
from sweeper.errors import BadInput
from sweeper.records import Cluster, Request, files
from sweeper.records.nodes import HEAD_VARIABLE

Options = dict[str, Any]  # as submitit takes them

GRACE_MIN = 2  # past timeout_s, so that the supervisor ends a hung cell and can say what it was doing
MEMORY_HEADROOM = 1.25
STRAGGLER_S = 60  # how long a cell's other nodes may run on after one has ended
FOLLOW_UP = {"cpus_per_task": 1, "mem": "2G", "use_srun": False}
FOLLOW_UP_MIN = range(5, 31)
# The options that sweeper sets or relies on, and so refuses in launcher.sbatch.
OWNED = ("array", "dependency", "error", "job-name", "ntasks", "ntasks-per-node", "nodes", "output", "requeue", "wait")
UNREADABLE = ("parsable", "quiet", "test-only", "wrap")  # with these, submitit cannot find its job
# What a follow-up job takes from launcher.sbatch: the rest could ask for GPUs or whole nodes.
ACCOUNTING = ("account", "clusters", "comment", "export", "licenses", "qos", "reservation", "wckey")
SLURM_ONLY = ("detach", "partition", "account", "qos", "constraint", "gres", "gpus_per_node", "setup", "sbatch")

GPU_OPTIONS = ("gres", "gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task")
ALTERNATIVES = (("mem", "mem_per_cpu", "mem_per_gpu"), ("cpus_per_task", "cpus_per_gpu"))  # sbatch takes one of each
# The options whose variable is not SBATCH_ and their own name.
VARIABLES = {
    "array": "ARRAY_INX",
    "bb": "BURST_BUFFER",
    "cpu_freq": "CPU_FREQ_REQ",
    "mem": "MEM_PER_NODE",
    "switches": "REQ_SWITCH",
    "time": "TIMELIMIT",
}


def validate(settings: Settings) -> None:
    launcher = settings.launcher
    if launcher.kind is LauncherKind.local:
        given = next((key for key in SLURM_ONLY if getattr(launcher, key)), None)
        if given:
            raise BadInput(f"launcher.{given} needs launcher=slurm.")
        if launcher.nodes > 1:
            raise BadInput("launcher.nodes needs launcher=slurm: the local launcher has only this machine.")
        return
    if launcher.gres and launcher.gpus_per_node:
        raise BadInput("Set launcher.gres or launcher.gpus_per_node, not both.")
    for key in launcher.sbatch:
        if key == "nodes":
            raise BadInput("launcher.sbatch cannot take 'nodes': set launcher.nodes.")
        if key.replace("_", "-") in UNREADABLE:
            raise BadInput(f"launcher.sbatch cannot take {key!r}: sweeper could not follow the jobs.")
        if not re.fullmatch(r"[a-z][a-z\d_-]*", key) or key.replace("_", "-") in OWNED:
            raise BadInput(f"launcher.sbatch cannot take {key!r}: use long option names, except {', '.join(OWNED)}.")
    # A line break would end the #SBATCH comment, and the rest would run as a command.
    for key, value in [*vars(launcher).items(), *launcher.sbatch.items()]:
        if isinstance(value, str) and not value.isprintable():
            raise BadInput(f"The launcher's {key} holds a line break or a control character: {value!r}")


def validate_nodes(requests: list[Request], launcher: Launcher) -> None:
    """Refuse a `launcher.nodes` that no cell would use, or over which a cell's processes cannot be spread evenly."""
    nodes = launcher.nodes
    if nodes == 1:
        return
    if requests[0].workload.command:
        raise BadInput(
            "launcher.nodes cannot be set with `tune`, whose cells run the command on one node. Tune it there with "
            "one node's processes, and start the real run on all nodes with `sweeper run`."
        )
    choices = [choice for request in requests for choice in (request.baseline, *request.candidates, *request.controls)]
    counts = {choice.setup.parallel.processes for choice in choices} - {1}
    if not counts:
        raise BadInput(
            f"launcher.nodes={nodes} spreads a cell's processes, and every cell has one. "
            f"Add parallel=ddp or another strategy, and parallel.processes={nodes} or a multiple of it."
        )
    uneven = sorted(count for count in counts if count % nodes)
    if uneven:
        raise BadInput(
            f"parallel.processes={uneven[0]} cannot be spread evenly over launcher.nodes={nodes}. "
            f"It counts the processes on all nodes, so it must be a multiple of {nodes}."
        )


def cluster(settings: Settings) -> Cluster | None:
    """Identify the compute nodes by what jobs request, since the login node's hardware may differ. None if local."""
    launcher = settings.launcher
    kind = settings.device
    if launcher.kind is LauncherKind.local:
        return None
    if kind is DeviceKind.auto:
        kind = DeviceKind.cpu if launcher.gpus_per_node == 0 else DeviceKind.cuda
    nodes = [setting(launcher, name) for name in ("partition", "constraint", "gres", "nodelist")]
    return Cluster(kind, files.digest(nodes, launcher.setup, clusters(launcher), launcher.nodes))


def setting(launcher: Launcher, name: str) -> Any:
    """An option's value: from launcher.sbatch, the launcher's own key of that name, or the environment."""
    return _others(launcher).get(name) or getattr(launcher, name, None) or os.environ.get(_variable(name))


def clusters(launcher: Launcher) -> str | None:
    """The clusters that may take the jobs, if not simply this one."""
    return setting(launcher, "clusters") or os.environ.get("SLURM_CLUSTERS")


def for_cells(settings: Settings, processes: int, host_gb: float = 0) -> Options:
    """sbatch options for cells. Settings are per process; a re-timing job's `host_gb` can raise the memory."""
    launcher = settings.launcher
    nodes = launcher.nodes if processes > 1 else 1
    per_node = processes // nodes
    mem_gb = launcher.mem_gb and max(launcher.mem_gb, MEMORY_HEADROOM * host_gb)
    others = {name: value for name, value in _others(launcher).items() if name not in GPU_OPTIONS}
    cpus = None if others.get("cpus_per_gpu") else others.get("cpus_per_task") or launcher.cpus * per_node
    options: Options = _common(launcher, others) | {
        "constraint": launcher.constraint,
        "nodes": nodes,
        "cpus_per_task": cpus,
        "mem": mem_gb and f"{math.ceil(mem_gb * 1024 * per_node)}M",
        "time": _time(launcher),
        "array_parallelism": launcher.parallelism,
        # srun inherits a job's --export=NONE, and since SLURM 22.05 may not inherit its --cpus-per-task.
        "srun_args": ["--export=ALL", *([f"--cpus-per-task={cpus}"] if cpus else [])],
    }
    for name, value in _gpus(settings, per_node, nodes).items():
        (options if name in ("gres", "gpus_per_node") else options["additional_parameters"])[name] = value
    if nodes > 1:
        options["setup"] = [*launcher.setup, f"export {HEAD_VARIABLE}=$SLURMD_NODENAME"]
        options["srun_args"] += [f"--wait={STRAGGLER_S}"]
    return options


def for_follow_up(launcher: Launcher) -> Options:
    """sbatch options for the small job after a detached stage. It keeps to the cells' time, which the site allows."""
    options = _common(launcher, {name: value for name, value in _others(launcher).items() if name in ACCOUNTING})
    time = _others(launcher).get("time") or _time(launcher)
    if isinstance(time, int):
        time = min(max(time, FOLLOW_UP_MIN[0]), FOLLOW_UP_MIN[-1])
    options["additional_parameters"]["exclusive"] = False
    if launcher.follow_up_partition:
        options["additional_parameters"]["constraint"] = False
    partition = launcher.follow_up_partition or setting(launcher, "partition")
    return options | FOLLOW_UP | {"time": time, "partition": partition}


def _users_variables() -> dict[str, str]:
    """The variables through which the user or the site directs sbatch, as opposed to those of an enclosing job."""
    pattern = r"SBATCH_(?!MEM_BIND)|SLURM_(CONF|JWT|CLUSTERS$)"
    return {name: value for name, value in os.environ.items() if re.match(pattern, name)}


def variables_to_hand_on() -> dict[str, str]:
    """The SBATCH_* variables with which a follow-up job submits. It does not inherit them all."""
    variables = {name: value for name, value in _users_variables().items() if name.startswith("SBATCH_")}
    if "SBATCH_EXPORT" in variables:  # it does inherit the values given there, which may be secrets
        variables["SBATCH_EXPORT"] = re.sub(r"=[^,]*", "", variables["SBATCH_EXPORT"])
    return variables


def variables_beside(options: Options) -> dict[str, str]:
    """The user's SBATCH_* variables that override none of these options."""
    given = {name for name, value in (options | options["additional_parameters"]).items() if value is not None}
    given.update(*(names for names in ALTERNATIVES if given.intersection(names)))
    given.update(OWNED, GPU_OPTIONS, ("ignore_pbs", "open_mode", "signal"))  # `_gpus` has read the variables for GPUs
    hidden = {*map(_variable, given), *(["SLURM_CLUSTERS"] if "clusters" in given else [])}
    return {name: value for name, value in _users_variables().items() if name not in hidden}


def _gpus(settings: Settings, per_node: int, nodes: int) -> Options:
    """The options that ask for GPUs, in the user's own terms, and raised to one GPU per process."""
    launcher = settings.launcher
    given = {"gres": launcher.gres, "gpus_per_node": launcher.gpus_per_node} | _others(launcher)
    given = {name: given[name] for name in GPU_OPTIONS if given.get(name) is not None}
    inherited = {name: value for name in GPU_OPTIONS if (value := os.environ.get(_variable(name)))}
    if any(map(_is_for_gpus, given.items())):
        inherited = {name: value for name, value in inherited.items() if not _is_for_gpus((name, value))}
    asked = inherited | given
    if not (given or any(map(_is_for_gpus, asked.items())) or settings.device is DeviceKind.cpu):
        asked["gres"] = ",".join([*inherited.values(), "gpu:1"])
    if nodes > 1 and "gpus" in asked:  # a total, which SLURM may spread unevenly
        asked["gpus_per_node"] = re.sub(r"\d+$", lambda count: str(int(count[0]) // nodes), str(asked.pop("gpus")))
    return {name: _raised(name, str(value), per_node) for name, value in asked.items() if value}


def _is_for_gpus(option: tuple[str, Any]) -> bool:
    """Whether an option asks for GPUs. A gres may name other resources only."""
    return option[0] != "gres" or "gpu" in str(option[1])


def _raised(name: str, value: str, least: int) -> str:
    """A request for GPUs, such as gpu:h100:1 or h100:1, with its count raised to `least`."""
    if least == 1:
        return value
    before_count = r"\b(gpu(?::(?!\d+(?:,|$))[^:,]+)?)(?::(\d+))?"
    if name == "gres":
        return re.sub(before_count, lambda found: f"{found[1]}:{max(least, int(found[2] or 1))}", value)
    return re.sub(r"\d+$", lambda count: str(max(least, int(count[0]))), value)


def _time(launcher: Launcher) -> int | str:
    return launcher.time_min or os.environ.get(_variable("time")) or math.ceil(launcher.timeout_s / 60) + GRACE_MIN


def _others(launcher: Launcher) -> Options:
    """launcher.sbatch in submitit's spelling, so that its options replace those of the same name."""
    return {name.replace("-", "_"): value for name, value in launcher.sbatch.items() if value is not None}


def _variable(option: str) -> str:
    name = option.replace("-", "_")
    return f"SBATCH_{VARIABLES.get(name, name.upper())}"


def _common(launcher: Launcher, others: Options) -> Options:
    return {
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "setup": launcher.setup,
        "ntasks_per_node": 1,
        "stderr_to_stdout": True,
        "wckey": None,  # submitit's own is refused where a site enforces them
        "signal_delay_s": 0,  # submitit's warning of the time limit would kill a worker before that limit
        # A preempted cell is retried by the driver, a bounded number of times. An option that is False is left out.
        "additional_parameters": {"no_requeue": True} | others,
    }
