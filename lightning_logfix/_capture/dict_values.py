"""Splits a call whose value is a dict into one call for each entry."""

from collections.abc import Mapping
from typing import Any

from torchmetrics import MetricCollection

from lightning_logfix._capture.cuda_graphs import RawCall

_ATTRIBUTE, OWNER = 11, 13  # places in `Arguments`


def split(call: RawCall, value: Any) -> list[tuple[RawCall, Any]]:
    """Return a (call, value) pair for each entry of a dict value, or the call itself for any other value.

    "losses" with {"a": x} gives "losses/a" with x. Dynamo can trace this.
    """
    if not (has_entries(value) and isinstance(call[1], str)):
        return [(call, value)]
    hook, name, attribute = call[0], call[1], call[_ATTRIBUTE]
    owner = call[OWNER] if len(call) > OWNER else ""
    whole = call[-1] if len(call) > OWNER + 1 else name
    calls = []
    # Copying a collection's states would break up its compute groups.
    for label, entry in value.items(copy_state=False) if isinstance(value, MetricCollection) else value.items():
        part = label if isinstance(label, str) else str(label)
        path = ".".join((attribute, part)) if attribute else None  # a format would spell out an Enum's class
        calls += split((hook, "/".join((name, part)), *call[2:_ATTRIBUTE], path, call[12], owner, whole), entry)
    return calls


def has_entries(value: object) -> bool:
    """Tell whether a logged value is a mapping or a `MetricCollection`."""
    return isinstance(value, (Mapping, MetricCollection))  # older Dynamos cannot trace a union
