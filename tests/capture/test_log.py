"""`self.log` with all its arguments and kinds of value, and what it refuses."""

import math

import numpy as np
import pytest
import torch
from support import EPOCH_ONLY, RELEASE, Misconfiguration, callback, fit, logs
from torchmetrics import MeanMetric

from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

VALUES = [
    3,
    2.5,
    True,
    np.float32(1.5),
    np.int64(7),
    torch.tensor([[2.0]]),
    torch.tensor(True),
    torch.tensor(5, dtype=torch.uint8),
    torch.tensor(1.5, dtype=torch.bfloat16),
    torch.tensor(1.5, dtype=torch.float16),
    torch.tensor(0.1, dtype=torch.float64),
    torch.nn.Parameter(torch.tensor(4.0)),
]


def snapshot(trainer):
    described = {name: (float(v), v.dtype, v.shape) for name, v in trainer.callback_metrics.items()}
    logged = {name: (float(v), v.dtype) for name, v in trainer.logged_metrics.items()}
    return described, logged, {name: (pytest.approx(v), type(v)) for name, v in trainer.progress_bar_metrics.items()}


@pytest.mark.skipif(RELEASE < (2, 1), reason="stock 2.0 keeps some integer and half dtypes")
def test_values_and_dtypes_are_stocks(lab):
    def step(self, batch, i):
        for n, value in enumerate(VALUES):
            self.log(f"k{n}", value, on_step=True, on_epoch=True, prog_bar=True)

    stock, ours = (snapshot(fit(lab, step, 2, logfix=logfix)) for logfix in (False, True))
    assert ours == stock
    assert len(ours[0]) == 3 * len(VALUES)
    assert {type(value) for _, row in lab.rows for name, value in row.items() if name != "epoch"} == {float}


BATCH_HOOKS = [
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_batch_start",
    "on_validation_batch_end",
]
EPOCH_HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_epoch_end",
]


def test_every_hook_of_modules_and_callbacks_writes_stocks_rows(lab):
    def run(logfix):
        hooks = BATCH_HOOKS + EPOCH_HOOKS
        module = {h: lambda self, *_, h=h, **__: self.log(f"m_{h}", float(self.global_step)) for h in hooks}
        own = {h: lambda self, trainer, *_, h=h, **__: self.log(f"c_{h}", float(trainer.global_step)) for h in hooks}
        arguments = {"max_epochs": 2, "num_sanity_val_steps": 1, "logfix": logfix}
        trainer = fit(lab, logs(), 3, callback(**own), validation=2, module=module, **arguments)
        return lab.rows, snapshot(trainer)

    (stock_rows, stock), (rows, ours) = run(False), run(True)
    assert (rows, ours) == (stock_rows, stock)
    assert len(ours[0]) == 2 * len(BATCH_HOOKS + EPOCH_HOOKS) + 2


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_several_dataloaders_return_what_stock_returns(lab, stage):
    prefix = {"validate": "validation", "test": "test"}[stage]

    def step(self, batch, i, dataloader_idx):
        self.log("v", batch.mean(), on_step=True)
        self.log(f"own{dataloader_idx}", batch.mean(), add_dataloader_idx=False)
        self.log("unlisted", 1.0, logger=False)

    def run(logfix):
        model = lab.module(**{f"{prefix}_step": step, f"on_{prefix}_epoch_end": lambda self: self.log("end", 9.0)})
        trainer = lab.trainer(logfix=logfix)
        return getattr(trainer, stage)(model, [data([1, 2, 6], 2), data([5])]), lab.rows, snapshot(trainer)

    stock, ours = run(False), run(True)
    assert ours == stock
    assert ours[0][0] == {"v_epoch/dataloader_idx_0": 3, "own0": 3, "end": 9}


@pytest.mark.parametrize("through_dict", [False, True])
def test_value_is_copied_at_the_call(lab, through_dict):
    def step(self, batch, i):
        loss, size = self.weight * 0 + batch.mean(), torch.tensor(i + 1)
        if through_dict:
            self.log_dict({"ce": loss, "count": i, "half": loss.half()}, on_epoch=True, batch_size=i + 1)
        else:
            self.log("ce", loss, on_epoch=True, batch_size=size)
        loss += 100
        size += 100
        return loss

    fit(lab, step, [1, 4, 7])
    assert (lab.values("ce_step"), lab.values("ce_epoch")) == ([1, 4, 7], [5])


def test_handed_out_tensors_never_change(lab):
    kept = []
    reader = callback(on_train_batch_end=lambda self, trainer, *_: kept.append(trainer.callback_metrics["t"]))
    fit(lab, logs(on_epoch=True), 200, reader)
    assert [tensor.item() for tensor in kept] == list(range(200))


