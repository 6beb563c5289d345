"""`self.log` in a hook that cannot log is refused for its true cause."""

import pytest
from support import Misconfiguration, callback, fit

from lightning_logfix._known_faults.lab import data


def refusal_in_on_exception(lab, logfix):
    errors = []

    def on_exception(self, trainer, module, exception):
        with pytest.raises((Misconfiguration, RuntimeError)) as refusal:
            module.log("failed", 1.0)
        errors.append(refusal.value)

    with pytest.raises(ZeroDivisionError):
        fit(lab, lambda *_: 1 / 0, 1, callback(on_exception=on_exception), logfix=logfix)
    return errors[0]


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_on_exception_is_refused_in_stocks_words(lab, mode):
    stock, ours = refusal_in_on_exception(lab, False), refusal_in_on_exception(lab, {"mode": mode})
    assert type(ours) is type(stock)
    assert str(stock) in str(ours)
    assert "on_exception" in str(ours)
    assert "predict" not in str(ours)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_validation_end"])
def test_other_hooks_of_a_fit_do_not_blame_predict(lab, hook):
    with pytest.raises(Misconfiguration, match=hook) as refusal:
        fit(lab, lambda *_: None, 1, validation=1, module={hook: lambda self: self.log("late", 1.0)})
    assert "`predict`" not in str(refusal.value)


def test_predict_is_blamed_in_predict(lab):
    with pytest.raises(Misconfiguration, match="`predict` hooks cannot log"):
        lab.trainer().predict(lab.module(predict_step=lambda self, *_: self.log("p", 1.0)), data(1))
