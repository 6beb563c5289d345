"""Puts LogFix into a Trainer for one run, and takes it out again.

A callback's own hooks cannot do the job: they run before the module's, in an order that the user picks,
and the Tuner removes them. So the run hears from the logger connector, and wraps the call of all callbacks.
"""

import threading
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from typing import TYPE_CHECKING, Any

from lightning_logfix._compat import routing
from lightning_logfix._compat.callbacks import call_without
from lightning_logfix._compat.connector import connector_class
from lightning_logfix._compat.namespace import Namespace

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

Function = Callable[..., Any]
_lock = threading.Lock()


def run_of(trainer: Any) -> "Run | None":
    return getattr(trainer._logger_connector, "logfix_run", None)


def _callback_hooks(stock: Function) -> Function:
    def call(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        run = getattr(trainer._logger_connector, "logfix_run", None)
        if run is None:
            stock(trainer, hook_name, *args, **kwargs)
            return
        around = run.around.get(hook_name)
        if hook_name in run.empty_hooks and not kwargs:
            # Calling LogFix's own empty batch hooks would cost as much as all its other work in a step.
            if around is None:
                call_without(run.callback, stock, trainer, hook_name, *args)
            else:
                around(partial(call_without, run.callback, stock, trainer, hook_name, *args), *args)
        elif around is None:
            stock(trainer, hook_name, *args, **kwargs)
        elif kwargs.get("monitoring_callbacks"):
            run.training.around_monitors(partial(stock, trainer, hook_name, *args, **kwargs))
        else:
            around(partial(stock, trainer, hook_name, *args, **kwargs), *args)

    return call


def _teardown_hook(stock: Function) -> Function:
    def call(trainer: Any) -> None:
        run = run_of(trainer)
        if run is None:
            stock(trainer)
        else:
            run.around_teardown(partial(stock, trainer))

    return call


def _evaluation_run(stock: Function) -> Function:
    def run(loop: Any, *args: Any, **kwargs: Any) -> Any:
        active = run_of(loop.trainer)
        go = partial(stock, loop, *args, **kwargs)
        return go() if active is None else active.evaluation.around_loop(go)

    return run


def _evaluation_reset(stock: Function) -> Function:
    def reset(loop: Any) -> None:
        active = run_of(loop.trainer)
        if active is not None:
            active.evaluation.prepare()
        stock(loop)

    return reset


class _Patches:
    """The replacements on one namespace's classes. They stay while any run needs them."""

    def __init__(self, namespace: Namespace) -> None:
        self._module = namespace.root.LightningModule
        self._call = namespace.module("trainer.call")
        self._loop = namespace.module("loops.evaluation_loop")._EvaluationLoop
        self._users = 0
        self._active: list[tuple[Any, str, Function, Function]] = []
        # The same functions for every run, or compiled code that inlined them would compile again.
        self._built: dict[str, tuple[Function, Function]] = {}

    def acquire(self) -> None:
        with _lock:
            self._users += 1
            if self._users == 1:
                log = self._replace(self._module, "log", routing.routed_log)
                self._replace(self._module, "log_dict", partial(routing.routed_log_dict, log=log))
                self._replace(self._call, "_call_callback_hooks", _callback_hooks)
                self._replace(self._call, "_call_teardown_hook", _teardown_hook)
                self._replace(self._loop, "run", _evaluation_run)
                self._replace(self._loop, "reset", _evaluation_reset)

    def release(self) -> None:
        with _lock:
            self._users -= 1
            while self._users == 0 and self._active:
                owner, name, stock, ours = self._active.pop()
                if getattr(owner, name) is ours:
                    setattr(owner, name, stock)

    def _replace(self, owner: Any, name: str, build: Callable[[Function], Function]) -> Function:
        stock = getattr(owner, name)
        if name not in self._built or stock not in self._built[name]:
            # `__dict__` stays behind: it may carry the mark that bars a function from compiled code.
            self._built[name] = stock, update_wrapper(build(stock), stock, assigned=("__doc__",), updated=())
        stock, ours = self._built[name]
        setattr(owner, name, ours)
        self._active.append((owner, name, stock, ours))
        return ours


_patches = cache(_Patches)


def attach(trainer: Any, namespace: Namespace, run: "Run") -> Callable[[], None]:
    """Route the Trainer's logging to `run`. Returns the function that undoes it."""
    patches = _patches(namespace)
    patches.acquire()
    connector = trainer._logger_connector
    stock_class: Any = type(connector)
    connector.__class__ = connector_class(stock_class, run.options.fixes, namespace.version < (2, 1))
    connector.logfix_run = run
    # `barebones` turns logging off, and stock's `log` says so.
    connector.logfix_capture = None if trainer.barebones else run.capture
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop) if run.options.fixes else ()
    collections: list[tuple[Any, Any]] = [(loop._results, type(loop._results)) for loop in loops]
    for results, kind in collections:
        results.__class__, results.logfix_capture = routing.results_class(kind), run.capture
    _rebind_callbacks(trainer)

    def detach() -> None:
        for results, kind in collections:
            results.__class__ = kind
            del results.logfix_capture
        del connector.logfix_run, connector.logfix_capture
        connector.__class__ = stock_class
        patches.release()
        _rebind_callbacks(trainer)

    return detach


def _rebind_callbacks(trainer: Any) -> None:
    """Lightning binds `Callback.log` to the module's before `setup`."""
    module = trainer.lightning_module
    for callback in trainer.callbacks:
        for name in ("log", "log_dict"):
            if getattr(vars(callback).get(name), "__self__", None) is module:
                setattr(callback, name, getattr(module, name))
