"""Giving a process a private, writable view of all files, in a mount namespace of its own.

An unprivileged process may lay an overlay only over a folder that has no mount beneath it. So the folders that lead
to mounts are made anew under a new root, and each of their other subfolders gets an overlay.
"""

import os
import re
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

from sweeper.guard.system import call

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MOUNT_SETATTR = 442
AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 1

KERNELS_OWN = (Path("/dev"), Path("/proc"), Path("/sys"))
SHARED_MEMORY = Path("/dev/shm")


def enter(scratch: Path, writable: list[Path], cwd: Path, command: list[str]) -> None:
    """From here on, changes go to `scratch`, except those to the `writable` paths."""
    mounts = _mounts()
    if any(cwd in point.parents for point in mounts):
        raise OSError("the working folder has a mount beneath it, so its files could not be changed")
    if _unshare() and (cwd.stat().st_uid, cwd.stat().st_gid) != (os.getuid(), os.getgid()):
        raise OSError("the working folder belongs to another user or group, so its files could not be copied")
    call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)

    named = [cwd / word.rpartition("=")[2] for word in command]
    view = _View(Path(tempfile.mkdtemp(dir=scratch)), mounts, [cwd, Path.home(), Path("/var/tmp"), *named])
    view.add(Path("/"))
    view.require_writable(cwd)
    view.add_shared_memory()
    for socket in _sockets():  # an overlay shows its name, but nobody listens there
        with suppress(OSError):
            view.bind(socket)
    for path in (*writable, scratch):
        view.bind(path)
    os.chroot(view.root)
    os.chdir(cwd)


class _View:
    """The tree that becomes the process's root."""

    def __init__(self, store: Path, mounts: dict[Path, bool], expected: list[Path]) -> None:
        """`mounts` says of each whether it can be written. `expected` are paths that the command may well write."""
        self.store = store
        self.root = store / "root"
        self.mounts = mounts
        self.above_mounts = {folder for point in mounts for folder in point.parents}
        self.expected = [Path(os.path.realpath(path)) for path in expected]

    def add(self, path: Path) -> None:
        place = self._place_of(path)
        if path.is_symlink():
            place.symlink_to(path.readlink())
            return
        if not path.is_dir():
            place.touch()
            self.bind(path, read_only=True)
            return
        place.mkdir()
        if path in KERNELS_OWN:
            self.bind(path)
        elif path in self.above_mounts and os.access(path, os.R_OK):
            for child in path.iterdir():
                with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is another user's
                    self.add(child)
        elif not (self.mounts.get(path, True) and self._overlay(path, self.store)):
            self.bind(path, read_only=True)

    def add_shared_memory(self) -> None:
        """Overlay /dev/shm. Its changes stay in memory, where data loaders and NCCL expect them."""
        store = self.store / "memory"
        store.mkdir()
        call("mount", "tmpfs", store, "tmpfs", 0, None)
        if SHARED_MEMORY.is_dir() and not self._overlay(SHARED_MEMORY, store):
            raise OSError("shared memory takes no overlay")

    def bind(self, path: Path, read_only: bool = False) -> None:
        """Show the path itself."""
        place = self._place_of(path)
        call("mount", path, place, None, MS_BIND | MS_REC, None)
        if read_only:
            attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
            call("syscall", MOUNT_SETATTR, AT_FDCWD, place, AT_RECURSIVE, attributes, len(attributes))

    def require_writable(self, folder: Path) -> None:
        tempfile.TemporaryFile(dir=self._place_of(folder)).close()

    def _overlay(self, folder: Path, store: Path) -> bool:
        """Returns whether the folder's file system took one."""
        layers = Path(tempfile.mkdtemp(dir=store))
        upper = layers / "upper"
        work = layers / "work"
        upper.mkdir()
        work.mkdir()
        # The kernel cannot copy up another user's folder, such as /home on the way to one's own.
        for path in self.expected:
            nearest = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112 - for any word
            if nearest.is_relative_to(folder):
                (upper / nearest.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        paths = {"lowerdir": folder, "upperdir": upper, "workdir": work}
        options = [f"{key}={_escaped(path)}" for key, path in paths.items()]
        try:
            call("mount", "overlay", self._place_of(folder), "overlay", 0, ",".join([*options, "userxattr"]))
        except OSError:
            return False
        return True

    def _place_of(self, path: Path) -> Path:
        return self.root / path.relative_to("/")


def _unshare() -> bool:
    """Enter a new mount namespace. Returns whether that took a user namespace, which knows only our own ids."""
    with suppress(PermissionError):
        call("unshare", CLONE_NEWNS)
        return False
    user = os.getuid()
    group = os.getgid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _mounts() -> dict[Path, bool]:
    """Each mount point, and whether it can be written."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point, options = line.split()[4:6]
        unescaped = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point)
        found[Path(os.fsdecode(unescaped))] = options.startswith(b"rw")
    return found


def _sockets() -> set[Path]:
    """The paths at which local services listen, such as those of SLURM's munge and of user names."""
    paths = re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())
    return {Path(os.path.realpath(os.fsdecode(path))) for path in paths}


def _escaped(path: Path) -> str:
    return re.sub(r"[\\,:]", r"\\\g<0>", str(path))
