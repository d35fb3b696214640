"""Importing what the user names, and noting which of their files ran."""

import pkgutil
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sweeper.errors import BadInput, summary
from sweeper.records.files import file_digest

WHERE = "It must be installed, on PYTHONPATH, or under the folder that the sweep is started in."


def resolve(name: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which can raise anything
        hint = f"\n{WHERE}" if isinstance(error, ModuleNotFoundError) else ""
        raise BadInput(f"'{name}' cannot be imported: {summary(error)}{hint}") from error
    if not callable(found):
        raise BadInput(f"'{name}' is not a function. Name one as package.module.function.")
    return found


def require_package(name: str) -> None:
    """As much of `resolve` as can be done without running the code, which may need a GPU."""
    if not (_package(name).isidentifier() and find_spec(_package(name))):
        raise BadInput(f"'{name}' cannot be imported: there is no module '{_package(name)}'.\n{WHERE}")


def sources(named: list[str]) -> dict[str, str]:
    """Digests of the imported files that no library version vouches for, and of the packages `named`."""
    libraries = [sysconfig.get_path(key) for key in ("stdlib", "platstdlib")] + [str(Path(__file__).parents[1])]
    packages = set(map(_package, named)) - {"sweeper"}
    found = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(path, str) or _is_generated(name):
            continue
        installed = "-packages/" in path or any(path.startswith(f"{folder}/") for folder in libraries)
        if (_package(name) in packages or not installed) and (digest := file_digest(Path(path))):
            found[str(Path(path).resolve())] = digest
    return found


def _package(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]


def _is_generated(module: str) -> bool:
    """torch and Triton write modules into temporary folders."""
    return module.startswith(("torch", "triton", "_remote_module", "__triton", "cuda_utils"))
