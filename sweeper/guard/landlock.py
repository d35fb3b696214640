"""Denying a process all writes outside some paths, through Linux's Landlock."""

import os
import struct
from contextlib import suppress
from pathlib import Path

from sweeper.guard.system import call

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # system calls, numbered alike on all processors
ASK_VERSION = 1
PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38
OLDEST_VERSION = 2  # Linux 5.19. The first denies every rename between two folders, which compilers' caches need.

WRITE_FILE = 1 << 1
TRUNCATE = 1 << 14  # since version 3
CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # removing, making and moving entries of each kind

# Devices, the names of threads, and the shared memory of data loaders and NCCL.
ALWAYS_WRITABLE = (Path("/dev"), Path("/proc"))
STREAMS = (Path("/proc/self/fd/1"), Path("/proc/self/fd/2"))  # a shell opens its log again for `> /dev/stderr`


def enter(writable: list[Path]) -> None:
    version = call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
    if version < OLDEST_VERSION:
        raise OSError(f"Landlock has version {version}")
    of_files = WRITE_FILE | (TRUNCATE if version > OLDEST_VERSION else 0)
    of_folders = of_files | CHANGE_FOLDER
    ruleset = call("syscall", CREATE_RULESET, struct.pack("Q", of_folders), 8, 0)

    def allow(path: Path) -> None:
        descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
        rule = struct.pack("=Qi", of_folders if path.is_dir() else of_files, descriptor)
        call("syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
        os.close(descriptor)

    for path in (*writable, *ALWAYS_WRITABLE):
        allow(path)
    for path in STREAMS:
        with suppress(OSError):  # a pipe takes no rule, and needs none
            allow(path)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
