"""The callback that users add."""

import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lightning_logfix import _env_and_pyproject
from lightning_logfix._audit.rules import RULES, checked_ignores
from lightning_logfix._capture.key_overrides import checked_overrides
from lightning_logfix._checkpoint import codec
from lightning_logfix._history_queries import as_dataframe, best_point
from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.compat.release_check import check
from lightning_logfix._lightning.distributed import spawn
from lightning_logfix._lightning.loggers import protect_csv_before_setup
from lightning_logfix._lightning.patching.trainer_hooks import run_of
from lightning_logfix._lightning.run.audit_mode import AuditRun
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._lightning.run.fix_mode import FixRun
from lightning_logfix._lightning.run.tested_epoch_and_step import tested_weights
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer.private_attributes import trainer_of
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.changes import Change, Changes
from lightning_logfix._types.epoch_history import History, HistoryPoint
from lightning_logfix._types.errors_and_warnings import LogFixError, warn
from lightning_logfix._types.findings import Finding, Revision
from lightning_logfix._types.options import Options
from lightning_logfix._types.trainer_records import Weights

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from pandas import DataFrame
else:
    Callback = namespace.callback_base()

_STATE_KEY = "LogFix"
_instances: "weakref.WeakValueDictionary[str, LogFix]" = weakref.WeakValueDictionary()


