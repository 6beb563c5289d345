"""`x_axis`: one axis for every curve of a fit."""

from functools import partial

import pytest
import torch
from real_loggers import everywhere, real_loggers
from support import EPOCH_ONLY, StatefulBatches, callback, csv_rows, fit, found, logs
from torch.utils.data import DataLoader

from lightning_logfix import LogFix
from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

SAMPLES, TOKENS = {"x_axis": "samples"}, {"x_axis": "tokens"}


def xs(lab, tag):
    return [x for x, _ in lab.points(tag)]


def tokens_and_loss(self, batch, i, **arguments):
    self.log("tokens", batch.sum().long(), reduce_fx="cumsum", **arguments)
    self.log("t", batch.mean(), on_epoch=True)


@pytest.mark.parametrize(("options", "steps"), [(SAMPLES, [4, 7, 11, 14]), (TOKENS, [10, 28, 38, 56])])
def test_every_curve_in_every_logger(lab, options, steps):
    model = lab.module(training_step=tokens_and_loss, validation_step=logs("v", on_step=True))
    with real_loggers(lab) as loggers:
        monitor = lab.callbacks.LearningRateMonitor("step")
        trainer = lab.trainer(monitor, logfix=options, logger=loggers.all, max_epochs=2, accumulate_grad_batches=2)
        trainer.fit(model, data(range(1, 8), 2), data(2))
    assert loggers.xs("t_step") == loggers.xs("lr-SGD") == everywhere(steps)
    assert loggers.xs("t_epoch") == loggers.xs("v_epoch") == everywhere(steps[1::2])
    assert loggers.xs("v_step") == everywhere([0, 1, 2, 3])
    assert loggers.points("tokens") == everywhere(list(zip(steps, [10, 28, 38, 56], strict=True)))
    assert lab.tensorboard_points("epoch", hidden_too=True) == list(zip(steps, [0, 0, 1, 1], strict=True))
    assert not lab.logfix.findings


def test_epoch_values_go_by_epoch_if_asked(lab):
    fit(lab, logs(on_epoch=True), 3, validation=1, max_epochs=2, logfix={**SAMPLES, "epoch_axis": "epoch"})
    assert (xs(lab, "t_step"), xs(lab, "t_epoch"), xs(lab, "v")) == ([1, 2, 3, 4, 5, 6], [0, 1], [0, 1])


@pytest.mark.parametrize(("mode", "rare", "usual"), [("latest", [3], [10, 21]), ("all", [3], [1, 3, 6, 10, 15, 21])])
def test_each_point_has_the_x_of_its_own_step(lab, mode, rare, usual):
    def step(self, batch, i):
        tokens_and_loss(self, batch, i)
        if i == 1:
            self.log("rare", 1.0)

    options = {**TOKENS, "step_values": mode}
    fit(lab, step, range(1, 7), validation=1, val_check_interval=3, log_every_n_steps=4, logfix=options)
    assert (xs(lab, "rare"), xs(lab, "t_step"), xs(lab, "v")) == (rare, usual, [6, 21])


@pytest.mark.parametrize("make", [int, torch.tensor, lambda n: torch.tensor(n, dtype=torch.float64)])
def test_a_counter_kept_by_hand_is_exact_and_includes_the_whole_step(lab, make):
    def step(self, batch, i):
        self.log("tokens", make(2**40 + i), logger=False)
        self.log("t", 1.0)

    fit(lab, step, 4, accumulate_grad_batches=2, logfix=TOKENS)
    assert xs(lab, "t") == [2**40 + 1, 2**40 + 3]


def test_it_wins_over_a_step_key_and_goes_by_the_name_that_the_logger_shows(lab):
    def step(self, batch, i):
        tokens_and_loss(self, batch, i, on_epoch=True)
        self.log("step", 1000 + i)

    fit(lab, step, [2, 3], logfix={"x_axis": "tokens_step"})
    assert xs(lab, "t_step") == [2, 5]
    assert not lab.points("step")


def test_a_key_that_is_never_logged_is_reported_and_nothing_is_lost(lab):
    with pytest.warns(match="'token' had not been logged.*nearest key is 'tokens'"):
        fit(lab, tokens_and_loss, [5, 6, 7], logfix={"x_axis": "token"}, logger=lab.tensorboard())
    assert lab.tensorboard_points("t_step") == [(0, 5), (1, 6), (2, 7)]
    assert list(found(lab)) == [("unusable-x-axis", "token")]


def test_a_key_that_falls_is_reported_and_nothing_is_lost(lab):
    step = lambda self, batch, i: self.log_dict({"tokens": batch.sum(), "t": float(i)})  # noqa: E731
    with real_loggers(lab) as loggers:
        fit(lab, step, [10, 20, 5, 30], logfix=TOKENS, logger=loggers.all)
    assert "fell from 20 to 5 at step 2" in found(lab)["unusable-x-axis", "tokens"].message
    points = [(10, 0), (20, 1), (20, 2), (30, 3)]
    assert loggers.points("t") == everywhere(points, tensorboard=[(10, 0), (20, 1), (21, 2), (30, 3)])


