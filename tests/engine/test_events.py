"""Fix mode's engine without a Trainer: a list of events goes in, and rows come out."""

import math

import pytest
from driver import TRAINING_END, Fit, batch, epoch_end, failed_batch, validation
from support import EPOCH_ONLY

from lightning_logfix import LogFixError, LogFixWarning

BOTH = {"on_step": True, "on_epoch": True}


def batches(*values):
    return [batch(t=value) for value in values]


@pytest.mark.parametrize(("reduce_fx", "first"), [("mean", 30), ("sum", 90), ("max", 60), ("min", 10), ("last", 20)])
def test_a_step_reduces_its_micro_batches(reduce_fx, first):
    fit = Fit([*batches(10, 60, 20, 7), epoch_end()], {"t": {"reduce_fx": reduce_fx}}, accumulate=3)
    assert fit.points("t") == [(0, first), (1, 7)]


def test_a_short_last_step_does_not_reach_into_the_next_epoch():
    fit = Fit([*batches(1, 3, 8), epoch_end(), *batches(10, 30, 80), epoch_end()], accumulate=2)
    assert fit.points("t") == [(0, 2), (1, 8), (2, 20), (3, 80)]


def test_a_read_in_mid_step_gives_the_micro_batches_so_far_and_changes_no_row():
    fit = Fit(batches(10, 20), accumulate=3)
    assert (fit.callback_metrics(), fit.sink.rows) == ({"t": 15}, [])
    fit.play(batches(60))
    assert (fit.callback_metrics(), fit.points("t")) == ({"t": 30}, [(0, 30)])


@pytest.mark.parametrize(
    ("step_values", "points"),
    [("latest", [(2, 6), (4, 20)]), ("mean", [(2, 3), (4, 15)]), ("all", [(0, 1), (1, 2), (2, 6), (3, 10), (4, 20)])],
)
def test_a_write_every_third_step_and_one_at_the_end(step_values, points):
    fit = Fit([*batches(1, 2, 6, 10, 20), epoch_end(), TRAINING_END], every=3, step_values=step_values)
    assert fit.points("t") == points


def test_an_epoch_mean_weighs_batches_by_size_and_starts_over():
    events = [batch(3, t=2), batch(1, t=10), epoch_end(), batch(1, t=100), batch(4, t=0), epoch_end()]
    fit = Fit(events, {"t": EPOCH_ONLY})
    assert fit.points("t") == [(1, (3 * 2 + 10) / 4), (3, 100 / 5)]
    assert fit.history == {"t": [(0, 1, 4), (1, 3, 20)]}


def test_a_key_that_an_epoch_does_not_log_has_no_value_for_it():
    events = [batch(a=1, b=2), epoch_end(), batch(a=3), epoch_end()]
    fit = Fit(events, {"a": EPOCH_ONLY, "b": EPOCH_ONLY})
    assert (fit.points("a"), fit.points("b")) == ([(0, 1), (1, 3)], [(0, 2)])


def test_the_rows_of_a_whole_fit():
    fit = Fit([*batches(1, 3), validation(batch(v=5), score=9), epoch_end(end=7), TRAINING_END], {"t": BOTH})
    assert fit.sink.rows == [
        (0, {"t_step": 1, "epoch": 0}),
        (1, {"t_step": 3, "epoch": 0}),
        (1, {"v": 5, "score": 9, "epoch": 0}),
        (1, {"t_epoch": 2, "end": 7, "epoch": 0}),
    ]
    assert fit.sink.saved == 4
    assert fit.callback_metrics() == {"t": 2, "t_step": 3, "t_epoch": 2, "v": 5, "score": 9, "end": 7}


