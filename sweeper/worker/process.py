"""Starting and ending a worker without waste."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from sweeper.records.config.setup import Setup
from sweeper.setups import determinism, kernels


def before_torch(setup: Setup) -> None:
    """The part of a setup that is too late once torch and transformers are loaded."""
    kernels.hide_unchosen(setup.kernels)
    if setup.deterministic:
        determinism.before_torch()


@contextmanager
def quick_imports() -> Iterator[None]:
    """The collector would walk torch's million long-lived objects again and again, and later inside timings."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def leave() -> NoReturn:
    """Skip the interpreter's teardown, which takes a second and can hang on a user's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def share_caches() -> None:
    """Keep compiled and tuned kernels where every cell finds them. torch's own place is one node's /tmp."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sweeper")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / "triton"))
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")


def enter(cwd: str) -> None:
    """Where the sweep was started: the user's relative paths and modules are there, wherever it is resumed from."""
    sys.path.insert(0, cwd)
    if Path(cwd).is_dir():
        os.chdir(cwd)
