import warnings

import pytest
from support import EPOCH_ONLY, fit

from lightning_logfix import LogFixWarning, verify
from lightning_logfix._known_faults.lab import data


def commented(self, batch, i):
    self.log("a_f1", batch.mean(), **EPOCH_ONLY)  # logfix: ignore[batch-averaged-metric]
    self.log(
        "b_f1",
        batch.mean(),  # a reason  #LogFix:Ignore [key-collision, Batch-Averaged-Metric]
        **EPOCH_ONLY,
    )
    self.log_dict(
        {"c_f1": batch.mean()},
        **EPOCH_ONLY,
    )  # logfix: ignore[batch-averaged-metric]
    self.log("d_f1", batch.mean(), **EPOCH_ONLY)  # logfix: ignore[nonfinite-value]
    self.log("f1 # logfix: ignore[batch-averaged-metric]"[:2], batch.mean(), **EPOCH_ONLY)


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_comment_silences_its_rules_on_its_call(lab, mode):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(lab, commented, 2, logfix={"mode": mode})
    assert [finding.key for finding in lab.logfix.findings] == ["d_f1", "f1"]
    assert not [warning for warning in caught if "ignore" in str(warning.message)]


def test_a_comment_without_a_known_rule_draws_a_warning(lab):
    def step(self, batch, i):
        self.log("f1", batch.mean(), **EPOCH_ONLY)  # logfix: ignore[batch-average-metric]
        self.log("clean", batch.mean())  # logfix: ignore

    with pytest.warns(LogFixWarning) as caught:
        fit(lab, step, 2, max_epochs=2)
    first = step.__code__.co_firstlineno
    told = sorted((w.lineno - first, w.filename, str(w.message)) for w in caught if "logfix: ignore" in str(w.message))
    assert [entry[:2] for entry in told] == [(1, __file__), (2, __file__)]
    assert "Did you mean 'batch-averaged-metric'" in told[0][2] and "names no rule" in told[1][2]
    assert len(lab.logfix.findings) == 1


def test_a_comment_covers_a_keys_other_call_and_an_alias_but_not_the_line_below(lab):
    def step(self, batch, i):
        if i == 0:
            self.log("a_f1", batch.mean(), **EPOCH_ONLY)  # LogFix: this is prose
        else:
            self.log("a_f1", batch.mean(), **EPOCH_ONLY)  # logfix ignore[batch-averaged-metric]
        put = self.log
        put(
            "b_f1",
            batch.mean(),
            **EPOCH_ONLY,
        )  # logfix: ignore[batch-averaged-metric]
        # logfix: ignore[batch-averaged-metric]
        self.log("c_f1", batch.mean(), **EPOCH_ONLY)

    with pytest.warns(LogFixWarning) as caught:
        fit(lab, step, 2)
    assert [finding.key for finding in lab.logfix.findings] == ["c_f1"]
    assert [w.lineno - step.__code__.co_firstlineno for w in caught if "comment" in str(w.message)] == [11]


def test_verify_follows_comments(lab):
    def step(self, batch, i):
        self.log("rmse", batch.square().mean().sqrt())  # logfix: ignore[batch-averaged-metric]
        self.log("top", batch.max())  # logfix: ignore[batch-dependent-value]

    result = verify(lab.module(validation_step=step), data([1, 2, 6], 2))
    assert (result.verdicts, result.findings) == ({"rmse": "unstable", "top": "unstable"}, [])
    lab.trainer(logfix={"verify": True, "strict": True}).fit(
        lab.module(validation_step=step), data(1), data([1, 2, 6], 2)
    )
