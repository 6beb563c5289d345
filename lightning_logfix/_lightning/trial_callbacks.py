"""Picks the callbacks that belong in `verify`'s runs: those that log, and those that may swap the weights."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_logfix._lightning.trial_subject import Subject

_OF_THE_LOOP = {"Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer", "ModelPruning"}
_OF_THE_LOOP |= {"LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "BasePredictionWriter"}
_OF_THE_LOOP |= {"BaseFinetuning", "BatchSizeFinder", "LearningRateFinder", "StochasticWeightAveraging"}


def candidates(subject: Subject) -> list[tuple[Any, bool]]:
    """In the Trainer's order, each with whether it takes part in any case. The others only if they swap weights."""
    own = subject.module.configure_callbacks() or []
    own = list(own) if isinstance(own, Sequence) else [own]
    theirs = list(getattr(subject.trainer, "callbacks", ()))
    of_the_module, known = set(map(type, own)), set(map(type, theirs))
    found = []
    for callback in theirs + [callback for callback in own if type(callback) not in known]:
        if not _serves_the_loop(subject, callback):
            is_sure = type(callback) in of_the_module or _logs(subject, callback)
            found += [(callback, is_sure)] * (is_sure or _brackets_the_evaluation(subject, callback))
    return found


def start_hooks(subject: Subject) -> list[str]:
    return [f"on_{subject.word}_start", f"on_{subject.word}_epoch_start"]


def _serves_the_loop(subject: Subject, callback: object) -> bool:
    kinds = tuple(filter(None, (getattr(subject.namespace.root.callbacks, name, None) for name in _OF_THE_LOOP)))
    is_ours = any(base.__module__.startswith("lightning_logfix.") for base in type(callback).__mro__)
    return is_ours or isinstance(callback, kinds)


def _logs(subject: Subject, callback: object) -> bool:
    """A run with LogFix has seen who does. Otherwise the callback has to name the method."""
    if subject.loggers is not None:
        return id(callback) in subject.loggers
    methods = dict(_methods(subject, callback))
    names = {name for method in methods.values() for name in method.__code__.co_names}
    return any(name.startswith(f"on_{subject.word}_") for name in methods) and not names.isdisjoint(("log", "log_dict"))


def _brackets_the_evaluation(subject: Subject, callback: object) -> bool:
    """It has a hook at the start and one at the end, as it needs to swap weights in and out."""
    names, ends = dict(_methods(subject, callback)).keys(), (f"on_{subject.word}_end", f"on_{subject.word}_epoch_end")
    return not subject.training and not names.isdisjoint(start_hooks(subject)) and not names.isdisjoint(ends)


def _methods(subject: Subject, callback: object) -> Iterator[tuple[str, Any]]:
    """Those that it does not have from `Callback`."""
    bases = [base for base in type(callback).__mro__ if not issubclass(subject.namespace.root.Callback, base)]
    for owner in (*reversed(bases), callback):
        for name, member in vars(owner).items():
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                yield name, function
