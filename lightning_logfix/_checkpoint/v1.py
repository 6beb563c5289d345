"""Brings version 1 of the stored state into the form of version 2."""

from typing import Any

from lightning_logfix._checkpoint.v2 import points_text
from lightning_logfix._types.keys import Key


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    history = {name: points_text(points) for name, points in stored["history"].items()}
    return {**stored, "history": history, "progress": stored["progress"] and _progress(dict(stored["progress"]))}


def _progress(stored: dict[str, Any]) -> dict[str, Any]:
    tags, keys = stored.pop("unlogged"), (Key(**key) for key in stored["keys"])
    lacking = [key.id for key in keys if key.hook == "on_train_batch_end" and key.tag in tags]
    # The sums of an epoch that was stopped early repeat the progress's count of batches.
    sums = [{name: part[name] for name in part if name != "batches"} for part in stored["sums"]]
    return {**stored, "sums": sums, "withheld": [*stored["withheld"], *lacking]}