@pytest.mark.parametrize(("values", "words"), [([0.1, 0.2], "round to the same x"), ([1, 1e20], "no logger can store")])
def test_values_that_make_no_x_are_reported(lab, values, words):
    step = lambda self, batch, i: self.log_dict({"tokens": batch.sum(), "t": float(i)})  # noqa: E731
    fit(lab, step, values, logfix=TOKENS, logger=lab.tensorboard())
    assert words in found(lab)["unusable-x-axis", "tokens"].message
    assert [value for _, value in lab.tensorboard_points("t")] == [0, 1]


def test_a_batch_without_tokens_is_no_fault(lab):
    fit(lab, tokens_and_loss, [4, 0, 3], logfix=TOKENS)
    assert (xs(lab, "t_step"), lab.logfix.findings) == ([4, 4, 7], [])


@pytest.mark.parametrize("value", ["", " ", None, 3])
def test_a_bad_option_fails_in_the_constructor(value):
    with pytest.raises(ValueError, match="x_axis"):
        LogFix(x_axis=value)


@pytest.mark.parametrize(
    ("collate", "size"),
    [
        (torch.stack, lambda batch: batch.numel()),  # a count of tokens
        (list, len),  # Lightning takes an image's channels for the size
        (lambda images: [object() for _ in images], len),
    ],
)
def test_samples_are_counted_whatever_else_a_batch_size_says(lab, collate, size):
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0, batch_size=size(batch)))
    lab.trainer(logfix=SAMPLES).fit(model, DataLoader(list(torch.ones(5, 3, 4)), 2, collate_fn=collate))
    assert xs(lab, "t") == [2, 4, 5]


@pytest.mark.parametrize("custom_sampler", [False, True])
def test_samples_in_lists_of_images(lab, custom_sampler):
    given = (lambda batch: len(batch[0])) if custom_sampler else lambda batch: None
    batching = {"batch_sampler": [range(8), range(8, 13)]} if custom_sampler else {"batch_size": 8}
    images = [(torch.ones(3, 8, 8), {"boxes": torch.ones(2, 4)})] * 13
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0, batch_size=given(batch)))
    lab.trainer(logfix=SAMPLES).fit(
        model, DataLoader(images, collate_fn=lambda b: tuple(zip(*b, strict=True)), **batching)
    )
    assert xs(lab, "t") == [8, 13]


def test_two_views_of_a_sample_count_once(lab):
    loader = data(6, 3, collate_fn=lambda samples: torch.stack(samples * 2))
    lab.trainer(logfix=SAMPLES).fit(lab.module(training_step=logs()), loader)
    assert xs(lab, "t") == [3, 6]


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_that_draws_its_own_batches_counts_its_batch_size(lab):
    class Model(type(lab.module())):
        def training_step(self, dataloader_iter):
            drawn = [next(dataloader_iter) for _ in range(2)]
            self.log("t", 1.0, batch_size=4 * len(drawn))
            return self.weight * 1

    lab.trainer(logfix=SAMPLES, max_epochs=2).fit(Model(), data(16, 4))
    assert (xs(lab, "t"), lab.logfix.findings) == ([8, 16, 24, 32], [])


def test_a_total_that_the_checkpoint_lacks_is_told(lab):
    fit(lab, logs(), 4, lab.checkpoint())
    with pytest.warns(match="'tokens' starts at 0"):
        lab.trainer(logfix=TOKENS, max_epochs=2).fit(
            lab.module(training_step=tokens_and_loss), data([3]), ckpt_path="4.ckpt"
        )
    assert xs(lab, "t_step") == [3]


def test_after_a_fall_epoch_values_stay_with_the_steps_and_rows_keep_their_epoch(lab):
    logger = lab.loggers.CSVLogger(lab.folder)
    step = lambda self, batch, i: self.log("tokens", batch.sum())  # noqa: E731
    fit(lab, step, [5, 9, 3], validation=1, logfix=TOKENS, logger=logger)
    assert [(row["step"], row["epoch"]) for row in csv_rows(logger)] == [(5, 0), (9, 0), (9, 0), (9, 0)]


def test_samples_need_no_host_read_and_leave_out_a_skipped_batch(lab):
    reads, marks = HostReads(), []

    def start(self, batch, i):
        marks.append(reads.count)
        return -1 if i == 9 else None

    with reads:
        fit(lab, logs(**EPOCH_ONLY), 12, module={"on_train_batch_start": start}, log_every_n_steps=50, logfix=SAMPLES)
    assert (marks[9] - marks[2], xs(lab, "t")) == (0, [9])


