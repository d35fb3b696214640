"""Sending Python's own file operations to a `Union`, so that they change no file of the user's."""

import builtins
import errno
import io
import os
import posix
import shutil
import stat
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, Self

from sweeper.guard.union import Entry, Union, exists

Function = Callable[..., Any]
Choose = Callable[[Entry], str]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


def install(changes: str, *writable: str) -> dict[str, Callable[[Any], None]]:
    """Redirect this process. Returns, by module, what to do once that has been imported."""
    redirection = _Redirection(Union(changes, list(writable)))
    for name, function in redirection.functions().items():
        own = getattr(posix, name)
        replacement = wraps(own)(partial(function))  # unlike a function, a built-in does not bind in a class
        setattr(os, name, replacement)
        for able in ABILITIES:
            if own in able:
                able.add(replacement)
    builtins.open = io.open = wraps(io.open)(partial(_open, io.open))
    return redirection.libraries()


def copy_where_rename_fails() -> None:
    """An unprivileged overlay renames no folder of the user's, and two overlays count as two file systems."""

    def rename(own: Function, src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            own(src, dst, **descriptors)
            return
        except OSError as error:
            if error.errno != errno.EXDEV or any(descriptors.values()):
                raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.lexists(dst):
                os.rmdir(dst)
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
            return
        if os.path.lexists(dst):
            os.unlink(dst)
        shutil.copy2(src, dst, follow_symlinks=False)
        os.unlink(src)

    os.rename = wraps(os.rename)(partial(rename, os.rename))
    os.replace = wraps(os.replace)(partial(rename, os.replace))


def _open(own: Function, /, file: Any, *args: Any, **keywords: Any) -> Any:
    """Open a file through `os.open`, so that it keeps the name that it was given."""
    if not (isinstance(file, int) or args[6:] or keywords.get("opener")):
        keywords["opener"] = partial(os.open, mode=0o666)
    return own(file, *args, **keywords)


class _Redirection:
    def __init__(self, union: Union) -> None:
        self.union = union

    def functions(self) -> dict[str, Function]:
        """The replacements of the functions of `os`, by name."""
        union = self.union
        found: dict[str, Function] = {}
        for names, choose, follow in (
            ("stat access chdir statvfs getxattr listxattr", _current, True),
            ("lstat readlink", _current, False),
            ("chmod chown utime truncate setxattr removexattr", self._existing_copy, True),
            ("lchown", self._existing_copy, False),
            ("mkdir mkfifo mknod", union.to_create, False),
        ):
            found |= {name: partial(self.on_path, getattr(posix, name), choose, follow) for name in names.split()}
        found |= dict.fromkeys(("unlink", "remove"), self.unlink)
        found |= dict.fromkeys(("rename", "replace"), self.rename)
        others = ("open", "rmdir", "link", "symlink", "listdir", "scandir", "getcwd")
        return found | {name: getattr(self, name) for name in others}

    def libraries(self) -> dict[str, Callable[[Any], None]]:
        """The native readers and writers of weights and of data sets, which nearly every script reaches."""
        to_overwrite = partial(self.union.to_change, with_content=False)

        def on_safetensors(module: Any) -> None:
            serialize_file = module.serialize_file

            def write(tensors: Any, filename: Any, *args: Any, **keywords: Any) -> Any:
                return serialize_file(tensors, to_overwrite(self.find(filename)), *args, **keywords)

            module.serialize_file = write
            module.safe_open = partial(self.on_path, module.safe_open, _current, True)

        def on_torch(module: Any) -> None:
            writer = module._open_zipfile_writer_file
            own_init = writer.__init__
            writer.__init__ = lambda each, name: own_init(each, to_overwrite(self.find(name)))

        def on_arrow(module: Any) -> None:
            module.memory_map = partial(self.on_path, module.memory_map, _current, True)

        return {"safetensors": on_safetensors, "torch.serialization": on_torch, "pyarrow": on_arrow}

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        if isinstance(path, int):
            return self.union.find(posix.readlink(f"/proc/self/fd/{path}"), follow)
        name = os.fsdecode(path)
        if not name:
            return Entry("", None, "")
        if not name.startswith("/"):
            start = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
            name = f"{start}/{name}"
        return self.union.find(name, follow)

    def on_path(self, own: Function, choose: Choose, follow: bool, /, *args: Any, **keywords: Any) -> Any:
        """Call a function on the path that `choose` puts in place of its first argument."""
        path = args[0] if args else keywords.pop("filename" if "filename" in keywords else "path")
        if isinstance(path, int):
            return own(path, *args[1:], **keywords)
        entry = self.find(path, keywords.pop("dir_fd", None), follow and keywords.get("follow_symlinks", True))
        try:
            return own(choose(entry), *args[1:], **keywords)
        except OSError as error:
            error.filename = error.filename and os.fspath(path)
            raise

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        choose: Choose = _current
        if flags & os.O_EXCL and flags & os.O_CREAT:
            choose = self.union.to_create
        elif flags & WRITING:
            choose = partial(self.union.to_change, with_content=not flags & os.O_TRUNC)
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        return self.on_path(posix.open, choose, follow, path, flags, mode, dir_fd=dir_fd)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.union.remove_file(self.find(path, dir_fd, follow=False))

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.union.remove_folder(self.find(path, dir_fd, follow=False))

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self.union.rename(self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: Any
    ) -> None:
        source = self._existing_copy(self.find(src, src_dir_fd))
        posix.link(source, self.union.to_create(self.find(dst, dst_dir_fd, follow=False)))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self.union.to_create(self.find(dst, dir_fd, follow=False)))

    def listdir(self, path: Any = None) -> list[Any]:
        names = self.union.names_in(self.find("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self.find(path)
        if folder.private == folder.path or (folder.original and not exists(folder.private)):
            return posix.scandir(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return _Listing([_DirEntry(name, prefix, folder.path) for name in self.listdir(path)])

    def getcwd(self) -> str:
        return self.union.logical(posix.getcwd())

    def _existing_copy(self, entry: Entry) -> str:
        return self.union.to_change(entry) if entry.original else entry.private


def _current(entry: Entry) -> str:
    return entry.current


class _DirEntry:
    """Stands for `os.DirEntry`, which only the C library can make."""

    def __init__(self, name: Any, prefix: Any, folder: str) -> None:
        self.name = name
        self.path = os.path.join(prefix, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, has_kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return has_kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class _Listing(Iterator[_DirEntry]):
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
