"""A private view of the file system, for a machine that allows no overlay.

A folder mirrors the root, and holds all that the cell has written. A marker beside an entry's place in it hides the
original. All state is on disk, so the cell's processes share one view.
"""

import errno
import os
import posix
import stat
from contextlib import suppress
from dataclasses import dataclass
from os.path import basename, dirname, join

HIDDEN = ".hidden-by-sweeper."  # starts a marker's name
KERNELS_OWN = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"
MOST_LINKS = 40
COPY_BYTES = 2**24


@dataclass
class Entry:
    """Where a path leads, once its links are followed."""

    path: str  # as the command knows it
    original: str | None  # the user's own file or folder, unless there is none, or the cell has deleted it
    private: str  # where the cell's own is, or would be

    @property
    def current(self) -> str:
        """The one that the command sees. For a folder that has both, the original, which native code knows too."""
        if self.original and (not exists(self.private) or is_folder(self.original)):
            return self.original
        return self.private

    @property
    def marker(self) -> str:
        return join(dirname(self.private), HIDDEN + basename(self.private))


class Union:
    def __init__(self, changes: str, writable: list[str]) -> None:
        self.changes = changes
        self.writable = tuple(f"{path}/" for path in writable)

    def find(self, path: str, follow: bool = True) -> Entry:
        """`path` is absolute. With `follow`, a link at its end is followed too."""
        trail = [Entry("/", "/", self.changes)]
        names = self.logical(path).split("/")[::-1]
        links = 0
        while names:
            name = names.pop()
            if name == "..":
                trail = trail[:-1] or trail
            if name in ("", ".", ".."):
                continue
            entry = self._child(trail[-1], name)
            if f"/{name}" == entry.path in KERNELS_OWN and names[-1:] != [basename(SHARED_MEMORY)]:
                rest = "/".join([entry.path, *reversed(names)])  # whose links only the kernel can follow
                return Entry(rest, None, rest)
            if not ((follow or names) and stat.S_ISLNK(_mode(entry.current))):
                trail.append(entry)
                continue
            links += 1
            if links > MOST_LINKS:
                raise error(errno.ELOOP, path)
            target = posix.readlink(entry.current)
            trail = trail[:1] if target.startswith("/") else trail
            names += self.logical(target).split("/")[::-1]
        return trail[-1]

    def logical(self, path: str) -> str:
        """The name by which the command knows a path, which may be a private one that it got from the kernel."""
        if path == self.changes or path.startswith(f"{self.changes}/"):
            return path.removeprefix(self.changes) or "/"
        return path

    def names_in(self, folder: Entry) -> list[str]:
        if not (is_folder(folder.private) and folder.original):
            return [name for name in posix.listdir(folder.current) if not name.startswith(HIDDEN)]
        own = set(posix.listdir(folder.private))
        kept = [name for name in posix.listdir(folder.original) if name not in own and HIDDEN + name not in own]
        return kept + [name for name in own if not name.startswith(HIDDEN)]

    def to_create(self, entry: Entry) -> str:
        """Where to make the entry. If it exists, or its folder does not, a path at which the attempt fails so."""
        if exists(entry.current) or entry.private == entry.path:
            return entry.current
        if not is_folder(self.find(dirname(entry.path)).current):
            raise error(errno.ENOENT, entry.path)
        _make_folders(dirname(entry.private))
        return entry.private

    def to_change(self, entry: Entry, with_content: bool = True) -> str:
        """The cell's own copy of the entry, which is made now if need be."""
        if not entry.original:
            return self.to_create(entry)
        if exists(entry.private):
            return entry.private
        mode = _mode(entry.original)
        _make_folders(dirname(entry.private))
        if stat.S_ISDIR(mode):
            _make_folders(entry.private)
        elif stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(entry.original), entry.private)
        elif stat.S_ISREG(mode):
            _copy(entry.original, entry.private, with_content)
        else:  # a pipe or a device, which a write does not change
            return entry.original
        return entry.private

    def remove_file(self, entry: Entry) -> None:
        if is_folder(entry.current):
            raise error(errno.EISDIR, entry.path)
        self._hide(entry)
        if exists(entry.private) or not entry.original:
            posix.unlink(entry.private)

    def remove_folder(self, entry: Entry) -> None:
        if self.names_in(entry):
            raise error(errno.ENOTEMPTY, entry.path)
        self._hide(entry)
        if exists(entry.private):
            for marker in posix.listdir(entry.private):
                posix.unlink(join(entry.private, marker))
            posix.rmdir(entry.private)

    def rename(self, source: Entry, target: Entry) -> None:
        posix.lstat(source.current)
        if source.path == target.path:
            return
        if is_folder(source.current) and is_folder(target.current):
            self.remove_folder(target)
            target = self.find(target.path, follow=False)
        elif exists(target.current) and is_folder(source.current) != is_folder(target.current):
            raise error(errno.EISDIR if is_folder(target.current) else errno.ENOTDIR, target.path)
        self._copy_tree(source)
        if target.original:
            _make_folders(dirname(target.private))
        posix.rename(source.private, target.private if target.original else self.to_create(target))
        self._hide(source)
        self._hide(target)

    def _child(self, folder: Entry, name: str) -> Entry:
        path = join(folder.path, name)
        if f"{path}/".startswith(self.writable):
            return Entry(path, None, path)
        entry = Entry(path, path, self.changes + path)
        if not (folder.original and exists(path)) or exists(entry.marker):
            entry.original = None
        return entry

    def _hide(self, entry: Entry) -> None:
        if entry.original:
            _make_folders(dirname(entry.private))
            posix.close(posix.open(entry.marker, os.O_WRONLY | os.O_CREAT, 0o600))

    def _copy_tree(self, entry: Entry) -> None:
        self.to_change(entry)
        if entry.original and is_folder(entry.original):
            for name in self.names_in(entry):
                self._copy_tree(self._child(entry, name))


def exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path))


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _make_folders(path: str) -> None:
    if not is_folder(path):
        _make_folders(dirname(path))
        with suppress(FileExistsError):  # another rank was first
            posix.mkdir(path)


def _copy(source: str, target: str, with_content: bool) -> None:
    """The copy appears whole or not at all, since another rank may be making the same."""
    facts = posix.stat(source)
    draft = join(dirname(target), f"{HIDDEN}{os.urandom(8).hex()}")
    writer = posix.open(draft, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(facts.st_mode))
    if with_content:
        reader = posix.open(source, os.O_RDONLY)
        while posix.sendfile(writer, reader, None, COPY_BYTES):
            pass
        posix.close(reader)
    posix.close(writer)
    posix.utime(draft, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    with suppress(FileExistsError):
        posix.link(draft, target)
    posix.unlink(draft)
