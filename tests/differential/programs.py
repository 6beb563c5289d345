"""What a generated logging program consists of."""

from dataclasses import MISSING, dataclass, field, fields

import numpy as np
import torch
import torchmetrics

STEP = {"train": "training_step", "validation": "validation_step", "test": "test_step"}
OPTIMIZER_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
DICTS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
NAMES = ("loss", "acc", "score", "tokens", "lr", "best", "f1", "auroc", "rmse", "ppl", "mAP")  # some trigger rules
FORMS = {
    "float": float,
    "int": round,
    "big int": lambda v: 2**24 + round(v),
    "np.float32": np.float32,
    "np.float64": np.float64,
    "np.int64": lambda v: np.int64(round(v)),
    "tensor": torch.tensor,
    "tensor[1]": lambda v: torch.tensor([v]),
    "grad tensor": lambda v: torch.tensor(v, requires_grad=True) * 1,
    "double tensor": lambda v: torch.tensor(v, dtype=torch.float64),
    "half tensor": lambda v: torch.tensor(v, dtype=torch.float16),
    "int tensor": lambda v: torch.tensor(round(v)),
}
METRICS = {
    "mean": torchmetrics.MeanMetric,
    "sum": torchmetrics.SumMetric,
    "max": torchmetrics.MaxMetric,
    "rmse": lambda: torchmetrics.MeanSquaredError(squared=False),
    "collection": lambda: torchmetrics.MetricCollection(
        {"mae": torchmetrics.MeanAbsoluteError(), "mse": torchmetrics.MeanSquaredError()}
    ),
    "vector": lambda: torchmetrics.classification.MulticlassRecall(3, average=None),
}


class Brief:
    def __repr__(self):
        """Without the defaults, so that a description is short enough to read."""
        defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(self)}
        shown = (f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name])
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Value(Brief):
    """A `self.log` call with a plain value."""

    name: str
    stage: str
    hook: str
    form: str
    arguments: dict = field(default_factory=dict)
    in_callback: bool = False
    log_dict: bool = False  # logs a second key too
    size: str | None = None  # `batch_size` as an "int" or a "tensor"
    when: str = "always"  # or "sometimes", "first batch", "even epochs", "late", "twice", "by rank", "rank 0"
    nonfinite: str | None = None  # now and then "nan" or "inf", or "empty": NaN with `batch_size=0`


@dataclass(frozen=True, repr=False)
class Meter(Brief):
    """A Metric that a stage's step feeds. Meters with one `attribute` share it."""

    name: str
    stage: str
    attribute: str
    kind: str
    feed: str  # "forward" or "update"
    logs: str  # in the step: "object", "result", "running"; at the epoch's end: "object at end", "compute"
    arguments: dict = field(default_factory=dict)
    reset: bool = False  # at the epoch's end


@dataclass(frozen=True, repr=False)
class Cut(Brief):
    """Where the first part leaves a checkpoint."""

    kind: str  # ModelCheckpoint by "step" or "epoch", "save" from a hook, "crash", or "stop" by `max_steps`
    at: int  # picks the file, the hook's call or the step
    hook: str | None = None
    ranks: int = 1  # of the resumed run


@dataclass(frozen=True, repr=False)
class Program(Brief):
    seed: int
    mode: str
    ranks: int
    sites: tuple
    batches: dict  # for each stage, the number of batches in each dataloader
    batch_size: int
    trainer: dict
    options: dict = field(default_factory=dict)
    monitors: tuple = ()  # (kind, arguments)
    bar: str | None = None
    reads: tuple = ()  # the hooks that read the Trainer's dicts
    manual: bool = False
    data: str = "plain"  # or "stateful", "time-major"
    stop_at: int | None = None  # the step that sets `should_stop`
    before: tuple = ()  # calls of the Trainer before the fit
    after: tuple = ()
    cut: Cut | None = None
    on_rank_zero: tuple = ()  # (hook, "read" or "dump"): what a callback does on that rank alone

    def describe(self):
        return "\n".join([repr(Program(**{**vars(self), "sites": ...})), *(f"  {site}" for site in self.sites)])


def per_batch(hook):
    return "batch" in hook or not hook.endswith(("_start", "_end"))
