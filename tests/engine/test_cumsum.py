"""`reduce_fx="cumsum"`: a total over the whole fit."""

import math
import warnings
from functools import partial
from itertools import accumulate

import pytest
import torch
from support import EPOCH_ONLY, StatefulBatches, callback, fit

from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

CUMSUM = {"reduce_fx": "cumsum"}


def counts(self, batch, *_, **arguments):
    self.log("n", batch.sum().long(), **CUMSUM, **arguments)


def test_each_step_and_epoch_has_the_total_so_far(lab):
    fit(lab, partial_step(on_epoch=True), [1, 2, 3], max_epochs=2)
    assert lab.values("n_step") == [1, 3, 6, 7, 9, 12]
    assert lab.values("n_epoch") == [point.value for point in lab.logfix.history["n"]] == [6, 12]
    assert not lab.logfix.findings


def partial_step(**arguments):
    return lambda self, batch, *_: counts(self, batch, **arguments)


@pytest.mark.parametrize(
    ("mode", "points"),
    [
        ("latest", [(1, 10), (3, 36)]),
        ("mean", [(1, 10), (3, 36)]),
        ("all", [(0, 3), (1, 10), (2, 21), (3, 36)]),
    ],
)
def test_steps_between_writes_and_micro_batches_count(lab, mode, points):
    fit(lab, counts, range(1, 9), accumulate_grad_batches=2, log_every_n_steps=2, logfix={"step_values": mode})
    assert lab.points("n") == points


@pytest.mark.parametrize("make", [int, torch.tensor])
def test_large_integers_stay_exact_and_every_call_adds(lab, make):
    def step(self, batch, i):
        self.log("n", make(2**52), **CUMSUM)
        self.log("n", make(1), **CUMSUM)

    fit(lab, step, 3)
    assert lab.values("n") == [2**52 + 1, 2**53 + 2, 3 * 2**52 + 3]


def test_a_key_that_is_logged_now_and_then_is_written_at_its_own_step(lab):
    fit(lab, lambda self, batch, i: self.log("n", 5, **CUMSUM) if i in (0, 1, 5) else None, 8, log_every_n_steps=4)
    assert lab.points("n") == [(1, 10), (5, 15)]


def test_callbacks_and_the_bar_see_the_total(lab):
    seen = []

    def look(_, trainer, *rest):
        seen.append((trainer.callback_metrics["n"].item(), trainer.progress_bar_metrics["n"]))

    values = [2**24, 1, 1, 1]
    fit(lab, partial_step(prog_bar=True), values, callback(on_train_batch_end=look), log_every_n_steps=3)
    assert seen == [(total, total) for total in accumulate(values)]


def test_there_is_no_host_read_between_writes(lab):
    reads, marks = HostReads(), []

    def step(self, batch, i):
        marks.append(reads.count)
        counts(self, batch)
        assert "n" in self.trainer.callback_metrics

    with reads:
        fit(lab, step, 12, log_every_n_steps=50, logfix={"x_axis": "n"})
    assert marks[11] == marks[2]


def test_empty_batches_and_skipped_nan_add_nothing(lab):
    def step(self, batch, i):
        self.log("n", batch.sum(), batch_size=torch.tensor(int(i != 1)), **CUMSUM)
        self.log("m", batch.sum().item(), batch_size=int(i != 1), **CUMSUM)

    with pytest.warns(match="non-finite"):
        fit(lab, step, [1, 2, math.nan, 4], logfix={"nonfinite": "skip"})
    assert lab.values("n") == lab.values("m") == [1, 1, 1, 5]


def test_validations_and_epoch_hooks_add_up_without_the_sanity_check(lab):
    module = {
        "validation_step": partial_step(on_step=True),
        "on_train_epoch_end": lambda self: self.log("epochs", 1, **CUMSUM),
    }
    fit(lab, lambda *_: None, 1, validation=[1, 2], module=module, max_epochs=3, num_sanity_val_steps=2)
    assert lab.values("n_step") == [1, 3, 4, 6, 7, 9]
    assert (lab.values("n_epoch"), lab.values("epochs")) == ([3, 6, 9], [1, 2, 3])


