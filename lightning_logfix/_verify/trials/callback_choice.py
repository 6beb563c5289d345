"""Picks the callbacks that belong in `verify`'s runs: those that log, and those that may swap the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_logfix._verify.subject import Subject

_OF_THE_LOOP = {"Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer", "ModelPruning"}
_OF_THE_LOOP |= {"LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "BasePredictionWriter"}
_OF_THE_LOOP |= {"BaseFinetuning", "BatchSizeFinder", "LearningRateFinder", "StochasticWeightAveraging"}


class Candidate(NamedTuple):
    """A callback that may take part. Unless it is sure to, a short run shows whether it logs or swaps weights."""

    callback: Any
    is_sure: bool
    may_log: bool
    may_swap: bool


def candidates(subject: Subject, own: Sequence[object]) -> list[Candidate]:
    """Return the callbacks that may log or swap weights in the subject's stage, in the Trainer's order.

    `own` are the module's. Those that only serve the loop, such as checkpoints and progress bars, are left out.
    """
    theirs = list(getattr(subject.trainer, "callbacks", ()))
    of_the_module, known, loggers = set(map(type, own)), set(map(type, theirs)), subject.logging_callbacks
    found = []
    for callback in theirs + [callback for callback in own if type(callback) not in known]:
        if not _serves_the_loop(subject, callback):
            hooks = _hooks(subject, callback)
            is_sure = type(callback) in of_the_module or id(callback) in (loggers or ())
            may_log = loggers is None and any(hook.startswith(f"on_{subject.word}_") for hook in hooks)
            found.append(Candidate(callback, is_sure, may_log, _brackets_the_evaluation(subject, hooks)))
    return [candidate for candidate in found if any(candidate[1:])]


def may_reset(subject: Subject, taking_part: Sequence[object]) -> bool:
    """Tell whether a callback that stays out has a hook in which it may reset a Metric or clear a list."""
    absent = (c for c in getattr(subject.trainer, "callbacks", ()) if not any(c is other for other in taking_part))
    hooks = (hook for c in absent if not _serves_the_loop(subject, c) for hook in _hooks(subject, c))
    return any(hook.startswith((f"on_{subject.word}_", "on_train_epoch_")) for hook in hooks)


def start_hooks(subject: Subject) -> list[str]:
    return [f"on_{subject.word}_start", f"on_{subject.word}_epoch_start"]


def _serves_the_loop(subject: Subject, callback: object) -> bool:
    kinds = tuple(filter(None, (getattr(subject.namespace.root.callbacks, name, None) for name in _OF_THE_LOOP)))
    is_ours = any(base.__module__.partition(".")[0] == "lightning_logfix" for base in type(callback).__mro__)
    return is_ours or isinstance(callback, kinds)


def _brackets_the_evaluation(subject: Subject, hooks: set[str]) -> bool:
    """Tell whether there is a hook at the start and one at the end, as it takes to swap weights in and out."""
    ends = (f"on_{subject.word}_end", f"on_{subject.word}_epoch_end")
    return not subject.training and not hooks.isdisjoint(start_hooks(subject)) and not hooks.isdisjoint(ends)


def _hooks(subject: Subject, callback: object) -> set[str]:
    """Return the names of the hooks that a callback does not just inherit from `Callback`."""
    bases = [base for base in type(callback).__mro__ if not issubclass(subject.namespace.root.Callback, base)]
    return {name for owner in (*bases, callback) for name in vars(owner) if name.startswith("on_")}
