"""A logger that, like DVCLive's, sends a row on only for certain calls of `log_metrics`."""

import traceback

import pytest
from support import L, fit, logs

CALLERS = {"update_train_step_metrics", "update_train_epoch_metrics", "log_eval_end_metrics"}


class ByCaller(L.loggers.Logger):
    """Syncs a row if one of Lightning's own writes is on the stack. It takes no `sync` argument."""

    name, version = "syncing", 0

    def __init__(self):
        super().__init__()
        self.synced, self.unsynced = [], []

    def log_hyperparams(self, *arguments, **named): ...

    def log_metrics(self, metrics, step=None):
        self.take(metrics, told=False)

    def take(self, metrics, told):
        syncs = told or any(frame.f_code.co_name in CALLERS for frame, _ in traceback.walk_stack(None))
        (self.synced if syncs else self.unsynced).extend(item for item in metrics.items() if item[0] != "epoch")


class ByCallerOrArgument(ByCaller):
    def log_metrics(self, metrics, step=None, sync=False):
        self.take(metrics, told=sync)


@pytest.mark.parametrize("kind", [ByCaller, ByCallerOrArgument])
@pytest.mark.parametrize("logfix", [False, True], ids=["stock", "fix"])
def test_every_row_syncs(lab, kind, logfix):
    logger = kind()
    fit(lab, logs(on_epoch=True), [1, 3], validation=[10, 30], max_epochs=2, logger=logger, logfix=logfix)
    assert logger.synced == [("t_step", 1), ("t_step", 3), ("v", 20), ("t_epoch", 2)] * 2
    assert logger.unsynced == []