@pytest.mark.parametrize("options", [SAMPLES, TOKENS])
def test_a_resume_with_another_batch_size_goes_on(lab, options):
    model = partial(lab.module, training_step=tokens_and_loss)
    lab.trainer(lab.checkpoint(), logfix=options).fit(model(), data([1] * 5, 2))
    lab.trainer(logfix=options, max_epochs=2).fit(model(), data([1] * 5, 3), ckpt_path="3.ckpt")
    assert (xs(lab, "t_step"), xs(lab, "t_epoch")) == ([8, 10], [10])


@pytest.mark.filterwarnings("ignore:Resuming after")
@pytest.mark.parametrize("options", [SAMPLES, TOKENS])
def test_a_value_from_before_the_checkpoint_keeps_its_x(lab, options):
    def step(self, batch, i):
        tokens_and_loss(self, batch, i)
        if i == 0:
            self.log("rare", 1.0)

    def run(*callbacks, **resume):
        trainer = lab.trainer(*callbacks, logfix=options, log_every_n_steps=4)
        trainer.fit(lab.module(training_step=step), StatefulBatches([1] * 12, 2), **resume)
        return xs(lab, "rare"), xs(lab, "t_step"), xs(lab, "t_epoch")

    assert run(lab.checkpoint(every_n_train_steps=2)) == run(ckpt_path="2.ckpt") == ([2], [8, 12], [12])


def test_a_resume_from_a_run_that_counted_no_samples_says_so(lab):
    fit(lab, logs(), 4, lab.checkpoint(), logfix=False)
    with pytest.warns(match="from before this run were not counted"):
        lab.trainer(logfix=SAMPLES, max_epochs=2).fit(lab.module(training_step=logs()), data(4), ckpt_path="4.ckpt")
    assert xs(lab, "t") == [5, 6, 7, 8]


def test_a_resume_on_the_step_axis_is_not_held_at_the_old_x(lab):
    lab.trainer(lab.checkpoint(), logfix=SAMPLES).fit(lab.module(training_step=logs()), data(20, 10))
    lab.trainer(max_epochs=2).fit(lab.module(training_step=logs()), data(20, 10), ckpt_path="2.ckpt")
    assert xs(lab, "t") == [2, 3]


def test_the_step_that_failed_is_at_its_x(lab):
    def step(self, batch, i):
        self.log("t", 1.0)
        assert i < 2

    with pytest.raises(AssertionError):
        fit(lab, step, 4, lab.callbacks.LearningRateMonitor("step"), logfix=SAMPLES, log_every_n_steps=3)
    assert xs(lab, "t") == xs(lab, "lr-SGD") == [3]


def _ranks_of_unequal_batches(lab, x_axis, resume=None):
    """Rank r has batches of r + 1 ones."""
    model = lab.module(training_step=partial(tokens_and_loss, sync_dist=True), validation_step=logs("v"))
    callbacks = lab.checkpoint(every_n_train_steps=4), lab.callbacks.LearningRateMonitor("step")
    trainer = lab.trainer(*callbacks, logfix={"x_axis": x_axis}, max_epochs=2 if resume else 1, log_every_n_steps=3)
    trainer.fit(model, data([1] * 4 * (lab.rank + 1), lab.rank + 1), data(1), ckpt_path=resume and lab.folder / resume)
    return [[x for x in xs(lab, tag) if not resume or x > 12] for tag in ("t_step", "lr-SGD", "t_epoch", "v")]


@pytest.mark.parametrize("x_axis", ["samples", "tokens"])
def test_it_covers_all_ranks_and_survives_a_resume_with_others(on_ranks, lab, x_axis):
    program = partial(_ranks_of_unequal_batches, x_axis=x_axis)
    assert on_ranks(program, folder=lab.folder) == [[[9, 12], [9], [12], [12]]] * 2
    assert program(lab, resume="4.ckpt") == [[14, 16], [14], [16], [16]]
    assert on_ranks(partial(program, resume="4.ckpt"), 3, folder=lab.folder)[0] == [[24, 36], [24], [36], [36]]


def _fails(lab):
    def start(*arguments):
        assert arguments[-1] < 3

    with pytest.raises(AssertionError):
        saves = lab.callbacks.OnExceptionCheckpoint(lab.folder)
        fit(lab, logs(), 6, saves, callback(on_train_batch_start=start), logfix=SAMPLES, log_every_n_steps=50)
    return xs(lab, "t")


def test_without_the_other_ranks_their_samples_are_taken_to_be_as_many(on_ranks, lab):
    assert on_ranks(_fails, folder=lab.folder)[0] == [6]
    with pytest.warns(match="count of samples, LogFix takes each of them to have added as much"):
        lab.trainer(logfix=SAMPLES).fit(lab.module(training_step=logs()), data(6), ckpt_path="on_exception.ckpt")
    assert xs(lab, "t")[0] == 7
