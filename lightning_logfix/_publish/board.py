"""One stage's entries in `callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import EpochValue, Number, plain
from lightning_logfix._reduce.device import Device


def split(dtypes: list[str], values: Tensor) -> list[Tensor]:
    """One 0-dim tensor per value, each of its own dtype. Nothing else refers to their memory."""
    with torch.inference_mode(False):
        converted = {name: values.to(getattr(torch, name), copy=True).unbind() for name in set(dtypes)}
    return [converted[name][i] for i, name in enumerate(dtypes)]


def as_values(numbers: Mapping[Key, Number], device: Device) -> dict[Key, EpochValue]:
    if not numbers:
        return {}
    tensors = split([key.epoch_dtype for key in numbers], device.upload([float(n) for n in numbers.values()]))
    return {key: EpochValue(number, tensor) for (key, number), tensor in zip(numbers.items(), tensors, strict=True)}


class Board:
    """Holds the current entries and, as stock does, lays them over the Trainer's dicts at each read."""

    def __init__(self, view: TrainerView, shown: bool) -> None:
        self._view = view
        self._shown = shown
        self._live: tuple[dict[str, Any], dict[str, Any], dict[str, Any]] = ({}, {}, {})

    def set_steps(self, keys: list[Key], values: Tensor, order: Iterable[Key] | None = None) -> None:
        callback, logged, _ = self._live
        tensors = dict(zip(keys, split([key.step_dtype for key in keys], values), strict=True))
        for key in order or keys:
            if key.training:
                callback[key.tag] = callback[key.step_tag] = tensors[key]
            if key.logger:
                logged[key.step_tag] = tensors[key]

    def set_bar(self, tag: str, number: Number) -> None:
        self._live[2][tag] = plain(number)

    def set_epoch(self, values: Mapping[Key, EpochValue], monitors_only: bool = False) -> None:
        callback, logged, _ = self._live
        for key, (number, tensor) in values.items():
            callback[key.tag] = callback[key.epoch_tag] = tensor
            if key.logger and not monitors_only:
                logged[key.epoch_tag] = tensor
            if key.prog_bar and not monitors_only and number is not None:
                self.set_bar(key.epoch_tag, number)

    def show(self) -> None:
        if self._shown:
            for published, live in zip(self._view.published, self._live, strict=True):
                published.update(live)

    def retire(self) -> None:
        """Leave the entries in the Trainer's dicts, and stop laying them over newer ones."""
        self.show()
        self.clear()

    def clear(self) -> None:
        for live in self._live:
            live.clear()
