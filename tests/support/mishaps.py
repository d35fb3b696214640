"""Patches that end their cell badly. Like a user's, they run inside the worker."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def raises(model):
    print("the token is", os.environ.get("MY_API_TOKEN"))
    raise ValueError("<script>document.title = 'taken'</script> [bold red]\x1b[2J")


def segfaults(model):
    ctypes.string_at(0)


def exits(model):
    print("leaving early", flush=True)
    os._exit(0)


def runs_out_of_cuda_memory(model):
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


def is_killed(model):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(model):
    """With a child that has left its process group. Hangs no more once the file `release` exists."""
    if Path("release").exists():
        model.released = True
        return
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
    Path("pids.part").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    Path("pids.part").rename("pids")
    time.sleep(900)


def is_preempted_once(model):
    model.survived = True
    if not Path("preempted").exists():
        Path("preempted").touch()
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(900)


def loses_its_supervisor(model):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(900)


def fills_the_disk(model):
    model.filled = True
    if not Path("release").exists():
        Path("disk/filler").write_bytes(bytes(50_000_000))


def fails_in_a_rematch(model):
    model.seen = True
    if multiprocessing.parent_process():
        runs_out_of_cuda_memory(model)
