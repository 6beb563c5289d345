"""File operations on any fsspec path.

They avoid fsspec's `mv`, `copy` and `rm`, which read a name such as `dims=[64,64]` as a glob.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

_PATIENCE_SECONDS = 120


class Files:
    """Changes files on one file system safely: a new file is written as `draft`, and renamed when it is complete."""

    def __init__(self, fs: Any, draft: str) -> None:
        self.fs, self._draft, self.is_local = fs, draft, isinstance(fs, LocalFileSystem)

    def size(self, path: str) -> int:
        """Return the file's size in bytes, or 0 if there is no such file."""
        self.fs.invalidate_cache(path)
        try:
            return int(self.fs.size(path))
        except FileNotFoundError:
            return 0

    def remove(self, path: str) -> None:
        if self.fs.exists(path):
            self.fs.rm_file(path)

    def move(self, source: str, target: str) -> None:
        """Move `source` over `target`. The source stays until the target is complete."""
        if self.is_local:
            os.replace(source, target)
            return
        try:
            self.fs.cp_file(source, target)
        except NotImplementedError:  # as over SFTP
            with self.fs.open(target, "wb") as file:
                self.copy(source, file)
        self.fs.rm_file(source)

    def copy(self, source: str, target: IO[bytes]) -> None:
        with self.fs.open(source, "rb") as file:
            shutil.copyfileobj(file, target)

    @contextmanager
    def replacing(self, path: str, like: str = "") -> Iterator[IO[bytes]]:
        """Open a file that replaces `path` unless the block fails. It gets the permissions of `like` or `path`."""
        self.remove(self._draft)  # a kill in 0.2.0 may have left it as a link to the rows
        try:
            with self.fs.open(self._draft, "wb") as file:
                if self.is_local:
                    with suppress(OSError):  # there is no such file yet, or the file system has no permissions
                        shutil.copymode(like or path, self._draft)
                yield file
                if self.is_local:  # some file systems report a lack of room only now
                    file.flush()
                    os.fsync(file.fileno())
            self.move(self._draft, path)
        finally:
            self.remove(self._draft)

    @contextmanager
    def appending(self, path: str) -> Iterator[IO[bytes]]:
        """Open `path` for appending. Where the file system cannot append, the file is written anew."""
        if self.can_append and self.fs.exists(path):
            with self.fs.open(path, "ab") as file:
                yield file
        else:
            with self.replacing(path) as file:
                if self.size(path):
                    self.copy(path, file)
                yield file

    @cached_property
    def can_append(self) -> bool:
        """Whether this file system can append to a file. Some stores refuse to, and some start the file over."""
        if self.is_local:
            return True
        try:
            for mode in ("wb", "ab"):
                with self.fs.open(self._draft, mode) as file:
                    file.write(b".")
            return self.size(self._draft) == 2
        except Exception:  # each file system has errors of its own
            return False
        finally:
            self.remove(self._draft)

    @contextmanager
    def locked(self, path: str) -> Iterator[None]:
        """Make processes take turns, where the file system has locks. One that is stuck is not waited for."""
        with ExitStack() as release:
            if sys.platform != "win32" and self.is_local:
                import fcntl

                with suppress(OSError):
                    file, deadline = release.enter_context(open(path, "ab")), time.time() + _PATIENCE_SECONDS
                    while time.time() < deadline:
                        with suppress(BlockingIOError):
                            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            release.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork would keep it past the close
                            break
                        time.sleep(0.01)
            yield
