"""Implements `LogFix.best` and `LogFix.to_dataframe` on the history."""

from collections import Counter
from typing import TYPE_CHECKING

from lightning_logfix._types.epoch_history import History, HistoryPoint
from lightning_logfix._types.errors_and_warnings import nearest

if TYPE_CHECKING:
    from pandas import DataFrame

_PLACE = ("epoch", "step")


def best_point(history: History, key: str, mode: str) -> HistoryPoint:
    if mode not in ("min", "max"):
        raise ValueError(f"best({key!r}, mode={mode!r}): choose 'min' or 'max'.")
    if not history.get(key):
        known = [name for name, points in history.items() if points]
        hint = f"The nearest keys are {nearest(str(key), known, 3)}." if known else "No key has one yet."
        raise KeyError(f"{key!r} has no epoch value. {hint} A step value is kept only with on_epoch=True.")
    if not (points := [point for point in history[key] if point.value == point.value]):
        raise ValueError(f"{key!r} has no best value, because it is NaN in every epoch.")
    return (min if mode == "min" else max)(points, key=lambda point: point.value)


def as_dataframe(history: History) -> "DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise ImportError(
            "`to_dataframe()` needs pandas: pip install pandas. `history` has the same values."
        ) from error
    columns = {key: f"{key} (logged)" if key in _PLACE else key for key, points in history.items() if points}
    # Several validations can fall into one optimizer step. The training value joins the last of them.
    rows: dict[tuple[int, int, int], dict[str, float]] = {}
    for key, column in columns.items():
        later = Counter(point[:2] for point in history[key])
        for epoch, step, value in history[key]:
            later[epoch, step] -= 1
            rows.setdefault((epoch, step, -later[epoch, step]), {"epoch": epoch, "step": step})[column] = value
    return pandas.DataFrame([rows[place] for place in sorted(rows)], columns=[*_PLACE, *columns.values()])
