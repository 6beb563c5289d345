"""The envelope of LogFix's checkpoint state. docs/formats.md describes the format."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning_logfix._model.axes import Axes
from lightning_logfix._model.errors import LogFixError
from lightning_logfix._model.history import HistoryPoint
from lightning_logfix._run.memory import Memory

VERSION = 1
_WAY_OUT = "To resume without it, delete checkpoint['callbacks']['LogFix']; the weights are not affected."


def pack(memory: Memory, progress: dict[str, Any] | None) -> dict[str, Any]:
    history = {name: [list(point) for point in points] for name, points in memory.history.items()}
    return sealed({"version": VERSION, "axes": asdict(memory.axes), "history": history, "progress": progress})


def unpack(state: Mapping[str, Any], memory: Memory) -> dict[str, Any] | None:
    """Put the axes and the history into `memory`, and return the progress."""
    memory.axes = Axes(**state["axes"])
    memory.history.clear()
    memory.history.update(
        {name: [HistoryPoint(*point) for point in points] for name, points in state["history"].items()}
    )
    return state["progress"]


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "checksum": _checksum(state)}


def verified(state: Any) -> dict[str, Any]:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version != VERSION:
        raise LogFixError(
            f"The checkpoint's LogFix state has format version {version}, and this release reads version {VERSION}."
            f" Upgrade lightning-logfix. {_WAY_OUT}"
        )
    try:
        intact = version == VERSION and state["checksum"] == _checksum(state)
    except (KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise LogFixError(f"The checkpoint's LogFix state is damaged: its version or checksum is wrong. {_WAY_OUT}")
    return dict(state)


def _checksum(state: Mapping[str, Any]) -> int:
    # Tensors count by shape alone, because tools that convert checkpoints may change their dtype.
    content = {name: value for name, value in state.items() if name != "checksum"}
    text = json.dumps(content, sort_keys=True, default=lambda other: list(getattr(other, "shape", ())))
    return zlib.crc32(text.encode())