def test_reading_in_mid_batch_sees_the_call_and_counts_it_once(lab):
    def step(self, batch, i):
        for value in (1.0, 3.0):
            self.log("t", batch.mean() + value, on_epoch=True)
            assert self.trainer.callback_metrics["t"] == batch.mean() + value

    fit(lab, step, [0, 10])
    assert (lab.values("t_step"), lab.values("t_epoch")) == ([3, 13], [7])


def test_users_own_entries_stay_and_a_kept_dict_survives_test(lab):
    def epoch_end(self):
        self.trainer.callback_metrics["twice"] = self.trainer.callback_metrics["v"] * 2
        self.trainer.logged_metrics["note"] = 1

    module = {"on_validation_epoch_end": epoch_end, "test_step": logs("tested")}
    trainer = fit(lab, logs(), 1, validation=[2, 4], module=module, num_sanity_val_steps=1)
    kept = trainer.callback_metrics
    assert trainer.logged_metrics["note"] == 1
    trainer.test(trainer.lightning_module, data([1]), verbose=False)
    assert kept == {"t": 0, "v": 3, "twice": 6}
    assert trainer.callback_metrics == {"tested": 1}


def test_sanity_check_reaches_no_logger_monitor_or_history(lab):
    seen = []
    module = {
        "validation_step": lambda self, *_: self.log("v", 99.0 if self.trainer.sanity_checking else 1.0, on_step=True),
        "on_train_start": lambda self: seen.append(dict(self.trainer.callback_metrics)),
    }
    fit(lab, logs(), 1, validation=2, module=module, num_sanity_val_steps=2)
    assert seen == [{}]
    assert (lab.values("v_step"), lab.values("v_epoch")) == ([1, 1], [1])
    assert [point.value for point in lab.logfix.history["v"]] == [1]


def test_python_numbers_stay_exact(lab):
    def step(self, batch, i):
        self.log("big", 2**60 + i, reduce_fx="sum", **EPOCH_ONLY)
        self.log("small", 0.1, batch_size=3)
        self.log("mixed", batch.mean() if i else 3, **EPOCH_ONLY)

    fit(lab, step, [0, 5])
    assert (lab.values("big"), lab.values("small"), lab.values("mixed")) == ([2**61 + 1], [0.1, 0.1], [4])


def test_many_keys_and_many_calls_in_one_batch(lab):
    def step(self, batch, i):
        for n in range(300):
            self.log(f"k{n}", batch.mean() + n, **EPOCH_ONLY)
            self.log("repeated", torch.tensor(float(n)), on_epoch=True)

    trainer = fit(lab, step, [0, 2])
    assert [trainer.callback_metrics[f"k{n}"] for n in range(300)] == list(range(1, 301))
    assert (lab.values("repeated_step"), lab.values("repeated_epoch")) == ([299, 299], [149.5])


def test_bf16_autocast_accumulates_in_higher_precision(lab):
    fit(lab, lambda s, b, i: s.log("n", b.bfloat16(), reduce_fx="sum", **EPOCH_ONLY), [1] * 300, precision="bf16-mixed")
    assert lab.values("n") == [300]


def test_no_host_read_between_writes_even_with_readers(lab):
    reads, marks = HostReads(), []

    def step(self, batch, i):
        marks.append(reads.count)
        self.log("t", batch.mean(), on_epoch=True, prog_bar=True, batch_size=batch.sum())
        self.log_dict({"a": batch.mean(), "b": 1.0}, on_epoch=True, reduce_fx="rms")
        assert "t" in self.trainer.callback_metrics

    with reads:
        fit(lab, step, range(1, 202), log_every_n_steps=50, accumulate_grad_batches=2)
    assert marks[200] - marks[1] == 2


def test_dataloader_iter_step_needs_batch_size(lab):
    def run(**arguments):
        model = lab.module()

        def training_step(self, dataloader_iter):
            batch = next(dataloader_iter)
            self.log("t", (batch[0] if RELEASE >= (2, 1) else batch).mean(), **EPOCH_ONLY, **arguments)
            return self.weight * 1

        type(model).training_step = training_step
        lab.trainer().fit(model, data([1, 3]))

    run(batch_size=1)
    assert lab.values("t") == [2]
    with pytest.raises(Misconfiguration, match="batch_size"):
        run()


def test_fast_dev_run_and_barebones(lab):
    assert fit(lab, logs(), [4], validation=[2], fast_dev_run=True).callback_metrics == {"t": 4, "v": 2}
    with pytest.warns(UserWarning, match="barebones"):
        unset = dict.fromkeys(("logger", "log_every_n_steps", "num_sanity_val_steps"))
        assert fit(lab, logs(), 2, barebones=True, **unset).callback_metrics == {}


