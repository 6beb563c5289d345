"""Version 1 of the stored state, as docs/formats.md describes it."""

from dataclasses import asdict, fields
from typing import Any

from lightning_logfix._checkpoint.state import Progress, Published, RankSteps, RankSums, SavedState
from lightning_logfix._model.axes import Axes
from lightning_logfix._model.history import HistoryPoint
from lightning_logfix._model.keys import Key, Location
from lightning_logfix._model.values import NonFiniteCount, StepValue, Total


def encode(state: SavedState) -> dict[str, object]:
    history = {name: [list(point) for point in points] for name, points in state.history.items()}
    return {"axes": asdict(state.axes), "history": history, "progress": state.progress and _plain(state.progress)}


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
    }


def decode(stored: dict[str, Any]) -> SavedState:
    history = {name: [HistoryPoint(*point) for point in points] for name, points in stored["history"].items()}
    return SavedState(Axes(**stored["axes"]), history, stored["progress"] and _progress(stored["progress"]))


def _progress(stored: dict[str, Any]) -> Progress:
    def counts(plain: dict[str, list[int]]) -> dict[str, NonFiniteCount]:
        return {key_id: NonFiniteCount(*count) for key_id, count in plain.items()}

    sums = []
    for part in stored["sums"]:
        totals = {key_id: (reduction, Total(*total)) for key_id, (reduction, *total) in part["totals"].items()}
        sums.append(RankSums(totals, counts(part["nonfinite"]), part["logged"], part["metrics"], part["ahead"]))
    typed = {
        "sums": sums,
        "steps": [RankSteps(**{n: [StepValue(*p) for p in part[n]] for n in part}) for part in stored["steps"]],
        "keys": [Key(**{**key, "location": key["location"] and Location(key["location"])}) for key in stored["keys"]],
        "nonfinite": counts(stored["nonfinite"]),
        "published": Published(**stored["published"]),
    }
    return Progress(**{**stored, **typed})
