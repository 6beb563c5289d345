"""Checks, at a run's start, that Lightning's internals are the ones LogFix was written for."""

import inspect
from collections.abc import Iterator
from types import CodeType

from lightning_logfix._lightning import private_names, routing
from lightning_logfix._lightning.connector import REPLACED
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._model.errors import LogFixError, warn

OLDEST, NEWEST = (2, 0), (2, 6)
_HARMLESS = ("on_epoch_start", "_first_loop_iter", "should_update_logs", "reset_metrics", "teardown")
_LOOPS = {
    "loops.evaluation_loop": "_EvaluationLoop",
    "loops.training_epoch_loop": "_TrainingEpochLoop",
    "loops.fit_loop": "_FitLoop",
}
_warned: set[str] = set()


def check(trainer: object, namespace: Namespace) -> None:
    version = namespace.root.__version__
    problems = ["it is older than 2.0"] if namespace.release < OLDEST else list(_problems(trainer, namespace))
    if problems:
        raise LogFixError(
            f"LogFix cannot vouch for the numbers of {namespace.name} {version}, whose internals differ from the"
            f" supported releases: {'; '.join(problems)}. Install Lightning {_name(OLDEST)} to {_name(NEWEST)},"
            " upgrade lightning-logfix, or remove LogFix from the callbacks."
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


def _problems(trainer: object, namespace: Namespace) -> Iterator[str]:
    if missing := private_names.missing(trainer, namespace):
        yield f"{', '.join(missing)} not found"
        return
    stock = namespace.root.LightningModule
    for name, ours in (("log", routing.routed_log(print)), ("log_dict", routing.routed_log_dict(print, print))):
        found = _parameters(getattr(stock, name))
        # A wrapper that passes everything on, such as a mock or a tracer, hides the real parameters.
        if found != _parameters(ours) and found[-2:] != [("args", None), ("kwargs", None)]:
            yield f"`LightningModule.{name}` has other parameters"
    used = set()
    for module, name in _LOOPS.items():
        try:
            used |= _names_used(getattr(namespace.module(module), name))
        except (ImportError, AttributeError):
            yield f"{name} not found"
    if unused := [name for name in (*REPLACED, "_call_callback_hooks") if name not in used]:
        yield f"the loops no longer call {', '.join(unused)}"
    connector = namespace.module("trainer.connectors.logger_connector")._LoggerConnector
    methods = {name for name, member in vars(connector).items() if callable(member) and not name.startswith("__")}
    if unknown := sorted((methods & used) - {*REPLACED, *_HARMLESS}):
        yield f"the loops call the logger connector's {', '.join(unknown)}"


def _parameters(function: routing.Function) -> list[tuple[str, object]]:
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, None if p.default is p.empty else p.default) for p in parameters]


def _names_used(cls: type) -> set[str]:
    functions = (inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member))
    codes: list[CodeType] = [function.__code__ for function in functions]
    return {name for code in codes for name in code.co_names}
