"""Patches a Trainer so that it reports to a LogFix run, and undoes that afterwards.

A callback's own hooks cannot do the job: they run before the module's, in an order that the user picks,
and the Tuner removes them. So the run hears from the logger connector, and wraps the call of all callbacks.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any, Protocol, cast

from lightning_logfix._capture.capture import Capture
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.patching import log_routing, lr_and_device_monitors
from lightning_logfix._lightning.patching.callback_selection import IdleCallbacks, call_with
from lightning_logfix._lightning.patching.log_routing import Function
from lightning_logfix._lightning.patching.logger_connector import LoopEvents, connector_class
from lightning_logfix._patch_tools.apply import change_class, nothing, replace
from lightning_logfix._patch_tools.inventory import Patch

Call = Callable[[], None]
_lock = threading.Lock()


class PatchedRun(LoopEvents, Protocol):
    """What the patches need of a run."""

    capture: Capture
    around: dict[str, Callable[..., None]]  # by hook; each gets the call of all callbacks, then the hook's arguments
    idle: dict[str, IdleCallbacks]  # by hook
    take_callback_rows: lr_and_device_monitors.Take | None

    def around_monitors(self, call: Call) -> None: ...
    def around_teardown(self, call: Call) -> None: ...
    def around_loop(self, go: Callable[[], object], training: bool) -> object: ...
    def around_save(self, save: Call) -> None: ...
    def after_save(self, path: object) -> None: ...
    def before_evaluation(self) -> None: ...
    def note_checkpoint(self, checkpoint: Mapping[str, object]) -> None: ...


def run_of(trainer: Any) -> PatchedRun | None:
    """Return the LogFix run that is attached to this Trainer, or None."""
    return getattr(trainer._logger_connector, "logfix_run", None)


def _taker(trainer: object) -> lr_and_device_monitors.Take | None:
    run = run_of(trainer)
    return None if run is None else run.take_callback_rows


def _callback_hooks(stock: Callable[..., None], undo: ExitStack) -> Function:
    """Wrap Lightning's `_call_callback_hooks`, so that the run can act before and after all callbacks.

    Once `undo` closes it only passes calls on, as with `_Patches._replace`. It runs too often for that second layer.
    """
    is_on = [True]
    undo.callback(is_on.clear)

    @wraps(stock, assigned=("__doc__", "__name__"), updated=())
    def call(trainer: Any, hook_name: str, *args: object, **kwargs: object) -> None:
        run: PatchedRun | None = getattr(trainer._logger_connector, "logfix_run", None)
        if run is None or not is_on:
            stock(trainer, hook_name, *args, **kwargs)
            return
        if run.capture.traced is not None and hook_name != "on_exception":
            run.capture.take_traced()  # now, before a CUDA graph that a hook runs can reuse their memory
        around = run.around.get(hook_name)
        if (idle := run.idle.get(hook_name)) is not None and not kwargs:
            # Calling the empty batch hooks would cost as much as all of LogFix's other work in a step.
            go: Call = nothing
            left_out = idle.for_call(*args)
            for callback in trainer.callbacks:
                if id(callback) not in left_out:
                    go = partial(call_with, trainer, left_out, stock, trainer, hook_name, *args)
                    break
        else:
            go = partial(stock, trainer, hook_name, *args, **kwargs)
        if around is None:
            go()
        elif kwargs.get("monitoring_callbacks"):
            run.around_monitors(go)
        else:
            around(go, *args)

    return call


def _teardown_hook(stock: Callable[..., None]) -> Function:
    def call(trainer: object) -> None:
        run = run_of(trainer)
        return stock(trainer) if run is None else run.around_teardown(partial(stock, trainer))

    return call


def _save_checkpoint(stock: Function) -> Function:
    def save_checkpoint(trainer: object, filepath: object, *args: object, **kwargs: object) -> None:
        run, save = run_of(trainer), cast(Call, partial(stock, trainer, filepath, *args, **kwargs))
        weights_only = args[0] if args else kwargs.get("weights_only")
        if run is None or weights_only:
            save()
        else:
            run.around_save(save)
        if run is not None:
            run.after_save(filepath)

    return save_checkpoint


def _loop_run(stock: Function, training: bool) -> Function:
    def run(loop: Any, *args: object, **kwargs: object) -> object:
        active, go = run_of(loop.trainer), partial(stock, loop, *args, **kwargs)
        return go() if active is None else active.around_loop(go, training)

    return run


def _resume_end(stock: Function) -> Function:
    """Wrap `resume_end` to show the run the loaded checkpoint. Older releases tell the callbacks only in a fit."""

    def resume_end(connector: Any) -> None:
        if connector._loaded_checkpoint and (active := run_of(connector.trainer)) is not None:
            active.note_checkpoint(connector._loaded_checkpoint)
        stock(connector)

    return resume_end


def _evaluation_reset(stock: Function) -> Function:
    def reset(loop: Any) -> None:
        if (active := run_of(loop.trainer)) is not None:
            active.before_evaluation()
        stock(loop)

    return reset


class _Patches:
    """The patches on one Lightning package's classes and functions. They stay while any run needs them."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._users = 0
        self._undo = ExitStack()

    def acquire(self) -> None:
        with _lock:
            self._users += 1
            if self._users == 1:
                root, find = self._namespace.root, self._namespace.module
                call, evaluation = find("trainer.call"), find("loops.evaluation_loop")._EvaluationLoop
                log_routing.ROUTES[root.LightningModule.__module__].open(self._undo)
                self._replace(root.Trainer, "save_checkpoint", _save_checkpoint)
                hooks = _callback_hooks(call._call_callback_hooks, self._undo)
                replace(Patch.CALLBACK_HOOKS, call, "_call_callback_hooks", hooks, self._undo)
                self._replace(call, "_call_teardown_hook", _teardown_hook, Patch.CALLBACK_HOOKS)
                self._replace(find("loops.fit_loop")._FitLoop, "run", partial(_loop_run, training=True))
                self._replace(evaluation, "run", partial(_loop_run, training=False))
                self._replace(evaluation, "reset", _evaluation_reset)
                restorer = find("trainer.connectors.checkpoint_connector")._CheckpointConnector
                self._replace(restorer, "resume_end", _resume_end)
                for owner, name in lr_and_device_monitors.methods(self._namespace):
                    self._replace(
                        owner, name, partial(lr_and_device_monitors.redirected, taker=_taker), Patch.LOGGING_CALLBACKS
                    )

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _replace(self, owner: object, name: str, build: Callable[[Any], Function], patch: Patch = Patch.LOOPS) -> None:
        """Replace a function by what `build` makes of it, until the last run ends.

        A wrapper that someone adds during the run keeps hold of ours, so afterwards ours only passes calls on.
        """
        stock = getattr(owner, name)
        targets = [stock, build(stock)]
        self._undo.callback(targets.pop)

        @wraps(stock, assigned=("__doc__", "__name__"), updated=())
        def ours(*args: object, **kwargs: object) -> object:
            return targets[-1](*args, **kwargs)

        replace(patch, owner, name, ours, self._undo)


_patches = cache(_Patches)


def attach(trainer: Any, namespace: Namespace, run: PatchedRun) -> ExitStack:
    """Route the Trainer's logging to `run`. Closing the result hands it back to whoever had it."""
    undo, replaces = ExitStack(), run.capture.replaces_stock
    _patches(namespace).acquire()
    undo.callback(_patches(namespace).release)

    def take_over(patch: Patch, thing: object, subclass: Callable[[type], type], **attributes: object) -> None:
        for name, value in attributes.items():
            replace(patch, thing, name, value, undo)
        change_class(patch, thing, subclass(getattr(thing, "logfix_stock", type(thing))), undo)

    connector = partial(connector_class, replaces_stock=replaces, passes_batch_idx=namespace.release < (2, 1))
    # `barebones` turns logging off, and stock's `log` says so.
    take_over(
        Patch.CONNECTOR,
        trainer._logger_connector,
        connector,
        logfix_run=run,
        logfix_capture=None if trainer.barebones else run.capture,
    )
    if replaces:
        log_routing.running.append(run.capture)
        undo.callback(log_routing.running.remove, run.capture)
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            take_over(Patch.RESULTS, loop._results, log_routing.results_class, logfix_capture=run.capture)
    return undo