def test_epoch_cut_short_by_batch_start_keeps_its_values(lab):
    fit(lab, logs(**EPOCH_ONLY), [1, 3, 50], module={"on_train_batch_start": lambda s, b, i: -1 if i == 2 else None})
    assert lab.values("t") == [2]


REFUSED = {
    "vector": ("training_step", lambda s: s.log("k", torch.zeros(3))),
    "empty": ("training_step", lambda s: s.log("k", torch.zeros(0))),
    "dict": ("training_step", lambda s: s.log("k", {"a": {"b": "high"}})),
    "string": ("training_step", lambda s: s.log("k", "high")),
    "none": ("training_step", lambda s: s.log_dict({"k": None})),
    "array": ("training_step", lambda s: s.log("k", np.zeros(1))),
    "no level": ("training_step", lambda s: s.log("k", 1.0, on_step=False, on_epoch=False)),
    "reduce_fx": ("training_step", lambda s: s.log("k", 1.0, reduce_fx=torch.median)),
    "suffix": ("training_step", lambda s: s.log("k/dataloader_idx_0", 1.0)),
    "two ways": ("training_step", lambda s: (s.log("k", 1.0), s.log("k", 1.0, prog_bar=True))),
    "stray metric": ("training_step", lambda s: s.log("k", MeanMetric())),
    "step in epoch hook": ("on_train_epoch_end", lambda s: s.log("k", 1.0, on_step=True)),
    "closed hook": ("on_fit_start", lambda s: s.log("k", 1.0)),
    "setup": ("setup", lambda s: s.log("k", 1.0)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_have_stocks_type_and_name_the_key(lab, case):
    hook, call = REFUSED[case]
    errors = []
    for logfix in (False, True):
        with pytest.raises((ValueError, Misconfiguration)) as caught:
            lab.trainer(logfix=logfix).fit(lab.module(**{hook: lambda self, *_, **__: call(self)}), data(1))
        errors.append(caught.value)
    assert type(errors[1]) is type(errors[0])
    assert all(text in str(errors[1]) for text in ("'k", hook, "test_log.py:"))


def test_predict_and_unknown_batch_sizes_are_refused(lab):
    with pytest.raises(Misconfiguration, match="predict"):
        lab.trainer().predict(lab.module(predict_step=logs()), data(1))
    with pytest.raises(Misconfiguration, match=r"'v'.*batch_size"):
        lab.trainer().validate(
            lab.module(validation_step=lambda s, *_: s.log("v", 1.0)), torch.utils.data.DataLoader(["a"])
        )


def test_non_scalar_error_is_short_and_loses_nothing(lab):
    def step(self, batch, i):
        self.log("good", batch.mean())
        self.log("bad", torch.rand(37, 5) if i == 2 else 0.0)

    with pytest.raises(ValueError, match=r'\(37, 5\).*reduction="none".*\.mean\(\)') as caught:
        fit(lab, step, 5, log_every_n_steps=50)
    assert len(str(caught.value)) < 300 + len(__file__)
    assert lab.points("good") == [(2, 2)]


def test_error_at_epoch_end_does_not_lose_the_epoch(lab):
    with pytest.raises(ValueError, match="cannot be logged"):
        fit(lab, logs(**EPOCH_ONLY), [1, 3], module={"on_train_epoch_end": lambda self: self.log("bad", "x")})
    assert lab.values("t") == [2]


def test_non_scalar_loss_names_the_step(lab):
    with pytest.raises(ValueError, match=r"returned from `training_step` \(.*\.py:\d+\).*\(3,\).*loss\.mean\(\)"):
        fit(lab, lambda self, batch, i: self.weight * torch.ones(3), 1)


def test_non_scalar_loss_names_the_line_that_returns_it(lab):
    def decorated(step):
        return lambda *args: step(*args)

    def training_step(self, batch, i):
        def three():
            return torch.ones(3)

        if i:
            return None
        return self.weight * three()

    line = training_step.__code__.co_firstlineno + 6
    module = lab.module()
    type(module).training_step = decorated(training_step)
    with pytest.raises(ValueError, match=rf"test_log\.py:{line}\)"):
        lab.trainer().fit(module, data(1))


def test_weights_and_random_state_are_untouched(lab):
    def step(self, batch, i):
        loss = (self.weight - torch.rand(())) ** 2
        self.log("f1", loss, on_epoch=True)
        self.log("nan", math.nan)
        return loss

    def run(logfix):
        torch.manual_seed(0)
        return fit(lab, step, 5, validation=2, logfix=logfix, max_epochs=2).lightning_module.weight.item(), torch.rand(
            ()
        )

    assert run(True) == run(False)
