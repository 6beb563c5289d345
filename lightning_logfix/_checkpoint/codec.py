"""Turns the state into plain data with a version and a checksum, and back. Each version has a module."""

import json
import zlib
from collections.abc import Mapping

from lightning_logfix._checkpoint import v1
from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._model.errors import LogFixError

VERSION = 1
_DECODERS = {1: v1.decode}
_WAY_OUT = "To resume without it, delete checkpoint['callbacks']['LogFix']; the weights are not affected."


def encode(state: SavedState) -> dict[str, object]:
    content = {"version": VERSION, **v1.encode(state)}
    return {**content, "checksum": _checksum(content)}


def decode(stored: object) -> SavedState:
    content = dict(stored) if isinstance(stored, Mapping) else {}
    version = content.get("version")
    if isinstance(version, int) and version not in _DECODERS:
        raise LogFixError(
            f"The checkpoint's LogFix state has format version {version}, and this release reads up to version"
            f" {VERSION}. Upgrade lightning-logfix. {_WAY_OUT}"
        )
    try:
        if content.pop("checksum") == _checksum(content):
            return _DECODERS[content["version"]](content)
    except (KeyError, TypeError, ValueError):
        pass
    raise LogFixError(f"The checkpoint's LogFix state is damaged: its version or checksum is wrong. {_WAY_OUT}")


def _checksum(content: Mapping[str, object]) -> int:
    # Tensors count by shape alone, because tools that convert checkpoints may change their dtype.
    text = json.dumps(content, sort_keys=True, default=lambda other: list(getattr(other, "shape", ())))
    return zlib.crc32(text.encode())
