"""One stage's entries in `callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._reduce.device_transfers import split
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import EpochValue, Number, plain


class MetricDicts(NamedTuple):
    """`callback_metrics`, `logged_metrics` and `progress_bar_metrics`. Users may add entries to the Trainer's."""

    callback: dict[str, object]
    logged: dict[str, object]
    bar: dict[str, object]


class TrainerMetrics:
    """Holds the current entries and, as stock does, lays them over the Trainer's dicts at each read."""

    def __init__(self, dicts: Callable[[], MetricDicts]) -> None:
        self._dicts = dicts
        self._live = MetricDicts({}, {}, {})

    def set_steps(self, keys: list[Key], values: Tensor, order: Iterable[Key] | None = None) -> None:
        tensors = dict(zip(keys, split([key.step_dtype for key in keys], values), strict=True))
        for key in order or keys:
            if key.training and not key.is_muted:
                self._live.callback[key.tag] = self._live.callback[key.step_tag] = tensors[key]
            if key.logger:
                self._live.logged[key.step_tag] = tensors[key]

    def set_bar(self, tag: str, number: Number) -> None:
        self._live.bar[tag] = plain(number)

    def set_epoch(self, values: Mapping[Key, EpochValue], monitors_only: bool = False) -> None:
        for key, (number, tensor) in values.items():
            self._live.callback[key.tag] = self._live.callback[key.epoch_tag] = tensor
            if key.logger and not monitors_only:
                self._live.logged[key.epoch_tag] = tensor
            if key.prog_bar and not monitors_only and number is not None:
                self.set_bar(key.epoch_tag, number)

    def show(self) -> None:
        """Copy the current entries into the Trainer's dicts."""
        for published, live in zip(self._dicts(), self._live, strict=True):
            published.update(live)

    def retire(self) -> None:
        """Leave the entries in the Trainer's dicts, and stop laying them over newer ones."""
        self.show()
        self.clear()

    def clear(self) -> None:
        self._live = MetricDicts({}, {}, {})
