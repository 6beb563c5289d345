"""Turns the state into plain data with a version and a checksum, and back."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from lightning_logfix._checkpoint import v1, v2
from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._types.errors_and_warnings import LogFixError

VERSION = 3
_WAY_OUT = "To resume without it, delete checkpoint['callbacks']['LogFix']; the weights are not affected."


class Encoder:
    """Encodes one callback's state at each save, reusing the history that earlier saves have encoded."""

    def __init__(self) -> None:
        self._history = v2.HistoryText()

    def encode(self, state: SavedState) -> dict[str, object]:
        content = {"version": VERSION, **v2.encode(state, self._history.of(state.history))}
        return {**content, "checksum": _checksum(content)}


def decode(stored: object) -> SavedState:
    """Read the stored state of any version so far. Raises `LogFixError` if it is damaged, or from a newer release."""
    content = dict(stored) if isinstance(stored, Mapping) else {}
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise LogFixError(
            f"The checkpoint's LogFix state has format version {version}, and this release reads up to version"
            f" {VERSION}. Upgrade lightning-logfix. {_WAY_OUT}"
        )
    try:
        if content.pop("checksum") == _checksum(content):
            return v2.decode(v1.migrate(content) if version == 1 else content)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise LogFixError(f"The checkpoint's LogFix state is damaged: its version or checksum is wrong. {_WAY_OUT}")


def _checksum(content: Mapping[str, Any]) -> int:
    texts: Mapping[str, str] = {} if content["version"] == 1 else content["history"]
    if texts:  # too long to go through JSON at each save
        content = {**content, "history": {name: zlib.crc32(text.encode()) for name, text in texts.items()}}
    # Tensors count by shape alone, because tools that convert checkpoints may change their dtype.
    text = json.dumps(content, sort_keys=True, default=lambda other: list(getattr(other, "shape", ())))
    return zlib.crc32(text.encode())
