"""A counter that is kept by hand gets `reduce_fx="cumsum"` as its fix, and such a key gets no finding."""

import textwrap

import pytest
from applying import Script, mend
from support import EPOCH_ONLY, found

from lightning_logfix._regression.lab import data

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


def test_the_fix_is_the_users_own_call_with_the_gain(lab):
    before, after = mend(lab, program(gains=LARGE), "audit")
    (finding,) = before.findings
    assert (finding.rule, finding.logged, finding.correct) == ("lost-precision", 2**24 + 4, 2**24 + 3)
    assert "self.log('tokens', batch.long().sum(), reduce_fx='cumsum', sync_dist=True)" in finding.fix
    assert after.values("tokens") == TOTALS


COUNTERS = {
    "clone": {
        "start": "self.tokens = torch.zeros((), dtype=torch.long)",
        "step": (ADD, 'self.log("tokens", self.tokens.clone())'),
    },
    "int": {
        "start": "self.tokens = 0",
        "step": ("self.tokens += int(batch.sum().item())", 'self.log("tokens", torch.tensor(self.tokens))'),
    },
    "class attribute": {"start": "pass", "more": "tokens = 0"},
    "add_": {"step": ("self.tokens.add_(batch.long().sum())", LOG)},
    "assignment": {"step": ("self.tokens = self.tokens + batch.long().sum()", LOG)},
    "variable": {"step": (ADD, "seen = self.tokens", 'self.log("tokens", seen)')},
    "dict": {"step": (ADD, 'self.log_dict({"tokens": self.tokens, "one": 1.0})')},
    "scaled": {
        "step": (
            "self.tokens += batch.long().sum() + batch.long().sum()",
            LOG.replace("self.tokens", "int(self.tokens) / 2"),
        )
    },
    "batch rebound": {"step": (ADD, "batch = batch * 0", LOG)},
    "gain cleared": {"step": ("self.n = batch.long().sum()", "self.tokens += self.n", "self.n = 0", LOG)},
    "gain used up": {"step": ("left = [batch.long().sum()]", "self.tokens += left.pop()", LOG)},
    "some batches": {"step": (ADD, "if batch_idx % 3:", f"    {LOG}")},
    "helper": {"step": ("self.count(batch)", LOG), "more": f"def count(self, batch):\n    {ADD}"},
    "later hook": {"step": (ADD,), "more": f"def on_train_batch_end(self, *_):\n    {LOG}"},
    "restored": {"more": "def on_load_checkpoint(self, checkpoint):\n    self.tokens = checkpoint['tokens']"},
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_the_printed_fix_gives_the_total(lab, kind):
    before, after = mend(lab, program(**COUNTERS[kind], gains=LARGE), "audit")
    assert "cumsum" in before.findings[0].fix
    assert after.values("tokens") == TOTALS


RESET = "def on_train_epoch_start(self):\n    {}"
OTHERS = {
    "assigned in each epoch": {"more": RESET.format("self.tokens = torch.tensor(0)")},
    "zeroed in each epoch": {"more": RESET.format("self.tokens.zero_()")},
    "zeroed through data": {"more": RESET.format("self.tokens.data[...] = 0")},
    "zeroed by name": {"more": RESET.format("setattr(self, 'tokens', torch.tensor(0))")},
    "head start": {"start": BUFFER.replace("0", "5")},
    "best so far": {"step": ("self.tokens = torch.max(self.tokens, batch.long().sum() + 1)", LOG)},
    "moving average": {"step": ("delta = batch.long().sum() + 2**30 - self.tokens", "self.tokens += delta // 2", LOG)},
    "logged first": {"step": (LOG, ADD)},
    "two additions": {"step": (ADD, ADD, LOG)},
    "all ranks already": {"step": (f"{ADD} * self.trainer.world_size", LOG)},
    "two stages": {
        "step": ("self.count(batch)", LOG),
        "more": f"def count(self, batch):\n    {ADD}\ndef validation_step(self, batch, i):\n    self.count(batch)",
    },
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_rising_value_gets_no_cumsum(lab, kind):
    (finding,) = Script(program(**OTHERS[kind], gains=LARGE), "audit")(lab).findings
    assert (finding.rule, "cumsum" in finding.fix) == ("lost-precision", False)


@pytest.mark.parametrize("hook", ["training_step", "on_train_epoch_end"])
def test_a_rounded_counter_is_exact_in_fix_mode(lab, hook):
    step = ["self.tokens += 2**24 * len(batch) + 1", 'self.log("tokens", self.tokens)']
    more = "" if hook == "training_step" else f"def {hook}(self):\n    {step.pop()}"
    before, after = mend(lab, program(step, "self.tokens = 0", more, 3, ""), mode="audit")
    assert before.rules == ["lost-precision"]
    assert "cumsum" in before.findings[0].fix
    assert "needs fix mode" in before.findings[0].fix
    assert after.values("tokens") == [n * (2**24 + 1) for n in ((3, 6) if more else range(1, 7))]


def test_a_validations_counter_leaves_the_sanity_check_out(lab):
    source = """
    class Model(Module):
        samples = 0

        def validation_step(self, batch, batch_idx):
            self.samples += 2**24 * len(batch) + 1

        def on_validation_epoch_end(self):
            self.log("samples", self.samples)

    Trainer(max_epochs=2, num_sanity_val_steps=2).fit(Model(), data(1), data(3))
    """
    assert mend(lab, source, mode="audit")[1].values("samples") == [3 * (2**24 + 1), 6 * (2**24 + 1)]


def at_epoch_end(arguments=""):
    log = f'self.log("tokens", self.tokens.float(){arguments})'
    return program((ADD,), more=f"def on_train_epoch_end(self):\n    {log}", arguments=SHARDED)


def mended_counters(lab):
    outcomes, by_batch = [], 'self.log("tokens", self.tokens.float(), on_step=False, on_epoch=True, reduce_fx="max")'
    for source, mode in [
        (at_epoch_end(), "fix"),
        (at_epoch_end(), "audit"),
        (at_epoch_end(", reduce_fx='sum'"), "fix"),
        (program((ADD, by_batch), arguments=SHARDED), "audit"),
    ]:
        before, after = mend(lab, source, mode)
        outcomes.append(([(f.rule, f.correct) for f in before.findings], after.values("tokens")))
    return outcomes


def test_counters_of_ranks_are_added_up(on_ranks):
    rules = [("rank-local-value", 210), ("rank-local-value", 210), ("unsynced-sum", 210), ("rank-local-value", None)]
    assert on_ranks(mended_counters)[0] == [([rule], [210, 420]) for rule in rules]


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