class LogFix(Callback):
    """Reduces everything passed to `self.log`, and reports the mistakes that only the user can mend.

    Args:
        mode: "fix" replaces stock's numbers. "audit" changes nothing, and also reports what "fix" would change.
        x_axis: The x of every curve of a fit: the global "step", the training "samples" of all ranks so far, or the
            value of the logged key with this name.
        epoch_axis: The x axis of epoch values. "epoch" is the epoch in every logger, and "step" is `x_axis`. "auto"
            is the epoch in TensorBoard, MLflow and W&B, unless you have set `x_axis`.
        loader_names: With a dict of dataloaders, end keys in its names: "acc/ood" for "acc/dataloader_idx_1".
        step_values: What a write holds: each key's "latest" step, the "mean" of the steps since the last write,
            or "all" of them.
        writes: With "background", a thread waits for the values and calls the loggers, which must be safe there.
        nonfinite: NaN and inf: "keep" them in reductions, "skip" them, or "raise" at the next write.
        keys: `self.log` arguments to override, by glob on the name: `{"*RMSE": {"reduce_fx": "rms"}}`.
        sync: With "auto", epoch means, minima and maxima from batch-level hooks cover all ranks. With
            "explicit", only keys with `sync_dist=True` do.
        drop_padding: Count the samples that `DistributedSampler` repeats in validation and test once. With
            False, all ranks run stock's batches and the repeats count. By default it is on in fix mode.
        ignore: Findings to leave out, as "rule" or "rule:key-glob".
        strict: Raise `LogFixError` when a run ends with a certain finding. It turns `verify` on, unless that is False.
        verify: When a run ends, run `verify` on its dataloaders, and add to the findings.
    """

    __module__ = "lightning_logfix"  # where a pickle finds it

    def __init__(
        self,
        *,
        mode: Literal["fix", "audit"] = "fix",
        epoch_axis: Literal["auto", "epoch", "step"] = "auto",
        step_values: Literal["latest", "mean", "all"] = "latest",
        nonfinite: Literal["keep", "skip", "raise"] = "keep",
        keys: Mapping[str, Mapping[str, Any]] | None = None,
        sync: Literal["auto", "explicit"] = "auto",
        drop_padding: bool | None = None,
        ignore: Sequence[str] | None = None,
        strict: bool = False,
        verify: bool | None = None,
        x_axis: str = "step",
        loader_names: bool = False,
        writes: Literal["inline", "background"] = "inline",
    ) -> None:
        super().__init__()
        overrides, ignores = checked_overrides(keys), checked_ignores(ignore)
        self._options = Options(
            mode=mode,
            epoch_axis=epoch_axis,
            step_values=step_values,
            nonfinite=nonfinite,
            sync=sync,
            drop_padding=mode == "fix" if drop_padding is None else drop_padding,
            strict=strict,
            keys=overrides,
            ignore=ignores,
            verify=verify,
            x_axis=x_axis,
            loader_names=loader_names,
            writes=writes,
        )
        self._state = CallbackState()
        self._runs: list[Run] = []
        self._register(copied_from="")

    @property
    def history(self) -> History:
        """Each key's epoch values, as points with `.epoch`, `.step` and `.value`."""
        return self._state.history

    @property
    def findings(self) -> list[Finding]:
        """What the audit has found, one per rule and key."""
        return list(self._state.findings.values())

    @property
    def changes(self) -> list[Change]:
        """What fix mode has done differently from stock, as items with `.key` and `.reason`."""
        return list(self._state.changes.values())

    def best(self, key: str, mode: Literal["min", "max"]) -> HistoryPoint:
        """Return the key's best point in `history`, the first of equals. NaN is never best."""
        return best_point(self.history, key, mode)

    def to_dataframe(self) -> "DataFrame":
        """Return `history` as a table: a row per epoch or validation, and columns `epoch`, `step` and each key."""
        return as_dataframe(self.history)

    @property
    def state_key(self) -> str:
        self._meet_new_trainer()
        return _STATE_KEY

    def _meet_new_trainer(self) -> None:
        """Protect the CSV files of a Trainer that is being built, in fix mode.

        `Trainer(...)` reads `state_key`. No hook comes that early, and the user's next line may erase a CSV file.
        """
        trainer, loggers = protect_csv_before_setup.trainer_being_built()
        if trainer is not None and self._options.fixes and _in_charge(trainer) is self:
            protect_csv_before_setup.guard_new(trainer, loggers)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # Lightning binds `log` as a run starts. No hook comes before it has had CSVLogger erase its file.
        trainer = trainer_of(getattr(value, "__self__", None)) if name == "log" else None
        if trainer is not None and self._options.fixes and _in_charge(trainer) is self:
            protect_csv_before_setup.before_setup(trainer)

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        for earlier in [run_of(trainer), *reversed(self._runs)]:
            if isinstance(earlier, Run) and not earlier.is_running():
                earlier.detach()
        lightning, words = namespace.of(trainer), _env_and_pyproject.from_variable()
        options = self._options.with_environment(words or {})
        try:
            check(trainer, lightning)
        except LogFixError as error:
            if options.fixes or options.strict:
                raise
            warn(f"This run is not audited. {error}", never_raise=True)
            return
        view, self._state = TrainerView(trainer, lightning), self._state.for_run(trainer, fitting=stage == "fit")
        rules = [rule for rule in RULES.values() if options.mode in rule.modes]
        run = (FixRun if options.fixes else AuditRun)(view, self, options, self._state, rules)
        run.reporting.always_prints = words is not None or isinstance(self, LogFixFromEnvironment)
        if options.verify and not view.predicting:
            run.verify = partial(self._verify, run)
        run.attach(on_end=lambda: self._end_run(run))
        self._runs.append(run)

    def _verify(self, run: Run) -> Revision:
        from lightning_logfix._verify.after_run import verify_run  # few runs need it

        return verify_run(run)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state for a checkpoint. No collective runs, so any rank may ask."""
        saved = self._runs[-1].checkpoint_state() if self._runs else self._state.saved(self._state.progress)
        return self._state.encoder.encode(saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._runs and not self._runs[-1].view.fitting:
            return
        try:
            saved = codec.decode(state_dict)
        except LogFixError as error:
            if self._options.fixes:
                raise
            warn(f"LogFix's audit starts with an empty history. {error}", never_raise=True)
            return
        if self._runs:
            self._runs[-1].load(saved)
        else:
            self._state = CallbackState(progress=saved.progress, loaded_by_hand=True)
            self._state.load(saved)

    def _end_run(self, run: Run) -> None:
        self._runs.remove(run)
        if self._runs:  # it ran inside a hook of another, which goes on
            self._state = self._runs[-1].state
            for slot, finding in run.state.findings.items():
                self._state.findings.setdefault(slot, finding)
            self._state.changes.update({**run.state.changes, **self._state.changes})
        # A spawned worker holds a copy of the parent's callback, and a forked one the callback itself.
        home = self._copied_from if self._pid == os.getpid() else self._token
        fit = tested_weights(run.view, run.state, run.options.x_axis) if run.view.fitting else None
        spawn.send_home(run.view.trainer, _deliver, home, fit, self.history, self._state.findings, self._state.changes)

    def _register(self, copied_from: str) -> None:
        self._token, self._pid, self._copied_from = uuid.uuid4().hex, os.getpid(), copied_from
        _instances[self._token] = self

    def __getstate__(self) -> dict[str, object]:
        # Lightning's `log` and `log_dict` attributes would drag the whole module along.
        attributes = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**attributes, "_runs": [], "_options": dict(vars(self._options)), "_state": self._state.to_plain()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if isinstance(attributes["_options"], dict):
            self._options, self._state = Options(**attributes["_options"]), CallbackState.of(attributes["_state"])
        else:  # from 0.2.0, or from 0.1.0, which called it `_memory`
            self._state = vars(self).pop("_memory", None) or self._state
        if vars(self).pop("_from_environment", False):
            self.__class__ = LogFixFromEnvironment
        self._register(copied_from=self._token)


def _in_charge(trainer: Any) -> LogFix | None:
    """Return the Trainer's LogFix, preferring one from the code to one from the `LOGFIX` variable."""
    present = [callback for callback in trainer.callbacks if isinstance(callback, LogFix)]
    return min(present, key=lambda callback: isinstance(callback, LogFixFromEnvironment), default=None)


