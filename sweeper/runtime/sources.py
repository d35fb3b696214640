"""The user's code that a process has imported. A change to it makes a result stale."""

import sys
import sysconfig
from pathlib import Path

from sweeper import user_code
from sweeper.records import Job, files

GENERATED = ("torch", "triton", "_remote_module", "__triton", "cuda_utils")  # modules written to temporary folders


def named_code(job: Job) -> list[str]:
    workload = job.prepared.workload
    return [*job.cell.choice.setup.user_code, *filter(None, (workload.own_task, workload.optimizer._target_))]


def imported_sources(job: Job) -> dict[str, str]:
    """Digests of the imported files that belong to no installed library, or to a package that the job names."""
    libraries = [sysconfig.get_path(key) for key in ("stdlib", "platstdlib")] + [str(Path(__file__).parents[1])]
    packages = set(map(user_code.package_of, named_code(job))) - {"sweeper"}
    found = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(path, str) or name.startswith(GENERATED):
            continue
        installed = "-packages/" in path or any(path.startswith(f"{folder}/") for folder in libraries)
        if (user_code.package_of(name) in packages or not installed) and (digest := files.file_digest(Path(path))):
            found[str(Path(path).resolve())] = digest
    return found
