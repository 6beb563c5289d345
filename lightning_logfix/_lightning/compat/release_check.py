"""Checks, at a run's start, that Lightning's internals are the ones LogFix was written for."""

import inspect
import platform
from collections.abc import Iterable, Iterator
from types import FunctionType

import torchmetrics

from lightning_logfix._lightning.compat import private_names
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.patching import log_routing
from lightning_logfix._lightning.patching.logger_connector import REPLACED
from lightning_logfix._lightning.patching.original_methods import original
from lightning_logfix._types.errors_and_warnings import LogFixError, warn

OLDEST, NEWEST = (2, 0), (2, 6)
_HARMLESS = ("on_epoch_start", "_first_loop_iter", "should_update_logs", "reset_metrics", "teardown")
_LOOPS = {
    "loops.evaluation_loop": "_EvaluationLoop",
    "loops.training_epoch_loop": "_TrainingEpochLoop",
    "loops.fit_loop": "_FitLoop",
}
_warned: set[str] = set()


def check(trainer: object, namespace: Namespace) -> None:
    """Raise if Lightning's or torchmetrics' internals differ. Warn once of a Lightning newer than those tested."""
    version = namespace.root.__version__
    if problems := [*_in_lightning(trainer, namespace), *_in_others(namespace)]:
        raise LogFixError(
            f"LogFix cannot vouch for this run's numbers. {' '.join(problems)} Or remove LogFix from the callbacks."
        )
    if namespace.release > NEWEST and version not in _warned:
        _warned.add(version)
        warn(
            f"Lightning {version} is newer than the releases LogFix was tested on (up to {_name(NEWEST)}). Its"
            " internals look the same, so the run goes on. To confirm: python -m lightning_logfix check",
            never_raise=True,
        )


def _name(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _in_lightning(trainer: object, namespace: Namespace) -> Iterator[str]:
    """Yield a message if Lightning is too old or its internals differ.

    The message blames the release only if it is not a supported one.
    """
    release, supported = f"{namespace.name} {namespace.root.__version__}", f"{_name(OLDEST)} to {_name(NEWEST)}"
    if namespace.release < OLDEST:
        yield f"{release} is older than {_name(OLDEST)}. Install Lightning {supported}."
    elif not (differences := "; ".join(_differences(trainer, namespace))):
        return
    elif namespace.release > NEWEST:
        yield (
            f"{release} differs from the supported releases: {differences}. Install Lightning {supported}, or upgrade"
            " lightning-logfix."
        )
    else:
        yield (
            f"{differences}. {release} is a supported release, so look for a subclass, a patch or a fork that changes"
            f" this. If there is none, upgrade lightning-logfix, which may not know Python {platform.python_version()}."
        )


def _in_others(namespace: Namespace) -> Iterator[str]:
    """Yield a message for an unknown torchmetrics, and for a replaced `log` or `log_dict` with extra options."""
    if missing := private_names.missing_in_metric():
        yield (
            f"torchmetrics {torchmetrics.__version__} differs from the supported releases: {', '.join(missing)} not"
            " found. Install another release of it, or upgrade lightning-logfix."
        )
    for name, ours in log_routing.STAND_INS.items():
        # A wrapper may take anything that it passes on. One with options of its own is another `log`.
        found = vars(namespace.root.LightningModule)[name]
        code = found.__code__ if type(found) is FunctionType else None
        if code and not code.co_flags & inspect.CO_VARKEYWORDS and found is not _original(namespace, name):
            known, parameters = _defaults(ours), inspect.signature(found, follow_wrapped=False).parameters
            if extra := [p.name for p in parameters.values() if p.default is not p.empty and p.name not in known]:
                yield (
                    f"`LightningModule.{name}` has other parameters ({', '.join(extra)}), as it has been replaced by"
                    f" `{code.co_name}` ({code.co_filename}:{code.co_firstlineno}). Make that a method of your module."
                )


def _differences(trainer: object, namespace: Namespace) -> Iterator[str]:
    if missing := private_names.missing(trainer, namespace):
        yield f"{', '.join(missing)} not found"
        return
    for name, ours in log_routing.STAND_INS.items():
        if (function := _original(namespace, name)) is None:
            continue
        found, known = _defaults(function), _defaults(ours)
        if list(found.items()) != list(known.items()):
            changed = [p for p in {**found, **known} if found.get(p, ...) != known.get(p, ...)]
            yield f"`LightningModule.{name}` has other parameters ({', '.join(changed) or 'in their order'})"
        elif function.__closure__:  # LogFix's code would not fit into it
            yield f"`LightningModule.{name}` is a closure"
    loops = []
    for module, name in _LOOPS.items():
        try:
            loops.append(getattr(namespace.module(module), name))
        except (ImportError, AttributeError):
            yield f"{name} not found"
    needed = (*REPLACED, "_call_callback_hooks")
    used = _names_used(inspect.unwrap(getattr(loop, name)) for loop in loops for name in _methods(loop))
    if not used.issuperset(needed):  # a wrapper may hide the method that calls them
        used |= _names_used(original(loop, name) for loop in loops for name in _methods(loop))
    if unused := [name for name in needed if name not in used]:
        yield f"the loops no longer call {', '.join(unused)}"
    connector = namespace.module("trainer.connectors.logger_connector")._LoggerConnector
    if unknown := sorted((_methods(connector) & used) - {*REPLACED, *_HARMLESS}):
        yield f"the loops call the logger connector's {', '.join(unknown)}"


def _original(namespace: Namespace, name: str) -> FunctionType | None:
    return log_routing.ROUTES[namespace.root.LightningModule.__module__].originals.get(name)


def _defaults(function: log_routing.Function) -> dict[str, object]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _methods(cls: type) -> set[str]:
    """Return the names of a class's own methods, without the special ones, some of which Python itself adds."""
    return {name for name in vars(cls) if callable(getattr(cls, name)) and not name.startswith("__")}


def _names_used(functions: Iterable[object]) -> set[str]:
    return {name for function in functions if type(function) is FunctionType for name in function.__code__.co_names}