def _deliver(
    token: str, fit: Weights | None, history: History, findings: dict[tuple[str, str], Finding], changes: Changes
) -> None:
    """Store the results of a run in a worker process on the parent's callback, which `token` names."""
    if (callback := _instances.get(token)) is not None:
        state, fitted = callback._state, fit is not None
        state.spawned_fit = fit or state.spawned_fit
        state.history, state.findings = history, findings if fitted else {**state.findings, **findings}
        state.changes = changes if fitted else {**state.changes, **changes}


class LogFixFromEnvironment(LogFix):
    """The callback that the `LOGFIX` variable adds. It leaves the Trainer if another LogFix is there."""

    _in_charge = False

    @property
    def state_key(self) -> str:
        self._meet_new_trainer()
        # The Trainer refuses two callbacks with one key, before this one has a chance to leave.
        return _STATE_KEY if self._in_charge else f"{_STATE_KEY}[{self._token}]"

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        in_charge = _in_charge(trainer) or self
        self._in_charge = self is in_charge
        if self._in_charge:
            super().setup(trainer, pl_module, stage)
        else:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            if trainer.is_global_zero:
                self._warn_of_a_changed_gate(in_charge)

    def __reduce__(self) -> tuple[object, ...]:
        return LogFix, (), {**self.__getstate__(), "_from_environment": True}  # a pickle names only public classes

    def _warn_of_a_changed_gate(self, callback: LogFix) -> None:
        """Warn if the Trainer's own LogFix loses `strict`, `verify` or `ignore` from this one's settings.

        The LogFix in the code takes only `strict` and `verify`, and those only from the variable itself.
        """
        words = _env_and_pyproject.from_variable() or {}
        ours, theirs = self._options, callback._options.with_environment(words)
        lost = ["strict"] * (ours.strict and not theirs.strict)
        lost += ["verify"] * (ours.verify not in (None, theirs.verify) and "verify" not in words)
        lost += ["ignore"] * (ours.strict and not set(ours.ignore) <= set(theirs.ignore))
        if lost:
            warn(
                f"The Trainer has its own LogFix, which does not take {' or '.join(map(repr, lost))} from LOGFIX's"
                " settings. Pass it to `LogFix(...)`. 'strict' and 'verify' also apply as words of the variable.",
                never_raise=True,
            )
