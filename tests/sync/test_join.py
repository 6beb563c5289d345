"""`torch.distributed.algorithms.Join` lets ranks train on different numbers of batches."""

import contextlib
from unittest import mock

from support import EPOCH_ONLY, logs
from torch.distributed.algorithms import Join

from lightning_logfix import LogFixError
from lightning_logfix._known_faults.lab import data


def fit_in_join(lab, values, logfix, step):
    joins = contextlib.ExitStack()
    module = lab.module(
        training_step=step,
        on_train_epoch_start=lambda self: joins.enter_context(Join([self.trainer.strategy.model])),
        on_train_epoch_end=lambda self: joins.close(),
    )
    trainer = lab.trainer(logfix=logfix, max_epochs=2)
    # Newer releases broadcast in each batch whether SIGTERM has come, and so hang by themselves.
    with mock.patch.object(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", create=True):
        trainer.fit(module, data(values))
    return module.weight.item(), lab.rows


def uneven(lab):
    seen = []
    for step in (logs(on_epoch=True), lambda *_: None):
        values = [3, 6][lab.rank]
        runs = [fit_in_join(lab, values, logfix, step) for logfix in (False, {"mode": "audit"})]
        try:
            runs.append(fit_in_join(lab, values, True, step))
        except LogFixError as error:
            runs.append(str(error))
        seen.append(runs)
    return seen


def test_uneven_join_ends_in_audit_mode_and_is_refused_in_fix_mode(on_ranks):
    for seen in on_ranks(uneven):
        for stock, audited, refusal in seen:
            assert stock[0] == -2 * (3 + 3 / 2)  # a rank that has joined adds a gradient of zero
            assert audited == stock
            assert all(part in refusal for part in ("`Join`", "3, 6", "mode='audit'"))


def even(lab):
    weight, _ = fit_in_join(lab, [[1, 2, 3], [10, 20, 30]][lab.rank], True, logs(**EPOCH_ONLY))
    return weight, lab.values("t")


def test_even_join_works_in_fix_mode(on_ranks):
    assert on_ranks(even) == [(-6, [11, 11])] * 2
