"""The values that a checkpoint puts back into the Trainer's dicts. Each lasts until its loop has run again."""

from collections.abc import Callable, Iterable
from typing import Literal

from lightning_logfix._checkpoint.state import Progress
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable

Source = Literal["training batches", "training hooks", "evaluation"]


def _source(key: Key) -> Source:
    return "evaluation" if not key.training else "training batches" if key.per_batch else "training hooks"


def _names(keys: Iterable[Key]) -> set[str]:
    return {name for key in keys for name in (key.tag, key.step_tag, key.epoch_tag)}


class RestoredValues:
    """Puts a checkpoint's values back into the Trainer's dicts, and removes them once they are out of date.

    Otherwise a monitor of a key that is no longer logged would judge its old value forever.
    """

    def __init__(self, dicts: Callable[[], MetricDicts], keys: KeyTable) -> None:
        self._dicts, self._table = dicts, keys
        self._values = MetricDicts({}, {}, {})
        self._keys: list[Key] = []

    def put_back(self, saved: Progress, device: Device) -> None:
        def tensors(numbers: dict[str, tuple[float, str]]) -> dict[str, object]:
            made = device.scalars([n for n, _ in numbers.values()], [dtype for _, dtype in numbers.values()])
            return dict(zip(numbers, made, strict=True))

        published, self._keys = saved.published, list(saved.keys)
        self._values = MetricDicts(tensors(published.callback), tensors(published.logged), dict(published.bar))
        for entries, values in zip(self._dicts(), self._values, strict=True):
            entries.update(values)

    def renew(self, published: Iterable[Key]) -> None:
        """Mark the epoch values that came only from the checkpoint's sums as restored, so that they expire too."""
        if self._keys:
            names = _names(key for key in published if not self._table.is_logged(key.root))
            for entries, values in zip(self._dicts(), self._values, strict=True):
                values.update({name: entries[name] for name in names if name in entries})

    def value_of(self, name: str) -> object:
        """Return what `callback_metrics` holds under this name if it is still the checkpoint's, or else None."""
        value = self._values.callback.get(name)
        return value if value is self._dicts().callback.get(name) else None

    def expire(self, source: Source, spared: Callable[[Key], bool] = lambda key: False) -> None:
        """Remove the restored values of a loop that has now run again.

        Entries that belong to no key, such as the user's own, go with the evaluation's.
        """
        if not (self._keys or any(self._values)):
            return
        ending = [key for key in self._keys if _source(key) == source and not spared(key)]
        self._keys = [key for key in self._keys if _source(key) != source or spared(key)]
        for key in ending:
            self._table.expire(key)
        for entries, values in zip(self._dicts(), self._values, strict=True):
            names = set(values) if source == "evaluation" else _claimed(values, ending)
            for name in names - _claimed(names, self._keys):
                if entries.get(name) is values.pop(name):
                    del entries[name]


def _claimed(names: Iterable[str], keys: list[Key]) -> set[str]:
    """Return the names that belong to these keys, also as an entry of a Metric's result."""
    own, parents = _names(keys), tuple(f"{key.name}/" for key in keys if key.metric is not None)
    return {name for name in names if name in own or name.startswith(parents)}
