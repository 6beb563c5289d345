"""Under accumulation a sample is averaged and a counter keeps its last value, whatever their type."""

import math
import random
from itertools import accumulate

import numpy as np
import pytest
import torch
from support import callback, fit, found
from torchmetrics import SumMetric

from lightning_logfix.__main__ import main
from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

BATCHES = 400
DRAW = random.Random(0)
NOISE = [DRAW.randint(200, 900) for _ in range(BATCHES)]
TOTAL = list(accumulate(NOISE))
FORMS = {
    "float": float,
    "int": int,
    "numpy": np.float32,
    "tensor": lambda value: torch.tensor(float(value)),
    "integer tensor": torch.tensor,
}


def means(values, size):
    return [sum(values[at : at + size]) / size for at in range(0, len(values), size)]


def lasts(values, size):
    return list(values[size - 1 :: size])


def logging(series, **arguments):
    """A step that logs the next entry of each list, through all epochs."""

    def step(self, batch, i):
        at = self.current_epoch * self.trainer.num_training_batches + i
        self.log_dict({name: values[at] for name, values in series.items()}, **arguments)

    return step


def in_each_form(**series):
    return {
        f"{name}/{form}": list(map(make, values)) for name, values in series.items() for form, make in FORMS.items()
    }


def tensors(**series):
    return {name: list(torch.tensor(values, dtype=torch.float32)) for name, values in series.items()}


def curves(lab, names):
    return {name: lab.values(name) for name in names}


def reader(seen, names):
    """Reads `callback_metrics` after each batch."""
    return callback(on_train_batch_end=lambda _, t, *__: seen.append({n: t.callback_metrics[n].item() for n in names}))


@pytest.mark.parametrize("size", [None, 2, torch.tensor(2)], ids=["no size", "size", "tensor size"])
def test_a_sample_of_any_type_is_averaged_from_the_first_step(lab, size):
    series = in_each_form(loss=[1, 9, 2, 8] * 2)
    fit(lab, logging(series, batch_size=size), 8, accumulate_grad_batches=4)
    assert (curves(lab, series), lab.logfix.findings) == (dict.fromkeys(series, [5, 5]), [])  # noqa: RUF024
    assert {(c.key, c.reason) for c in lab.logfix.changes} == {(n, "averaged over 4 micro-batches") for n in series}

    fit(lab, logging(series, batch_size=size), 8, accumulate_grad_batches=4, logfix={"mode": "audit"})
    numbers = {slot: (finding.logged, finding.correct) for slot, finding in found(lab).items()}
    assert numbers == {("last-micro-batch", name): (8, 5) for name in series}


def log_copies(self, batch, i):
    self.floats += 30
    self.integers += 30
    self.log_dict(
        {
            "clone": self.floats.clone(),
            "thousands": self.floats / 1000,
            "converted": self.integers.float(),
            "computed": self.result * 1,
            "python": 30 * (i + 1),
            "sample": batch.mean(),
        }
    )


def with_totals(lab):
    def compute(self, batch, i):
        self.metric.update(30)
        self.result = self.metric.compute()

    model = lab.module(training_step=log_copies, on_train_batch_start=compute, metric=SumMetric())
    model.register_buffer("floats", torch.tensor(0.0))
    model.register_buffer("integers", torch.tensor(0))
    return model


COPIES = {name: [90, 180] for name in ("clone", "converted", "computed", "python")}
COPIES["thousands"] = pytest.approx([0.09, 0.18])


@pytest.mark.parametrize(
    ("logfix", "samples"), [(False, [60, 6]), (True, [30, 3]), ({"mode": "audit"}, [60, 6])], ids=str
)
def test_a_copy_of_a_total_keeps_its_last_value_from_the_first_step(lab, logfix, samples):
    lab.trainer(accumulate_grad_batches=3, logfix=logfix).fit(with_totals(lab), data([10, 20, 60, 1, 2, 6]))
    assert curves(lab, [*COPIES, "sample"]) == COPIES | {"sample": samples}
    if logfix:
        assert [entry.key for entry in (*lab.logfix.changes, *lab.logfix.findings)] == ["sample"]


