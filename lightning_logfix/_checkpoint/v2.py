"""Encodes and decodes the stored state since version 2, as docs/reference/formats.md describes it.

The fields that version 3 added have defaults.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import asdict, fields
from typing import Any

from lightning_logfix._checkpoint.state import Logs, Progress, Published, RankSteps, RankSums, SavedState
from lightning_logfix._types.counters import Counter
from lightning_logfix._types.epoch_history import History, HistoryPoint
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._types.values import NonFiniteCount, StepValue, Total
from lightning_logfix._types.x_per_key import Axes


def points_text(points: Iterable[Sequence[float]]) -> str:
    """Encode a key's history as one string.

    A string is saved as fast as it is copied, where a list for each point would slow each save of a long run.
    """
    return "".join(
        f"{epoch:d},{step:d},{value if type(value) is int else float(value)!r};" for epoch, step, value in points
    )


def _points(text: str) -> list[HistoryPoint]:
    fields = (point.split(",") for point in text.split(";")[:-1])
    return [HistoryPoint(int(e), int(s), int(v) if v.lstrip("-").isdigit() else float(v)) for e, s, v in fields]


class HistoryText:
    """Encodes the history as text, reusing the text of the points that earlier saves have covered."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[HistoryPoint], str]] = {}

    def of(self, history: History) -> dict[str, str]:
        texts = {}
        for name, points in list(history.items()):
            with contained(f"save the history of {name!r}"):  # users hold this dict, and may have added to it
                texts[name] = self._text(name, points)
        return texts

    def _text(self, name: object, points: list[HistoryPoint]) -> str:
        if type(name) is not str:
            raise TypeError("a name must be a plain string")
        settled, last = list(points[:-1]), points[-1:]  # the last point may yet be replaced
        old, text = self._known.get(name, ([], ""))
        if settled[: len(old)] != old:  # quick, as the points are the very same objects
            old, text = [], ""
        text += points_text(settled[len(old) :])
        self._known[name] = settled, text
        return text + points_text(last)


def encode(state: SavedState, history: dict[str, str]) -> dict[str, object]:
    axes = {name: copy(value) for name, value in vars(state.axes).items()}
    progress = state.progress and _plain(state.progress)
    return {"axes": axes, "history": history, "progress": progress, "logs": dict(vars(state.logs))}


def _plain(progress: Progress) -> dict[str, object]:
    sums = [
        {
            **vars(part),
            "totals": {key_id: [reduction, *total] for key_id, (reduction, total) in part.totals.items()},
            "nonfinite": {key_id: list(count) for key_id, count in part.nonfinite.items()},
        }
        for part in progress.sums
    ]
    names = [field.name for field in fields(Key) if field.init]
    return {
        **vars(progress),
        "sums": sums,
        "steps": [{name: list(map(list, points)) for name, points in vars(part).items()} for part in progress.steps],
        "keys": [
            {**{n: getattr(k, n) for n in names}, "location": k.location and str(k.location)} for k in progress.keys
        ],
        "nonfinite": {key_id: list(count) for key_id, count in progress.nonfinite.items()},
        "published": dict(vars(progress.published)),
        "counters": [{name: asdict(counter) for name, counter in part.items()} for part in progress.counters],
    }


def decode(stored: dict[str, Any]) -> SavedState:
    history = {name: _points(text) for name, text in stored["history"].items()}
    progress = stored["progress"] and _progress(stored["progress"])
    return SavedState(Axes(**stored["axes"]), history, progress, Logs(**stored.get("logs", {})))


def _progress(stored: dict[str, Any]) -> Progress:
    def counts(plain: dict[str, list[int]]) -> dict[str, NonFiniteCount]:
        return {key_id: NonFiniteCount(*count) for key_id, count in plain.items()}

    sums = []
    for part in stored["sums"]:
        totals = {key_id: (reduction, Total(*total)) for key_id, (reduction, *total) in part["totals"].items()}
        sums.append(RankSums(**{**part, "totals": totals, "nonfinite": counts(part["nonfinite"])}))
    typed = {
        "sums": sums,
        "steps": [RankSteps(**{n: [StepValue(*p) for p in part[n]] for n in part}) for part in stored["steps"]],
        "keys": [Key(**{**key, "location": key["location"] and Location(key["location"])}) for key in stored["keys"]],
        "nonfinite": counts(stored["nonfinite"]),
        "published": Published(**stored["published"]),
        "counters": [
            {name: Counter(**{**c, "places": list(map(tuple, c["places"]))}) for name, c in part.items()}
            for part in stored.get("counters", ())
        ],
    }
    return Progress(**{**stored, **typed})