def test_a_trainer_that_fits_on_counts_on_and_a_new_one_starts_over(lab):
    model, trainer = lab.module(training_step=counts), lab.trainer()
    trainer.fit(model, data([1, 2]))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data([1, 2]))
    assert lab.values("n") == [1, 3, 4, 6]
    lab.trainer(lab.logfix, logfix=False).fit(model, data([1, 2]))
    assert lab.values("n") == [1, 3]


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": False}])
def test_a_resume_from_any_checkpoint_ends_on_the_same_totals(lab, saves):
    def run(*callbacks, **resume):
        model = lab.module(
            training_step=counts,
            validation_step=lambda self, batch, i: self.log("v", 10, **CUMSUM),
            on_train_epoch_start=lambda self: self.log("starts", 1, **CUMSUM),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lab.trainer(*callbacks, max_epochs=3).fit(model, data([2, 2, 2]), data(2), **resume)
        return [lab.values(tag)[-1] for tag in ("n", "v", "starts")]

    assert run(lab.checkpoint(**saves)) == [18, 60, 3]
    for step in [3, 6] if "every_n_train_steps" not in saves else [1, 2, 4, 5]:
        totals = run(ckpt_path=lab.folder / f"{step}.ckpt")
        # Before 2.5 a resume in mid-epoch may start with one more validation.
        validations = step // 3 + len(lab.values("v")) if step % 3 else 3
        assert totals == [18, 20 * validations, 3], step


def test_a_batch_that_failed_is_written_and_counts_once_after_the_resume(lab):
    def fails(self, batch, i):
        counts(self, batch)
        if i == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(lab, fails, [3] * 4, lab.callbacks.OnExceptionCheckpoint(lab.folder), log_every_n_steps=50)
    assert lab.points("n") == [(2, 9)]
    lab.trainer().fit(lab.module(training_step=counts), StatefulBatches([3] * 4), ckpt_path="on_exception.ckpt")
    assert lab.values("n")[0] == 9


def _uneven(lab, resume=None, epochs=1):
    """Rank r adds r + 1 a step, but rank 1 only in an epoch's first step."""
    seen = []

    def step(self, batch, i):
        if lab.rank != 1 or i == 0:
            self.log("n", torch.tensor(lab.rank + 1), sync_dist=True, on_epoch=True, **CUMSUM)
        self.log("own", 1, **EPOCH_ONLY, **CUMSUM)

    look = callback(on_train_batch_end=lambda _, trainer, *a: seen.append(trainer.callback_metrics["n_step"].item()))
    trainer = lab.trainer(look, lab.checkpoint(), max_epochs=epochs, log_every_n_steps=2)
    trainer.fit(lab.module(training_step=step), data(4), ckpt_path=resume and lab.folder / resume)
    return lab.values("n_step"), lab.values("n_epoch"), lab.values("own"), seen[1:]


def test_synced_totals_cover_all_ranks_and_survive_a_resume_with_others(on_ranks, lab):
    assert on_ranks(_uneven, folder=lab.folder) == [([4, 6], [6], [4], [4, 5, 6])] * 2
    assert _uneven(lab, "4.ckpt", epochs=2) == ([8, 10], [10], [8], [8, 9, 10])
    more = on_ranks(partial(_uneven, resume="4.ckpt", epochs=2), ranks=3, folder=lab.folder)[0]
    assert more == ([16, 24], [24], [8], [16, 20, 24])


def _fails_on_all_ranks(lab):
    def step(self, batch, i):
        if i == 3:
            raise ZeroDivisionError
        self.log("n", lab.rank + 1, sync_dist=True, **CUMSUM)

    with pytest.raises(ZeroDivisionError):
        fit(lab, step, 6, lab.callbacks.OnExceptionCheckpoint(lab.folder), log_every_n_steps=50)
    return lab.points("n")


def test_a_checkpoint_after_an_exception_has_the_other_ranks_totals(on_ranks, lab):
    assert on_ranks(_fails_on_all_ranks, folder=lab.folder)[0] == [(2, 9)]
    model = lab.module(training_step=lambda self, *_: self.log("n", 1, sync_dist=True, **CUMSUM))
    with pytest.warns(match="sums are incomplete"):
        lab.trainer().fit(model, data(6), ckpt_path="on_exception.ckpt")
    assert lab.values("n") == [10, 11, 12]


def test_validations_within_one_step_all_count_after_a_second_fit(lab):
    model = lab.module(validation_step=lambda self, *_: self.log("v", 8, **CUMSUM))
    trainer = lab.trainer(accumulate_grad_batches=4, val_check_interval=2)
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(model, data(4), data(1))
    assert lab.values("v") == [8, 16, 24, 32]
