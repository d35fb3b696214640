"""The options and keys of Hydra's submitit launcher, mapped onto `launcher.*`.

The plugin itself is never run: locally it starts every cell at once on one GPU, and it cannot detach or run stages.
"""

from typing import Any

from hydra.core.config_store import ConfigStore

from sweeper.errors import BadInput, unknown

PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
SLURM = f"{PLUGIN}.SlurmLauncher"
LOCAL = f"{PLUGIN}.LocalLauncher"
BASIC = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"

# The plugin's key -> ours. sweeper's jobs have one task per node, and one process per GPU.
SHARED = {"cpus_per_task": "cpus", "gpus_per_node": "gpus_per_node", "mem_gb": "mem_gb", "nodes": "nodes"}
ON_SLURM = {
    **{key: key for key in ("partition", "qos", "constraint", "gres", "account", "setup")},
    **{key: f"sbatch.{key.replace('_', '-')}" for key in ("comment", "exclude", "mem_per_gpu", "mem_per_cpu")},
    "cpus_per_gpu": "cpus",
    "gpus_per_task": "gpus_per_node",
    "array_parallelism": "parallelism",
}
# The keys with no counterpart: the plugin's default, which is accepted, and why no other value can be.
FIXED: dict[str, tuple[Any, str]] = {
    "submitit_folder": ("${hydra.sweep.dir}/.submitit/%j", "submitit's files go to jobs/ in the output folder"),
    "name": ("${hydra.job.name}", "a sweep finds its jobs by the name that it gives them; set hydra.launcher.comment"),
    "tasks_per_node": (1, "a cell starts its own processes; set parallel.processes"),
}
FIXED_ON_SLURM: dict[str, tuple[Any, str]] = {
    "signal_delay_s": (120, "a cell saves no checkpoint before its time limit"),
    "max_num_timeout": (0, "a cell that timed out runs again with `sweeper resume DIR --failed`"),
}


def register() -> None:
    """Make both options known to Hydra, in place of the plugin's. A key is null until the user sets it."""
    shared = dict.fromkeys(("timeout_min", *SHARED)) | {"stderr_to_stdout": True} | _defaults(FIXED)
    slurm: dict[str, Any] = dict.fromkeys(ON_SLURM) | {"additional_parameters": {}} | _defaults(FIXED_ON_SLURM)
    store = ConfigStore.instance().store
    store("submitit_local", {"_target_": LOCAL} | shared, "hydra/launcher", provider="sweeper")
    store("submitit_slurm", {"_target_": SLURM} | shared | slurm, "hydra/launcher", provider="sweeper")


def require_mappable(node: dict[str, Any]) -> None:
    """Refuse another launcher, and any key of the unresolved `hydra.launcher` that nothing of ours stands for."""
    target = node.get("_target_")
    if target not in (BASIC, LOCAL, SLURM):
        raise BadInput(
            f"sweeper cannot use the launcher {target}. hydra/launcher can be submitit_slurm or submitit_local."
        )
    fixed = FIXED | FIXED_ON_SLURM
    valid = ["timeout_min", *SHARED, *([*ON_SLURM, "additional_parameters"] if target == SLURM else [])]
    for key, value in node.items():
        if key == "_target_" or value is None:
            continue
        if target == BASIC:
            raise needs_plugin(key)
        if key in fixed and value != fixed[key][0]:
            raise BadInput(f"hydra.launcher.{key} cannot be set: {fixed[key][1]}.")
        if key not in (*valid, *fixed, "stderr_to_stdout"):  # a cell's two streams always share its log
            raise unknown("key", f"hydra.launcher.{key}", [f"hydra.launcher.{name}" for name in valid])


def needs_plugin(key: str) -> BadInput:
    return BadInput(f"hydra.launcher.{key} needs hydra/launcher=submitit_slurm or submitit_local.")


def translate(node: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """For each key that is set: its name, our key and our value."""
    given = {key: value for key, value in node.items() if value is not None}
    is_local = given.get("_target_") == LOCAL
    found: list[tuple[str, str, Any]] = []
    minutes = given.get("timeout_min")
    if minutes is not None:
        if not isinstance(minutes, int) or minutes < 1:
            raise BadInput(f"hydra.launcher.timeout_min must be a whole number above 0, not {minutes!r}.")
        found += [("timeout_min", "launcher.timeout_s", 60 * minutes)]
        found += [] if is_local else [("timeout_min", "launcher.time_min", minutes)]
    if is_local and (gpus := given.pop("gpus_per_node", None)) is not None:
        if gpus not in (0, 1):
            raise BadInput("hydra.launcher.gpus_per_node can be 0 or 1 here: each of parallel.processes gets one GPU.")
        found.append(("gpus_per_node", "device", "cuda" if gpus else "cpu"))
    found += [(key, f"launcher.{ours}", given[key]) for key, ours in (SHARED | ON_SLURM).items() if key in given]
    others = given.get("additional_parameters", {})
    if not isinstance(others, dict):
        raise BadInput("hydra.launcher.additional_parameters must be a mapping, such as {mail-type:END}.")
    found += [
        ("additional_parameters", f"launcher.sbatch.{key.replace('_', '-')}", value) for key, value in others.items()
    ]

    first: dict[str, tuple[str, Any]] = {}
    for key, ours, value in found:
        other = first.setdefault(ours, (key, value))
        if other[1] != value:
            raise BadInput(f"hydra.launcher.{other[0]} and hydra.launcher.{key} both set {ours}. Give only one.")
    return found


def _defaults(fixed: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    return {key: default for key, (default, _) in fixed.items()}
