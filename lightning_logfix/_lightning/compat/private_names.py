"""Lists the private names of Lightning and torchmetrics that LogFix uses, and finds those that are missing.

A test holds the lists against the source.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torchmetrics import MetricTracker, SumMetric

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.patching.logger_connector import REPLACED

_EPOCH_LOOP = "fit_loop.epoch_loop"
_EVALUATION_LOOPS = (f"{_EPOCH_LOOP}.val_loop", "validate_loop", "test_loop")
_IN_TRAINER = {
    "": ("_evaluation_loop", "_results", "_run"),
    "_callback_connector": ("_attach_model_logging_functions", "_attach_model_callbacks"),
    "fit_loop": ("_can_stop_early", "_combined_loader", "_data_fetcher"),
    _EPOCH_LOOP: (
        "_batches_that_stepped",
        "_is_training_done",
        "_num_ready_batches_reached",
        "_should_accumulate",
        "_should_check_val_fx",
        "_results",
        "total_batch_idx",
        "batch_progress.current.ready",
        "batch_progress.current.processed",
    ),
    **dict.fromkeys(
        _EVALUATION_LOOPS,
        (
            "_combined_loader",
            "_evaluation_step",
            "_logged_outputs",
            "_results",
            "max_batches",
            "skip",
            "batch_progress.current.completed",
        ),
    ),
    "lightning_module": ("_current_fx_name", "_trainer"),
    "_logger_connector": ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", *REPLACED),
    "_checkpoint_connector": ("_loaded_checkpoint",),
    "profiler": ("_write_stream",),
}
_IN_MODULES = {
    "trainer.call": ("_call_callback_hooks", "_call_teardown_hook"),
    "trainer.connectors.logger_connector": ("_LoggerConnector",),
    "trainer.connectors.logger_connector.fx_validator": ("_FxValidator.check_logging_and_get_default_levels",),
    "trainer.connectors.data_connector": ("DistributedSamplerWrapper",),
    "loops.evaluation_loop": ("_EvaluationLoop.run", "_EvaluationLoop.reset"),
    "trainer.connectors.checkpoint_connector": ("_CheckpointConnector.resume_end",),
    "loops.fit_loop": ("_FitLoop.run",),
    "profilers.profiler": ("log",),
    "utilities.combined_loader": ("CombinedLoader.flattened",),
    "utilities.data": ("extract_batch_size",),
    "utilities.model_helpers": ("is_overridden",),
}
_IN_CALLBACKS_AND_LOGGERS = {
    "ModelCheckpoint": (
        "_every_n_train_steps",
        "_last_global_step_saved",
        "_monitor_candidates",
        "_should_save_on_train_epoch_end",
        "_train_time_interval",
        "_defer_save_until_validation",
    ),
    "EarlyStopping": ("_check_on_train_epoch_end",),
    "CSVLogger": ("_prefix", "_experiment", "_fs", "_version"),
    "TensorBoardLogger": ("_prefix", "_default_hp_metric", "_fs"),
    "WandbLogger": ("_prefix", "_wandb_init"),
}
_IN_METRIC: tuple[str, ...] = ("_computed", "_defaults", "_forward_cache", "_reductions", "_update_count")
_IN_METRIC += ("_enable_grad", "_should_unsync", "_sync_dist", "_to_sync")
# Older releases lack these, and LogFix does without them there.
_SINCE = {"_load_combined_loader_states": (2, 2), "_restart_stage": (2, 5), "_defer_save_until_validation": (2, 6)}


def missing(trainer: Any, namespace: Namespace) -> list[str]:
    """Return the listed names that this Lightning lacks.

    A callback or a logger is named by its own class, which may be the user's.
    """
    return [
        f"{label}.{path}"
        for label, owner, paths in _owners(trainer, namespace)
        for path in paths
        if namespace.release >= _SINCE.get(path.rpartition(".")[2], ()) and not _has(owner, path)
    ]


def missing_in_metric() -> list[str]:
    """Return the listed names that the installed torchmetrics lacks."""
    metric = SumMetric()
    found = [f"Metric.{name}" for name in _IN_METRIC if not _has(metric, name)]
    is_known = _has(MetricTracker(metric, maximize=True), "_increment_called")
    return found if is_known else [*found, "MetricTracker._increment_called"]


def _owners(trainer: Any, namespace: Namespace) -> Iterator[tuple[str, object, tuple[str, ...]]]:
    for part, names in _IN_TRAINER.items():
        yield "Trainer", trainer, tuple(f"{part}.{name}".lstrip(".") for name in names)
    yield "Trainer", trainer, ("fit_loop._load_combined_loader_states", f"{_EPOCH_LOOP}.val_loop._restart_stage")
    for name, paths in _IN_MODULES.items():
        try:
            module = namespace.module(name)
        except ImportError:
            module = None
        yield name, module, paths
        if combined := getattr(module, "CombinedLoader", None):
            yield "CombinedLoader", combined([]), ("_mode",)
    for thing in (*trainer.callbacks, *trainer.loggers):
        for name, paths in _IN_CALLBACKS_AND_LOGGERS.items():
            stock = getattr(namespace.root.callbacks, name, None) or getattr(namespace.root.loggers, name, ())
            if isinstance(thing, stock):
                yield type(thing).__name__, thing, paths


def _has(owner: object, path: str) -> bool:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    return inspect.getattr_static(owner, name, _has) is not _has
