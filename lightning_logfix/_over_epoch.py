"""`over_epoch`, and the value that it hands to `self.log`. `torch.compile` can trace it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from lightning_logfix._utils.compile_tracing import is_tracing
from lightning_logfix._utils.nested_values import copied_tensors, mapped

Arguments = dict[str, Any]  # keywords by their names, and positional ones by "0", "1" and so on


def over_epoch(function: Callable[..., object], /, *arguments: object, **keywords: object) -> Any:
    """Make a value for `self.log` whose epoch value is `function` of all the epoch's samples.

        self.log("val_f1", over_epoch(f1_score, y, preds, average="macro"))

    Tensors, NumPy arrays and lists are joined along their first dimension, over batches and ranks, and the function
    is called once, on the CPU. An argument that is the same in every batch, such as `labels=[0, 1, 2]`, is passed as
    it is. The function returns a number, a vector or a dict of these.

    There is a step value, the function of that batch, only with `on_step=True`. The Trainer needs `LogFix()`.
    """
    given = {str(position): value for position, value in enumerate(arguments)}
    given.update(keywords)
    return OverEpoch(function, given)


class OverEpoch:
    """The function and arguments of one `over_epoch` call. It copies them, as the caller may change them in place."""

    def __init__(self, function: Callable[..., object], given: Arguments) -> None:
        self.function = function
        self.given = given  # only to tell which keys got the same tensor
        self.arguments = {slot: copied(value) if is_data(value) else value for slot, value in given.items()}
        self.versions: dict[str, int] = {} if is_tracing() else _versions(given)

    def __repr__(self) -> str:
        # Stock Lightning quotes this when it refuses the value.
        return f"<over_epoch({name_of(self.function)}, ...) needs LogFix: pass Trainer(callbacks=[LogFix()])>"


def _versions(given: Arguments) -> dict[str, int]:
    """Return each tensor's count of changes in place. An inference tensor has no such count."""
    return {s: v._version for s, v in given.items() if isinstance(v, Tensor) and not v.is_inference()}


def levels(on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]:
    """Fill in the defaults of `on_step` and `on_epoch` for `over_epoch`: in every hook, the epoch value alone."""
    has_epoch_value = on_epoch is None or bool(on_epoch)
    return not has_epoch_value if on_step is None else bool(on_step), has_epoch_value


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def is_data(value: object) -> bool:
    """Tell whether a value can be copied and sent to another rank, unlike a function, a dtype or a tokenizer."""
    is_plain = value is None or type(value) in (list, tuple, dict, str, bool, int, float)
    return is_plain or isinstance(value, (Tensor, np.ndarray))  # older Dynamos cannot trace a union


def copied(value: Any) -> Any:
    """Copy the tensors, arrays and containers in a value. Tensors are detached."""
    return mapped(value, _copy)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and type(leaf) is not Tensor and hasattr(leaf, "full_tensor"):  # a DTensor
        leaf = leaf.full_tensor()
    return leaf.copy() if isinstance(leaf, set) else copied_tensors(leaf)
