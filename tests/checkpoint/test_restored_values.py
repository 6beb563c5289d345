"""What a checkpoint restores is judged once, and does not outlive its epoch or its key."""

from pathlib import Path

import pytest
import torch
from support import EPOCH_ONLY, RELEASE, fit, logs
from torchmetrics import MeanMetric, MetricCollection

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data

BESIDE_STOCK = pytest.mark.parametrize("logfix", [False, True], ids=["stock", "fix"])


def names_in_dicts(trainer):
    return {*trainer.callback_metrics, *trainer.logged_metrics, *trainer.progress_bar_metrics}


def gone(warnings):
    return [str(warning.message).split()[0] for warning in warnings if "not logged again" in str(warning.message)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_checkpoint_does_not_rank_the_restored_score_a_second_time(lab, accumulate):
    def validation_step(self, batch, i):
        self.log("v", {4: 7.0, 8: 3.0, 12: 4.0, 16: 8.0}[self.global_step])

    def run(ckpt_path=None, **arguments):
        best = lab.checkpoint(monitor="v", every_n_train_steps=4, save_top_k=2)
        trainer = lab.trainer(best, accumulate_grad_batches=accumulate, val_check_interval=4 * accumulate, **arguments)
        trainer.fit(lab.module(validation_step=validation_step), data(16 * accumulate), data(1), ckpt_path=ckpt_path)

    run(max_steps=8)
    run("8.ckpt")
    assert {path.stem for path in Path().glob("*.ckpt")} == {"8", "12"}


@BESIDE_STOCK
def test_restored_score_gets_no_second_file_at_a_later_step(lab, logfix):
    """The resumed run validates less often, and still saves after each epoch."""

    def run(interval, ckpt_path=None, **arguments):
        best = lab.checkpoint(monitor="v", save_top_k=2, save_on_train_epoch_end=True)
        trainer = lab.trainer(best, check_val_every_n_epoch=interval, logfix=logfix, **arguments)
        module = lab.module(validation_step=lambda self, *_: self.log("v", {2: 5.0, 4: 3.0, 8: 9.0}[self.global_step]))
        trainer.fit(module, data(2), data(1), ckpt_path=ckpt_path)

    run(1, max_epochs=2)
    run(4, "4.ckpt", max_epochs=4)
    assert {path.stem for path in Path().glob("*.ckpt")} == {"2", "4"}


def test_early_stopping_counts_the_checkpoints_epoch_once(lab):
    def run(epochs, ckpt_path=None):
        stopper = lab.callbacks.EarlyStopping("t", patience=9)
        trainer = lab.trainer(stopper, lab.checkpoint(), max_epochs=epochs)
        trainer.fit(lab.module(training_step=logs(**EPOCH_ONLY)), data(2), ckpt_path=ckpt_path)
        return stopper.wait_count

    assert run(2) == 1
    assert run(4, "4.ckpt") == 3  # each epoch but the first has failed to improve


@BESIDE_STOCK
@pytest.mark.parametrize("hook", ["training_step", "on_train_epoch_end", "validation_step"])
def test_early_stopping_on_a_renamed_key_raises(lab, logfix, hook):
    def run(name, epochs, ckpt_path=None):
        module = lab.module(**{hook: lambda self, *_: self.log(name, 9.0 - self.current_epoch, **EPOCH_ONLY)})
        trainer = lab.trainer(lab.callbacks.EarlyStopping("old"), lab.checkpoint(), max_epochs=epochs, logfix=logfix)
        trainer.fit(module, data(2), data(1) if hook == "validation_step" else None, ckpt_path=ckpt_path)

    run("old", 1)
    with pytest.raises(RuntimeError, match="`old` which is not available"):
        run("new", 9, "2.ckpt")


@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end", "on_train_epoch_end", "validation_step"])
def test_restored_values_leave_all_three_dicts_once_their_loop_has_run(lab, hook):
    def run(name, epochs, ckpt_path=None):
        def log(self, *_):
            self.parts.update(1.0)
            self.log(name, 1.0, on_step="epoch" not in hook, on_epoch=True, prog_bar=True)
            self.log_dict(self.parts, prog_bar=True, **EPOCH_ONLY)

        hooks = {"validation_step": lambda *_: None, hook: log}
        hooks["on_train_start"] = lambda self: at_start.update(names_in_dicts(self.trainer))
        module = lab.module(**hooks, parts=MetricCollection({f"{name}_mean": MeanMetric()}))
        trainer = lab.trainer(lab.checkpoint(), max_epochs=epochs)
        trainer.fit(module, data(2), data(1), ckpt_path=ckpt_path)
        return names_in_dicts(trainer)

    at_start = set()
    old = run("old", 1)
    assert run("new", 2, "2.ckpt") == {name.replace("old", "new") for name in old}
    assert at_start == old >= {"old", "old_mean"}


def test_restored_validation_value_lasts_until_the_next_validation(lab):
    fit(lab, logs(), 2, lab.checkpoint(), validation=[5])
    seen = []
    module = lab.module(
        validation_step=logs("w"), on_train_epoch_end=lambda self: seen.append(self.trainer.callback_metrics.get("v"))
    )
    lab.trainer(max_epochs=3, check_val_every_n_epoch=3).fit(module, data(2), data(1), ckpt_path="2.ckpt")
    assert seen == [5, None]


@pytest.mark.parametrize("how", ["no dataloader", "no step", "limit_val_batches"])
def test_restored_validation_value_goes_if_there_is_no_validation_any_more(lab, how):
    fit(lab, logs(), 2, lab.checkpoint(), validation=[5])
    module = lab.module(training_step=logs(), **({} if how == "no step" else {"validation_step": logs("v")}))
    trainer = lab.trainer(max_epochs=2, limit_val_batches=0 if how == "limit_val_batches" else None)
    trainer.fit(module, data(2), [] if how == "no dataloader" else data(1), ckpt_path="2.ckpt")
    assert names_in_dicts(trainer) == {"t"}


def test_users_own_entry_under_a_restored_name_stays(lab):
    fit(lab, logs(), 2, lab.checkpoint(), validation=[5])
    module = lab.module(on_train_start=lambda self: self.trainer.callback_metrics.update(t=torch.tensor(7.0)))
    trainer = lab.trainer(max_epochs=2)
    trainer.fit(module, data(2), ckpt_path="2.ckpt")
    assert trainer.callback_metrics == {"t": 7}


def logging_in(lab, batches, as_metric=False):
    """Logs the batch's index as `kept`, and in these batches as `t` too."""

    def step(self, batch, i):
        self.log("kept", float(i), **EPOCH_ONLY)
        if i in batches:
            self.mean.update(float(i))
            self.log("t", self.mean if as_metric else float(i), prog_bar=True, **EPOCH_ONLY)

    return lab.module(training_step=step, mean=MeanMetric())


@BESIDE_STOCK
@pytest.mark.parametrize("as_metric", [False, True], ids=["number", "Metric"])
@pytest.mark.parametrize("every", [1, 2])
def test_key_that_stops_at_a_mid_epoch_resume_has_no_value(lab, logfix, every, as_metric, recwarn):
    first = lab.trainer(lab.checkpoint(every_n_train_steps=4), logfix=logfix)
    first.fit(logging_in(lab, range(0, 8, every), as_metric), data(8))
    trainer = lab.trainer(max_epochs=2, logfix=logfix)
    trainer.fit(logging_in(lab, ()), data(8), ckpt_path="4.ckpt")
    assert (lab.values("t"), lab.values("kept")[-1], names_in_dicts(trainer)) == ([], 3.5, {"kept"})
    if logfix:
        assert (gone(recwarn), list(lab.logfix.history)) == (["'t'"], ["kept"])


def test_key_that_is_gone_stays_gone_over_a_second_resume(lab):
    lab.trainer(lab.checkpoint(every_n_train_steps=3)).fit(logging_in(lab, range(8)), data(8))
    second = lab.trainer(lab.checkpoint(every_n_train_steps=5, filename="second"))
    second.fit(logging_in(lab, ()), data(8), ckpt_path="3.ckpt")
    with pytest.warns(LogFixWarning, match="'t' was not logged again"):
        lab.trainer().fit(logging_in(lab, ()), data(8), ckpt_path="second.ckpt")
    assert (lab.values("t"), lab.values("kept")) == ([], [3.5])


@pytest.mark.parametrize("as_metric", [False, True], ids=["number", "Metric"])
@pytest.mark.parametrize(
    ("batches", "cut"),
    [([0], 4), ([0, 1, 2], 5), ([0, 5], 6), ([5], 6), ([0], 2)],
    ids=["first only", "ceased", "rare", "once, late", "first only, cut soon"],
)
def test_key_that_had_ceased_or_is_rare_keeps_its_value(lab, batches, cut, as_metric, recwarn):
    """The program is the same before and after the resume."""
    lab.trainer(lab.checkpoint(every_n_train_steps=cut)).fit(logging_in(lab, batches, as_metric), data(8))
    lab.trainer().fit(logging_in(lab, batches, as_metric), data(8), ckpt_path=f"{cut}.ckpt")
    assert (lab.values("t"), gone(recwarn)) == ([sum(batches) / len(batches)], [])


@pytest.mark.skipif(RELEASE < (2, 5), reason="earlier releases run the last batch again")
def test_key_that_cannot_be_told_from_a_removed_one_is_left_out_with_a_warning(lab):
    lab.trainer(lab.checkpoint(every_n_train_steps=1)).fit(logging_in(lab, [0]), data(4))
    with pytest.warns(LogFixWarning, match="'t' was not logged again"):
        lab.trainer(max_epochs=2).fit(logging_in(lab, [0]), data(4), ckpt_path="1.ckpt")
    assert lab.points("t") == [(7, 0)]


@pytest.mark.skipif(RELEASE < (2, 5), reason="earlier releases run the last batch again")
def test_key_that_was_logged_to_the_epochs_end_keeps_that_epochs_value(lab):
    lab.trainer(lab.checkpoint(every_n_train_steps=4)).fit(logging_in(lab, range(4)), data(4))
    trainer = lab.trainer(max_epochs=2)
    trainer.fit(logging_in(lab, ()), data(4), ckpt_path="4.ckpt")
    assert (lab.points("t"), names_in_dicts(trainer)) == ([(3, 1.5)], {"kept"})


def test_key_that_comes_back_after_a_validation_has_missed_it_is_whole(lab):
    def run(*callbacks, ckpt_path=None):
        module = logging_in(lab, [0, 1, 7])
        type(module).validation_step = logs("v")
        lab.trainer(*callbacks, val_check_interval=5).fit(module, data(8), data(1), ckpt_path=ckpt_path)

    run(lab.checkpoint(every_n_train_steps=2))
    run(ckpt_path="2.ckpt")
    assert lab.values("t") == pytest.approx([8 / 3])
