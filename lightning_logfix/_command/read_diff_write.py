"""Reads a user's file with its own encoding and line ends, shows an edit of it as a patch, and writes it safely."""

import difflib
import io
import os
import shutil
import tempfile
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path

from lightning_logfix._command.subprocess_protocol import digest
from lightning_logfix._types.edits import Edit
from lightning_logfix._user_code.calls import SourceFile
from lightning_logfix._user_code.editing import edited, replacements
from lightning_logfix._user_code.user_or_library import is_installed


class CannotEdit(Exception):
    """Says why a fix is left out."""


class UserFile:
    """A file as the script has imported it. Raises `CannotEdit` if it is a library's, or has changed since."""

    def __init__(self, path: str, digests: Mapping[str, str]) -> None:
        self.path, self.name = Path(os.path.realpath(path)), os.path.relpath(os.path.realpath(path))
        if is_installed(path):
            raise CannotEdit(f"{self.name} is an installed library's")
        try:
            self._stat, self.original = self.path.stat(), self.path.read_bytes()
        except OSError as error:
            raise CannotEdit(f"{self.name} cannot be read: {error.strerror}") from None
        if digests.get(str(self.path)) != digest(self.original):
            raise CannotEdit(f"{self.name} has changed since the script imported it")
        self._content, self._encoding = self.original, tokenize.detect_encoding(io.BytesIO(self.original).readline)[0]
        self.source = SourceFile(path, io.StringIO(self.original.decode(self._encoding), newline="").readlines())

    def with_edits(self, edits: Iterable[Edit]) -> bytes:
        return edited(self.source, replacements(self.source, edits)).encode(self._encoding, "backslashreplace")

    def patch(self, content: bytes) -> bytes:
        """Return the change to this content as a patch for `git apply`, from the working directory."""
        name = os.fsencode(self.name.replace(os.sep, "/")) + b"\t" * (" " in self.name)
        old, new = (io.BytesIO(text).readlines() for text in (self.original, content))
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    def write(self, content: bytes) -> None:
        """Replace the file at once, unless someone else has changed it. The original content gets its old time back."""
        if content == self._content:
            return
        try:
            if self.path.read_bytes() != self._content:
                raise CannotEdit(f"{self.name} has changed meanwhile")
            if not os.access(self.path, os.W_OK):
                raise CannotEdit(f"{self.name} is read-only")
            self._replace(content)
        except OSError as error:
            raise CannotEdit(f"{self.name} cannot be written: {error.strerror}") from None
        self._content = content

    def _replace(self, content: bytes) -> None:
        handle, draft = tempfile.mkstemp(prefix=f".{self.path.name}.", dir=self.path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(handle)
            shutil.copymode(self.path, draft)
            if content == self.original:
                os.utime(draft, ns=(self._stat.st_atime_ns, self._stat.st_mtime_ns))
            os.replace(draft, self.path)
        finally:
            Path(draft).unlink(missing_ok=True)
