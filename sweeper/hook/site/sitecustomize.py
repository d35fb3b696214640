"""Python imports this as it starts. It runs the `sitecustomize` that it hides, if any, and then sweeper's hook."""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _load(spec: "ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _note_old_python() -> None:
    notes = json.loads(os.environ.get("SWEEPER_HOOK", "{}")).get("notes")
    if notes and Path(notes).is_dir():
        Path(notes, "old-python").write_text(f"{sys.executable} is Python {sys.version.split()[0]}")


try:
    _load(PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if Path(entry).resolve() != HERE]))
finally:
    if sys.version_info >= (3, 11):  # noqa: UP036 - a shell script may also start the system's older Python
        if "sweeper" not in sys.modules:  # by its path, since the command's environment may lack it or have another
            _load(spec_from_file_location("sweeper", HERE.parents[1] / "__init__.py"))
        from sweeper.hook import startup

        startup.install()
    else:
        _note_old_python()
