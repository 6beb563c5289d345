"""Counts the tokens of a batch's sequences, without their padding."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

IGNORE_INDEX = -100
_USUAL_PADDING = (IGNORE_INDEX, 0, -1, 1, 255)
_PADDING_NAMES = ("ignore_index", "padding_idx", "pad_idx", "pad_id", "pad_index", "pad_token_id")


def padding_values(layers: Iterable[Module]) -> list[int]:
    """Return the numbers that may stand for padding: those that the layers name, and then the usual ones."""
    named = (vars(layer).get(name) for layer in layers for name in _PADDING_NAMES)
    return list(dict.fromkeys([*(value for value in named if type(value) is int), *_USUAL_PADDING]))


def tokens_in(sequences: Tensor, padding: Iterable[int], is_mask: bool) -> int | None:
    """Count the non-padding entries of a [sequence, token] tensor; None if it holds neither tokens nor a mask.

    A value other than -100 counts as padding only if the rows have it at one end alone. Reads the device.
    """
    is_binary = bool(((sequences == 0) | (sequences == 1)).all())
    if is_binary and (is_mask or sequences.dtype == torch.bool):
        return int(sequences.count_nonzero())
    if sequences.is_floating_point() and not is_binary:
        return None
    if (sequences == IGNORE_INDEX).any():
        return int((sequences != IGNORE_INDEX).sum())
    for value in [0] if is_binary else padding:
        kept = (sequences != value).int()
        is_at_one_end = (kept.diff() <= 0).all() or (kept.diff() >= 0).all()
        if is_at_one_end and kept.any(1).all() and not kept.all():
            return int(kept.sum())
    return sequences.numel()
