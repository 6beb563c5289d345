"""Counters that are kept by hand, and those that are logged with `reduce_fx="cumsum"`."""

import textwrap

import pytest
from applying import Script, mend
from support import EPOCH_ONLY, found

from lightning_logfix._known_faults.lab import data

BUFFER = 'self.register_buffer("tokens", torch.tensor(0))'
ADD = "self.tokens += batch.long().sum()"
LOG = 'self.log("tokens", self.tokens)'
GAINS = [10, 20, 30, 40, 50, 60]
SHARDED = "use_distributed_sampler=True"
LARGE = [2**24, 1, 2, 4, 6, 8]  # stock rounds their totals
TOTALS = [2**24 + 3, 2**24 + 21, 2**25 + 24, 2**25 + 42]  # after every third batch of two epochs


def program(step=(ADD, LOG), start=BUFFER, more="", gains=GAINS, arguments="accumulate_grad_batches=3"):
    body = "\n        ".join(step)
    return f"""
class Model(Module):
    def __init__(self):
        super().__init__()
        {start}

    def training_step(self, batch, batch_idx):
        {body}
        return self.weight * 1

{textwrap.indent(more, "    ")}

Trainer(max_epochs=2, {arguments}).fit(Model(), data({gains}))
"""


def test_a_counter_that_stock_rounds_is_exact_in_fix_mode(lab):
    before, after = mend(lab, program(gains=LARGE), "audit")
    (finding,) = before.findings
    assert (finding.rule, finding.logged, finding.correct) == ("lost-precision", 2**24 + 4, 2**24 + 3)
    assert after.values("tokens") == TOTALS


@pytest.mark.parametrize("hook", ["training_step", "on_train_epoch_end"])
def test_a_rounded_counter_is_exact_in_fix_mode(lab, hook):
    step = ["self.tokens += 2**24 * len(batch) + 1", 'self.log("tokens", self.tokens)']
    more = "" if hook == "training_step" else f"def {hook}(self):\n    {step.pop()}"
    before, after = mend(lab, program(step, "self.tokens = 0", more, 3, ""), mode="audit")
    assert before.rules == ["lost-precision"]
    assert after.values("tokens") == [n * (2**24 + 1) for n in ((3, 6) if more else range(1, 7))]


def at_epoch_end(arguments=""):
    log = f'self.log("tokens", self.tokens.float(){arguments})'
    return program(
        (ADD,), "self.tokens = torch.tensor(0)", more=f"def on_train_epoch_end(self):\n    {log}", arguments=SHARDED
    )


def mended_counters(lab):
    shares = Script(at_epoch_end())(lab)
    before, after = mend(lab, at_epoch_end(", reduce_fx='sum'"))
    return shares.rules, [(f.rule, f.correct) for f in before.findings], after.values("tokens")


def test_counters_of_ranks_are_added_up(on_ranks):
    assert on_ranks(mended_counters)[0] == (["rank-local-value"], [("unsynced-sum", 210)], [210, 420])


def log_totals(self, batch, i, **arguments):
    prefix = "train" if self.training else "val"
    self.log(f"{prefix}_tokens_seen", batch.sum(), reduce_fx="cumsum", **arguments)
    self.log(f"{prefix}_f1_hits", 2**24 + i, reduce_fx="cumsum", on_step=True, on_epoch=True, **arguments)
    self.log(f"{prefix}_loss", batch.sum().item() % 7 / 3, reduce_fx="cumsum", **EPOCH_ONLY, **arguments)


def findings_on_totals(lab, **arguments):
    def step(self, batch, i):
        log_totals(self, batch, i, **arguments)

    monitor = lab.callbacks.EarlyStopping("val_tokens_seen", mode="max")
    trainer = lab.trainer(monitor, accumulate_grad_batches=3, max_epochs=2)
    trainer.fit(lab.module(training_step=step, validation_step=step), data(26, 2), data(6, 2))
    return found(lab)


def test_a_cumsum_has_no_finding(lab):
    assert findings_on_totals(lab) == {}


def synced_and_not(lab):
    quiet = findings_on_totals(lab, sync_dist=True)
    step = ['self.log("tokens", batch.sum(), reduce_fx="cumsum", on_step=False, on_epoch=True)']
    before, after = mend(lab, program(step, arguments=SHARDED))
    return list(quiet), [(f.rule, f.correct) for f in before.findings], after.values("tokens")


def test_a_cumsum_on_several_ranks_needs_sync_dist(on_ranks):
    assert on_ranks(synced_and_not)[0] == ([], [("unsynced-sum", 210)], [210, 420])