def test_a_sink_that_plots_epochs_gets_epoch_values_at_the_epoch():
    fit = Fit([*batches(1, 3), epoch_end(), *batches(10, 30), epoch_end()], {"t": BOTH}, plots_epochs=True)
    assert fit.sink.rows_by_epoch == [(0, {"t_epoch": 2}), (1, {"t_epoch": 20})]
    assert (fit.points("t_step"), fit.points("t_epoch")) == ([(0, 1), (1, 3), (2, 10), (3, 30)], [])


def test_a_key_that_is_not_for_the_logger_reaches_only_the_callbacks():
    fit = Fit([batch(t=1, private=2)], {"private": {"logger": False}})
    assert (fit.sink.rows, fit.callback_metrics()) == ([(0, {"t": 1, "epoch": 0})], {"t": 1, "private": 2})


def test_validations_inside_an_epoch_share_nothing_with_it_or_with_each_other():
    first, second = validation(batch(3, v=100), batch(1, v=500)), validation(batch(v=40))
    fit = Fit([*batches(1, 2), first, *batches(3, 10), second, epoch_end()], {"t": EPOCH_ONLY})
    assert (fit.points("v"), fit.points("t")) == ([(1, (3 * 100 + 500) / 4), (3, 40)], [(3, 16 / 4)])


def test_a_validation_between_micro_batches_leaves_the_step_whole():
    fit = Fit([batch(t=10), validation(batch(v=100)), batch(t=30), epoch_end()], accumulate=2)
    assert (fit.points("t"), fit.points("v")) == ([(0, 20)], [(0, 100)])


def test_validation_steps_count_on_from_one_validation_to_the_next():
    events = [batch(), validation(batch(v=1), batch(v=2)), batch(), validation(batch(v=3), batch(v=4))]
    fit = Fit(events, {"v": {"on_step": True, "on_epoch": False}})
    assert fit.points("v") == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_an_exception_writes_and_saves_the_unwritten_steps_but_no_part_of_an_epoch():
    fit = Fit([*batches(1, 2), failed_batch()], {"t": BOTH}, every=50, step_values="all")
    assert fit.sink.rows == [(0, {"t_step": 1, "epoch": 0}), (1, {"t_step": 2, "epoch": 0})]
    assert (fit.sink.saved, fit.history) == (2, {})


def test_an_exception_in_a_micro_batch_keeps_the_last_whole_step():
    fit = Fit([*batches(10, 30), failed_batch(t=500)], accumulate=2, every=50)
    assert fit.points("t") == [(0, 20), (1, 500)]


def test_an_exception_does_not_write_a_step_again():
    assert Fit([*batches(1, 2), failed_batch()]).points("t") == [(0, 1), (1, 2)]


def test_an_exception_in_validation_keeps_the_training_step_and_gives_no_score():
    fit = Fit([*batches(1, 2), validation(batch(v=5), failed_batch(v=7))], every=50)
    assert (fit.sink.rows, fit.sink.saved) == ([(1, {"t": 2, "epoch": 0})], 1)


def test_an_exception_in_the_epochs_last_hook_keeps_the_epochs_value():
    fit = Fit([*batches(1, 3), epoch_end(raises=True)], {"t": EPOCH_ONLY})
    assert (fit.points("t"), fit.sink.saved) == ([(1, 2)], 1)


def test_a_skipped_nan_leaves_the_mean_of_the_rest():
    with pytest.warns(LogFixWarning, match=r"skipped 1 non-finite value of 't'.* epoch 0, batch 1 \(step 1\)"):
        fit = Fit([*batches(1, math.nan, 5), epoch_end()], {"t": EPOCH_ONLY}, nonfinite="skip")
    assert fit.points("t") == [(2, 3)]


def test_a_nan_stops_the_run_at_the_next_write_and_names_its_own_batch():
    fit = Fit(batches(1, 2, math.nan, 4, 5), accumulate=2, every=3, nonfinite="raise")
    with pytest.raises(LogFixError, match=r"'t' was NaN or inf, first in epoch 0, batch 2 \(step 1\)"):
        fit.play(batches(6))
