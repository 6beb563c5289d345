"""Notices when a callback's `on_train_epoch_end` uses a value that the module's hook is about to replace.

The Trainer's dicts must stay plain ones, which cannot tell of a read. So for the length of the callbacks' hooks, each
value in them is of a class that notes its first use and then turns back into a plain tensor.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_logfix._lightning.call_stack import current_frames, running_callback
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import change_class
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import contained, is_users
from lightning_logfix._types.keys import Location
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.trainer_records import MetricRead

_HOOK = "on_train_epoch_end"
_TRIES = 3  # epochs in which to look


@dataclass
class _Value:
    """An entry of `callback_metrics` or `logged_metrics`, after a callback has fetched that dict."""

    read: MetricRead
    references: int = 0  # to the tensor, when it was fetched
    is_used: bool = False

    @property
    def is_kept(self) -> bool:
        return sys.getrefcount(self.read.value) > self.references


_watched: dict[int, _Value] = {}  # by the tensor's id


class _WatchedTensor(Tensor):
    """A tensor that notes its first use, and then turns back into a plain one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        for tensor in _tensors_in([args, list((kwargs or {}).values())]):
            tensor.__class__ = Tensor
            if (value := _watched.get(id(tensor))) is not None and (reader := _reader()) is not None:
                value.read, value.is_used = value.read._replace(reader=reader[0], line=reader[1]), True
        return func(*args, **(kwargs or {}))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if type(value) is _WatchedTensor:
        yield value
    elif isinstance(value, list | tuple):
        yield from (tensor for entry in value for tensor in _tensors_in(entry))


def _reader() -> tuple[str, Location] | None:
    """Return the running callback's class name and line. None for Lightning's own callbacks, and for bars."""
    callback, frames = running_callback(current_frames()[1:])  # a list with this frame in it would be a cycle
    users = [frame for frame in frames if is_users(frame)]
    if not users or any(base.__name__ == "ProgressBar" for base in type(callback).__mro__):  # fix mode runs a bar last
        return None
    return type(callback).__name__, Location(f"{users[0].f_code.co_filename}:{users[0].f_lineno}")


class MetricReads:
    """Collects the callbacks' reads of old values, for the `early-read` rule.

    It is idle unless an earlier epoch's `on_train_epoch_end` has logged, and the module has that hook.
    """

    def __init__(self, view: TrainerView, keys: KeyTable, is_on: bool) -> None:
        self._view, self._keys, self._tries = view, keys, _TRIES * is_on
        self._undo: ExitStack | None = None
        self._values: list[_Value] = []

    @contextmanager
    def noting(self) -> Iterator[list[MetricRead]]:
        """Watch the callbacks' `on_train_epoch_end`.

        Afterwards the yielded list has the values logged in that hook which they have used or kept.
        """
        reads: list[MetricRead] = []
        late = {key.tag for key in self._keys if key.hook == _HOOK} if self._tries else set()
        if not (late and self._view.overrides(_HOOK)):
            yield reads
            return
        self._tries -= 1
        try:
            with ExitStack() as self._undo:
                yield reads
        finally:
            values, self._values, self._undo = self._values, [], None
        if any(value.is_kept and not value.is_used and value.read.name in late for value in values):
            gc.collect()  # garbage, such as a finished frame, may be what holds it
        used = {value.read.name: value.read for value in values if value.is_used or value.is_kept}
        # A callback that goes through all the values may well leave the old ones out.
        unused = (v for v in values if v.read.name not in used and sys.getrefcount(v.read.value) == v.references)
        if used.keys() <= late or any(unused):
            reads += [read for name, read in used.items() if name in late]

    def note_fetch(self, entries: Mapping[str, object]) -> None:
        """Start to watch the values of a dict that someone has fetched from the Trainer."""
        if self._undo is not None:
            with contained("note a callback's read"):
                self._watch(entries, self._undo)

    def _watch(self, entries: Mapping[str, object], undo: ExitStack) -> None:
        if (reader := _reader()) is None:
            return
        for name in list(entries):
            tensor: Any = entries[name]
            if type(tensor) is Tensor and tensor.numel() == 1 and id(tensor) not in _watched:  # it may have two names
                value = _watched[id(tensor)] = _Value(MetricRead(name, tensor, *reader))
                undo.callback(_watched.pop, id(tensor))
                del tensor
                value.references = sys.getrefcount(value.read.value)
                change_class(Patch.OLD_VALUES, value.read.value, _WatchedTensor, undo)
                self._values.append(value)