@pytest.mark.slow
def test_compiled_code_gets_the_same_verdicts(lab):
    torch._dynamo.reset()
    model = torch.compile(with_totals(lab), backend="aot_eager", fullgraph=True)
    lab.trainer(accumulate_grad_batches=3).fit(model, data([10, 20, 60, 1, 2, 6]))
    assert curves(lab, [*COPIES, "sample"]) == COPIES | {"sample": [30, 3]}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_value_with_a_gradient_is_averaged_even_if_it_rises_like_a_total(lab, compiled):
    torch._dynamo.reset()
    model = lab.module(training_step=lambda self, batch, i: self.log("t", self.weight * 0 + batch.mean()))
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    lab.trainer(accumulate_grad_batches=3).fit(model, data(range(30, 390, 30)))
    assert lab.values("t") == [60, 150, 240, 330]


SAMPLES = in_each_form(noise=NOISE) | tensors(
    rising=[2 * 1.02**n for n in range(BATCHES)],
    diverging=[n * n + 1 for n in range(BATCHES)],
    levelling=[math.log(n + 1) for n in range(BATCHES)],
    creeping=[0.5 + 0.001 * n for n in range(BATCHES)],
    falling=[10 / (n + 1) for n in range(BATCHES)],
    negative=[-5 / (n + 1) for n in range(BATCHES)],
)
SAMPLES["late"] = [0.0] * 40 + [float(value) for value in NOISE[40:]]
COUNTERS = in_each_form(total=TOTAL, reset=[*accumulate(NOISE[:200]), *accumulate(NOISE[200:])]) | tensors(
    millions=[total / 1e6 for total in TOTAL], before_adding=[0, *TOTAL[:-1]]
)
COUNTERS |= {
    "batch": list(range(BATCHES)),
    "left": list(range(BATCHES, 0, -1)),
    "decay": [0.99**n for n in range(BATCHES)],
    "warm_up_and_decay": [min(n / 30, 1 - (n - 30) / BATCHES) for n in range(BATCHES)],
    "cycles": [math.cos(n / 10) for n in range(BATCHES)],
    "restarts": [n % 25 / 25 for n in range(BATCHES)],
    "read_after_the_optimizer": [abs((n + 1) // 4 % 8 - 4) / 10 for n in range(BATCHES)],
}
HEAD_START = tensors(head_start=[1_000_000 + total for total in TOTAL])


def expected(size, steps, counters=COUNTERS):
    right = {name: means([float(v) for v in values], size) for name, values in SAMPLES.items()}
    right |= {name: [float(v) for v in lasts(values, size)] for name, values in counters.items()}
    return {name: pytest.approx(values[steps], rel=1e-12) for name, values in right.items()}


@pytest.mark.parametrize("size", [2, 4, 8])
def test_all_are_right_from_the_first_write_at_the_default_interval(lab, size):
    series = SAMPLES | COUNTERS | HEAD_START
    fit(lab, logging(series), BATCHES // 2, max_epochs=2, accumulate_grad_batches=size, log_every_n_steps=50)
    assert curves(lab, series) == expected(size, slice(49, None, 50), COUNTERS | HEAD_START)
    assert {change.key for change in lab.logfix.changes} == set(SAMPLES)


def test_all_are_right_from_the_second_step_if_each_is_written(lab):
    series = SAMPLES | COUNTERS
    fit(lab, logging(series), BATCHES, accumulate_grad_batches=4)
    assert {name: values[1:] for name, values in curves(lab, series).items()} == expected(4, slice(1, None))


@pytest.mark.parametrize("interval", [1, 50])
def test_audit_mode_faults_stock_for_the_samples_only(lab, interval):
    arguments = {"accumulate_grad_batches": 2, "log_every_n_steps": interval, "logfix": {"mode": "audit"}}
    fit(lab, logging(SAMPLES | COUNTERS | HEAD_START), 111, **arguments)
    assert set(found(lab)) == {("last-micro-batch", name) for name in SAMPLES}


def test_a_key_that_starts_late_is_judged_at_once(lab):
    def step(self, batch, i):
        self.log("early", batch.mean())
        if i >= 200:
            self.log_dict({"total": torch.tensor(float(TOTAL[i - 200])), "noise": torch.tensor(NOISE[i])})

    fit(lab, step, BATCHES, accumulate_grad_batches=4)
    assert (lab.values("total")[1:], lab.values("noise")[1:]) == (lasts(TOTAL, 4)[1:50], means(NOISE, 4)[51:])


def test_a_sample_that_repeats_in_each_epoch_stays_averaged(lab):
    fit(lab, logging(tensors(t=[10, 20, 60] * 20)), 3, max_epochs=20, accumulate_grad_batches=3)
    assert lab.values("t") == [30] * 20


def test_a_python_counter_that_starts_over_in_each_step(lab):
    fit(lab, logging({"t": [n % 4 for n in range(40)]}), 40, accumulate_grad_batches=4)
    assert lab.values("t") == [3] * 10


def test_a_total_that_starts_over_in_each_short_epoch(lab):
    fit(lab, logging(tensors(t=[30, 60, 90, 120, 150, 180] * 3)), 6, max_epochs=3, accumulate_grad_batches=3)
    assert lab.values("t") == [90, 180] * 3


def test_a_step_gets_the_same_value_whenever_it_is_read(lab):
    series, seen = SAMPLES | COUNTERS | HEAD_START | in_each_form(later=[0] * 150 + NOISE[150:]), []

    def written(*callbacks, interval=1, **options):
        arguments = {"accumulate_grad_batches": 2, "log_every_n_steps": interval, "logfix": options or True}
        fit(lab, logging(series), 280, *callbacks, **arguments)
        return curves(lab, series)

    each_step = written()
    assert each_step["later/integer tensor"][75 + 16 :] == means(NOISE, 2)[75 + 16 : 140]
    assert written(reader(seen, series)) == each_step
    assert {name: [read[name] for read in seen[1::2]] for name in series} == {
        name: pytest.approx(values) for name, values in each_step.items()
    }
    assert written(interval=500, step_values="all") == each_step
    assert written(interval=7, step_values="all", writes="background") == each_step
    assert written(interval=5) == {name: values[4::5] for name, values in each_step.items()}


def test_only_a_write_reads_the_device_and_only_once(lab):
    marks, step = [], logging(SAMPLES | COUNTERS)
    looks = callback(on_train_batch_end=lambda _, trainer, *__: marks.append((reads.count, trainer.callback_metrics)))
    with HostReads() as reads:
        fit(lab, step, BATCHES, looks, accumulate_grad_batches=2, log_every_n_steps=150)
    assert [marks[at][0] - marks[0][0] for at in (299, 300, 399)] == [0, 1, 1]


@pytest.mark.parametrize("nonfinite", ["keep", "skip"])
def test_a_nan_spoils_no_later_step(lab, nonfinite):
    noise, total, seen = [1, 9, math.nan, 1, 9, 2, 9, 1, 8], [30, 60, 90, 120, math.nan, 180, 210, 240, 270], []
    series = {"python": noise, **tensors(noise=noise, total=total)}
    fit(lab, logging(series), 9, reader(seen, series), accumulate_grad_batches=3, logfix={"nonfinite": nonfinite})
    assert {name: lab.values(name)[1:] for name in series} == {"python": [4, 6], "noise": [4, 6], "total": [180, 270]}
    assert seen[5] == {"python": 4, "noise": 4, "total": 180}


def synced(lab):
    """Rank 0's loss only rises at first, so it keeps its last value while rank 1 averages."""
    loss = [[1.0, 2.0, 6.0, 9.0, 1.0, 8.0], [1.0, 9.0, 2.0, 9.0, 1.0, 2.0]][lab.rank]
    series, seen = {"loss": loss, **tensors(total=[(30 + 20 * lab.rank) * n for n in range(1, 7)])}, []
    trainer = lab.trainer(reader(seen, series), accumulate_grad_batches=3)
    trainer.fit(lab.module(training_step=logging(series, sync_dist=True)), data(6))
    return curves(lab, series), seen[5]


def test_ranks_count_equally_whatever_each_has_decided(on_ranks):
    (written, read), (_, read_by_other) = on_ranks(synced)
    assert written == {"loss": [(6 + 4) / 2, (6 + 4) / 2], "total": [120, 240]}
    assert read == read_by_other == {"loss": 5, "total": 240}


@pytest.mark.parametrize("after", [1, 3, 20])
def test_a_resume_gives_the_values_of_an_unbroken_run(lab, after):
    series = SAMPLES | COUNTERS | HEAD_START
    fit(lab, logging(series), 4, lab.checkpoint(every_n_train_steps=1), max_epochs=15, accumulate_grad_batches=2)
    unbroken, trainer = curves(lab, series), lab.trainer(max_epochs=15, accumulate_grad_batches=2)
    trainer.fit(lab.module(training_step=logging(series)), data(4), ckpt_path=f"{after}.ckpt")
    assert curves(lab, series) == {name: values[after:] for name, values in unbroken.items()}


def test_a_total_is_recognised_in_a_run_that_stock_began(lab):
    step = logging(tensors(total=[total / 1000 for total in TOTAL]))
    fit(lab, step, 200, accumulate_grad_batches=4, logfix=False).save_checkpoint("stock.ckpt")
    trainer = lab.trainer(accumulate_grad_batches=4, max_epochs=2)
    trainer.fit(lab.module(training_step=step), data(200), ckpt_path="stock.ckpt")
    assert lab.values("total")[1:] == pytest.approx([total / 1000 for total in lasts(TOTAL, 4)[51:]])


def test_the_retired_rules_name_is_still_known(lab, capsys, recwarn):
    def step(self, batch, i):
        self.log("t", batch.mean())  # logfix: ignore[averaged-running-total]

    fit(lab, step, 2, logfix={"ignore": ["averaged-running-total:t"]})
    assert not [warning for warning in recwarn if "ignore" in str(warning.message)]
    assert main(["explain", "averaged-running-total"]) == 0
    assert "(retired)" in capsys.readouterr().out


def summed(lab):
    totals, counts = [30 * n for n in range(1, 13)], {"equal": [30] * 12, "uneven": [1, 9, 2, 8] * 3}
    series = {"python": totals, **tensors(tensor=totals), **counts}
    results = []
    for logfix in (False, True, {"mode": "audit"}):
        fit(lab, logging(series, sync_dist=True, reduce_fx="sum"), 12, accumulate_grad_batches=4, logfix=logfix)
        results.append(curves(lab, series))
    return results, {key for rule, key in found(lab) if rule == "last-micro-batch"}


def test_a_total_is_summed_over_the_ranks_only_and_a_count_over_the_step_too(on_ranks):
    ((stock, fixed, audited), faulted), _ = on_ranks(summed)
    totals = {"python": [240, 480, 720], "tensor": [240, 480, 720]}
    assert stock == audited == totals | {"equal": [60] * 3, "uneven": [16] * 3}
    assert fixed == totals | {"equal": [240] * 3, "uneven": [40] * 3}
    assert faulted == {"equal", "uneven"}


def test_a_synced_sum_of_any_type_is_right_at_the_default_interval(lab):
    ramp = [32 + n // 8 for n in range(BATCHES)]
    counts = in_each_form(noise=NOISE, equal=[30] * BATCHES, ramp=ramp, shrinking=range(BATCHES, 0, -1))
    totals = in_each_form(total=TOTAL)
    step = logging(counts | totals, sync_dist=True, reduce_fx="sum")
    fit(lab, step, BATCHES, accumulate_grad_batches=4, log_every_n_steps=50)
    assert curves(lab, counts) == {name: [sum(v[196:200]), sum(v[396:])] for name, v in counts.items()}
    assert curves(lab, totals) == {name: [v[199], v[399]] for name, v in totals.items()}


@pytest.mark.parametrize(
    ("arguments", "name"), [({}, "t"), ({"sync_dist": True, "on_epoch": True}, "t_step")], ids=["unsynced", "epoch"]
)
def test_a_sum_that_can_only_be_meant_for_batches_is_summed_even_if_it_rises_like_a_total(lab, arguments, name):
    fit(lab, logging({"t": [30, 60, 90]}, reduce_fx="sum", **arguments), 3, accumulate_grad_batches=3)
    assert lab.values(name) == [180]
