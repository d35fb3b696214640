"""The paths that a cell may really write: the caches of models, data sets and compilers, and those the user names."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """sweeper's own."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sweeper")


def writable_paths(named: list[str], cwd: Path) -> list[Path]:
    """They all exist afterwards, since the kernel can allow only what does."""
    found = []
    for cache in _caches():
        path = (cwd / cache.expanduser()).resolve()
        if not any(each.is_relative_to(path) for each in (cwd, Path.home().resolve())):  # or it would guard nothing
            with suppress(OSError):  # one that cannot be made is private to the cell, like any other folder
                path.mkdir(parents=True, exist_ok=True)
                found.append(path)
    for name in named:
        path = (cwd / Path(name).expanduser()).resolve()
        if not path.exists():
            path.mkdir(parents=True)
        found.append(path)
    return found


def _caches() -> list[Path]:
    def folder(variables: str, default: Path) -> Path:
        return Path(next(filter(None, map(os.environ.get, variables.split())), default))

    cache = cache_folder().parent
    hugging_face = folder("HF_HOME", cache / "huggingface")
    return [
        folder("HF_HUB_CACHE HUGGINGFACE_HUB_CACHE", hugging_face / "hub"),
        folder("HF_DATASETS_CACHE", hugging_face / "datasets"),
        folder("HF_MODULES_CACHE", hugging_face / "modules"),
        folder("HF_XET_CACHE", hugging_face / "xet"),
        folder("MODELSCOPE_CACHE", cache / "modelscope"),
        folder("TORCH_HOME", cache / "torch") / "hub",
        folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        folder("TORCHINDUCTOR_CACHE_DIR", cache / "sweeper/inductor"),
        folder("TRITON_CACHE_DIR", cache / "sweeper/triton"),
        folder("CUDA_CACHE_PATH", Path.home() / ".nv/ComputeCache"),
    ]
