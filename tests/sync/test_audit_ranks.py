"""Audit mode on several ranks starts no collective among stock's own."""

import pytest
from support import fit, logs


def synced_epoch_value_under_the_rich_bar(lab):
    """Stock syncs a value when it is first read, and the bar reads it on rank 0 alone."""
    values, step = [[1, 3], [10, 30]][lab.rank], logs(sync_dist=True, on_epoch=True, prog_bar=True)
    rows = []
    for logfix in (False, {"mode": "audit"}):
        fit(lab, step, values, lab.callbacks.RichProgressBar(), max_epochs=2, logfix=logfix)
        rows.append(lab.rows)
    return rows, lab.values("t_epoch")


def test_audit_mode_ends_with_stocks_rows_under_the_rich_bar(on_ranks):
    pytest.importorskip("rich")
    ((stock, audited), means), _ = on_ranks(synced_epoch_value_under_the_rich_bar)
    assert means == [(1 + 3 + 10 + 30) / 4] * 2
    assert audited == stock
