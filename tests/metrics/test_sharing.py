"""A Metric gives each stage and dataloader its own result, also after an early reset and a sanity check."""

import pytest
import torch
from support import EPOCH_ONLY, StatefulBatches, callback, found
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MetricTracker, MinMaxMetric, MinMetric, SumMetric

from lightning_logfix._known_faults.lab import data


def feeds(name=None, **arguments):
    """A step that updates `self.m`, and logs it under the name."""

    def step(self, batch, i, dataloader_idx=0):
        self.m(batch)
        if name:
            self.log(name, self.m, **{**EPOCH_ONLY, **arguments})

    return step


def logs_object(name):
    return lambda self: self.log(name, self.m)


def logs_result(name):
    def hook(self):
        self.log(name, self.m.compute())
        self.m.reset()

    return hook


def reasons(lab):
    return {(change.key, change.reason) for change in lab.logfix.changes}


def two_loaders(lab, metric):
    def step(self, batch, i, dataloader_idx):
        feeds("own")(self, batch, i)
        self.log("pooled", self.m, add_dataloader_idx=False)

    model = lab.module(validation_step=step, on_validation_epoch_end=logs_object("at_end"), m=metric)
    loaders = [data([8 + 2 * lab.rank, 6]), data([4, 2 - 2 * lab.rank]), data([5, 5])]
    trainer = lab.trainer()
    trainer.validate(model, loaders, verbose=False)
    names = [*(f"own/dataloader_idx_{i}" for i in range(3)), "pooled", "at_end"]
    return [float(trainer.callback_metrics[name]) for name in names], [f.rule for f in lab.logfix.findings]


@pytest.mark.parametrize(("metric", "expected"), [(MeanMetric, [7, 3, 5, 5, 5]), (MaxMetric, [8, 4, 5, 8, 8])])
def test_each_dataloader_has_its_own_and_a_key_for_all_has_all(lab, metric, expected):
    assert two_loaders(lab, metric()) == (expected, [])
    assert ("own/dataloader_idx_1", "its Metric is kept apart from the other dataloaders") in reasons(lab)


def both_kinds(lab):
    return [two_loaders(lab, metric()) for metric in (MeanMetric, MaxMetric)], stages(lab, "steps", 2)


def test_on_ranks(on_ranks):
    loaders = [([7.5, 2.5, 5, 5, 5], []), ([10, 4, 5, 10, 10], [])]
    assert on_ranks(both_kinds) == [(loaders, ([2.5] * 2, [20] * 2, []))] * 2


PROGRAMS = {
    "steps": {"training_step": feeds("t"), "validation_step": feeds("v")},
    "training at its end": {
        "training_step": feeds(),
        "on_train_epoch_end": logs_object("t"),
        "validation_step": feeds("v"),
    },
    "validation at its end": {
        "training_step": feeds("t"),
        "validation_step": feeds(),
        "on_validation_epoch_end": logs_object("v"),
    },
    "both at their end": {
        "training_step": feeds(),
        "validation_step": feeds(),
        "on_train_epoch_end": logs_object("t"),
        "on_validation_epoch_end": logs_object("v"),
    },
    "computed and reset": {
        "training_step": feeds(),
        "validation_step": feeds(),
        "on_train_epoch_end": logs_result("t"),
        "on_validation_epoch_end": logs_result("v"),
    },
}


def stages(lab, program, sanity, **arguments):
    trainer = lab.trainer(max_epochs=2, num_sanity_val_steps=sanity, **arguments)
    trainer.fit(lab.module(**PROGRAMS[program], m=MeanMetric()), data([1, 2, 3, 4]), data([10, 30]))
    train, validation = ([point.value for point in lab.logfix.history[name]] for name in "tv")
    return train, validation, [finding.rule for finding in lab.logfix.findings]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(("sanity", "interval"), [(0, 4), (2, 4), (0, 2), (2, 3)])
def test_training_and_validation_each_have_their_own(lab, program, sanity, interval):
    assert stages(lab, program, sanity, val_check_interval=interval) == ([2.5] * 2, [20] * (4 // interval * 2), [])
    assert ("t", "its Metric is kept apart from the other stage") in reasons(lab)


def test_a_collection_with_a_compute_group(lab):
    def step(name):
        def logs(self, batch, i):
            self.scores.update(batch)
            self.log_dict({f"{name}_{k}": m for k, m in self.scores.items(copy_state=False)}, **EPOCH_ONLY)

        return logs

    scores = MetricCollection({"a": MeanMetric(), "b": MeanMetric(), "low": MinMetric()})
    model = lab.module(training_step=step("t"), validation_step=step("v"), scores=scores)
    lab.trainer(max_epochs=2, val_check_interval=2).fit(model, data([1, 2, 3, 4]), data([10, 30]))
    expected = {"t_a": {2.5}, "t_b": {2.5}, "t_low": {1}, "v_a": {20}, "v_b": {20}, "v_low": {10}}
    assert {name: set(lab.values(name)) for name in expected} == expected


def test_validation_may_read_the_metric_of_training(lab):
    def validation_step(self, batch, i):
        self.log("gap", batch.mean() - self.m.compute())

    def hook(self):
        self.log("read", self.m.compute())
        self.log("object", self.m)

    model = lab.module(
        training_step=feeds("t"), validation_step=validation_step, on_validation_epoch_end=hook, m=MeanMetric()
    )
    lab.trainer(val_check_interval=2, max_epochs=2).fit(model, data([1, 2, 3, 4]), data([10, 30]))
    so_far = [1.5, 2.5] * 2
    assert [lab.values(name) for name in ("t", "read", "object")] == [[2.5] * 2, so_far, so_far]
    assert lab.values("gap") == [20 - mean for mean in so_far]


def test_a_count_over_both_stages_that_nobody_resets_stays_one(lab):
    hook = {"on_validation_epoch_end": lambda self: self.log("seen", self.m.compute())}
    model = lab.module(training_step=feeds(), validation_step=feeds(), **hook, m=SumMetric())
    lab.trainer(max_epochs=2).fit(model, data([1, 2]), data([10]))
    assert lab.values("seen") == [13, 26]


def test_a_metric_that_only_validation_resets_does_not_grow_for_good(lab):
    model = lab.module(training_step=feeds(), validation_step=feeds("v"), m=MeanMetric())
    lab.trainer(max_epochs=3).fit(model, data([1, 2]), data([10]))
    assert (lab.values("v"), float(model.m.weight)) == ([10] * 3, 0)


def test_a_test_does_not_get_what_training_has_left(lab):
    model = lab.module(training_step=feeds(), test_step=feeds("v"), m=MeanMetric())
    lab.trainer().fit(model, data([1, 2]))
    assert lab.trainer().test(model, data([10, 30]), verbose=False) == [{"v": 20}]


@pytest.mark.parametrize("step", [2, 4])
def test_a_checkpoint_at_a_validations_end_has_the_state_of_training(lab, step):
    def fit(*callbacks, **arguments):
        trainer = lab.trainer(*callbacks, val_check_interval=2, max_epochs=2)
        trainer.fit(
            lab.module(**PROGRAMS["steps"], m=MeanMetric()), StatefulBatches([3] * 4), data([10, 30]), **arguments
        )

    fit(lab.checkpoint(save_on_train_epoch_end=False))
    fit(ckpt_path=f"{step}.ckpt")
    assert (lab.values("t"), set(lab.values("v"))) == ([3, 3], {20})


def early_resets(lab):
    def hook(self):
        for name, scale in (("a", 1), ("b", 10)):
            self.other.reset()
            self.other.update(scale * (1.0 + 2 * lab.rank))
            self.log(name, self.other)
        self.log("v", self.m)
        self.m.reset()
        self.log("later", self.later)
        self.later.update(7.0)

    hooks = {"validation_step": feeds(), "on_validation_epoch_end": hook}
    model = lab.module(**hooks, m=MeanMetric(), other=MeanMetric(), later=MeanMetric())
    return lab.trainer().validate(model, data([2, 4 + 4 * lab.rank]), verbose=False), lab.logfix.findings


def test_a_metric_that_is_reset_after_the_call_gives_its_result_at_the_call(lab):
    assert early_resets(lab) == ([{"a": 1, "b": 10, "v": 3, "later": 7}], [])
    assert {key for key, reason in reasons(lab) if "before the reset" in reason} == {"a", "v"}


def test_early_resets_on_ranks(on_ranks):
    assert on_ranks(early_resets) == [([{"a": 2, "b": 20, "v": 4, "later": 7}], [])] * 2


def test_a_validation_hook_that_resets_the_metric_of_training(lab):
    hooks = {"validation_step": lambda *_: None, "on_validation_epoch_end": lambda self: self.m.reset()}
    lab.trainer(max_epochs=2).fit(lab.module(training_step=feeds("t"), **hooks, m=MeanMetric()), data([1, 3]), data(1))
    assert (lab.values("t"), lab.logfix.findings) == ([2, 2], [])


def best_so_far(lab, **arguments):
    def hook(self):
        self.best(40.0 if self.trainer.sanity_checking else [2.0, 9.0, 4.0][self.current_epoch])
        self.log("best", self.best.compute())

    def note(self, trainer, module):
        self.seen.update(1)
        module.log("validations", self.seen.compute())

    counter = callback(on_validation_epoch_end=note)
    counter.seen = SumMetric()
    model = lab.module(validation_step=lambda *_: None, on_validation_epoch_end=hook, best=MaxMetric())
    lab.trainer(counter, max_epochs=3, num_sanity_val_steps=1, **arguments).fit(model, data(1), data(1))


def test_the_sanity_check_is_in_no_metric_that_lasts(lab):
    best_so_far(lab)
    assert (lab.values("best"), lab.values("validations"), lab.logfix.findings) == ([2, 9, 9], [1, 2, 3], [])
    assert ("best", "its Metric leaves the sanity check out") in reasons(lab)


def test_audit_mode_keeps_the_sanity_check_and_gives_both_numbers(lab):
    best_so_far(lab, logfix={"mode": "audit"})
    finding = found(lab)["metric-never-reset", "best"]
    assert (lab.values("best"), finding.logged, finding.correct) == ([40] * 3, 40, 2)


def test_audit_mode_reports_a_shared_metric_with_both_numbers(lab):
    stages(lab, "steps", 0, logfix={"mode": "audit"})
    assert [found(lab)["shared-metric", name].correct for name in "tv"] == [2.5, 20]
    assert torch.tensor(lab.values("t")).isnan().all()


def resumed_records(lab, at_validation_end=False):
    """The scores are 9, 2 and 4 on rank 0, and 1 more on rank 1."""

    def step(self, batch, i):
        score = [9.0, 2.0, 4.0][self.current_epoch] + lab.rank
        for metric in (self.each_epoch, self.extremes):
            metric.update(score)

    def hook(self):
        self.best.update(self.each_epoch.compute())
        self.log_dict({"best": self.best.compute(), "each_epoch": self.each_epoch.compute()})
        self.log("max", self.extremes.compute()["max"])
        self.extremes.reset()

    def fit(*callbacks, **arguments):
        metrics = {"best": MaxMetric(), "each_epoch": MaxMetric(), "extremes": MinMaxMetric(MeanMetric())}
        resets = {
            "on_train_start": lambda self: self.best.reset(),
            "on_train_epoch_start": lambda self: self.each_epoch.reset(),
        }
        model = lab.module(validation_step=step, on_validation_epoch_end=hook, **resets, **metrics)
        lab.trainer(*callbacks, max_epochs=3).fit(model, data(1), data(1), **arguments)

    fit(lab.checkpoint(save_on_train_epoch_end=not at_validation_end))
    fit(ckpt_path=lab.folder / "1.ckpt")
    return [lab.values(name)[-2:] for name in ("best", "each_epoch", "max")]


@pytest.mark.parametrize("at_validation_end", [False, True])
def test_a_best_so_far_goes_on_after_a_resume(lab, at_validation_end):
    assert resumed_records(lab, at_validation_end) == [[9, 9], [2, 4], [9, 9]]
    assert ("best", "carried through a resume") in reasons(lab)


def test_a_best_so_far_goes_on_after_a_resume_on_ranks(on_ranks):
    assert on_ranks(resumed_records)[0] == [[10, 10], [3, 5], [9.5, 9.5]]


def test_what_stock_would_have_logged_alike_is_no_change(lab):
    def hook(self):
        self.best(-1.0 if self.trainer.sanity_checking else 1.0)
        self.log("best", self.best.compute())

    hooks = {"training_step": feeds("t"), "validation_step": lambda *_: None, "on_validation_epoch_end": hook}
    model = lab.module(**hooks, m=MeanMetric(), best=MaxMetric())
    lab.trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, data([1, 3]), data(1))
    assert (lab.values("t"), lab.values("best"), lab.logfix.changes) == ([2, 2], [1, 1], [])


def test_a_metric_tracker_has_no_step_for_the_sanity_check(lab):
    def end(self):
        self.log("best", self.m.best_metric())

    hooks = {"on_validation_epoch_start": lambda self: self.m.increment(), "on_validation_epoch_end": end}
    module = lab.module(validation_step=feeds(), m=MetricTracker(MeanMetric(), maximize=False), **hooks)
    lab.trainer(max_epochs=2, num_sanity_val_steps=1).fit(module, data(1), data([1, 9]))
    assert lab.values("best") == module.m.compute_all().tolist() == [5, 5]


class KeepsItsSum(SumMetric):
    """As FID does with the real images' features."""

    def reset(self):
        (name,) = self._defaults  # which depends on the release of torchmetrics
        kept = getattr(self, name)
        super().reset()
        setattr(self, name, kept)


@pytest.mark.parametrize("kind", [SumMetric, KeepsItsSum])
def test_a_reference_that_only_the_sanity_check_feeds_stays(lab, kind):
    def step(self, batch, i):
        if self.trainer.sanity_checking:
            self.m.update(batch)

    def end(self):
        self.log("v", self.m.compute())
        if kind is KeepsItsSum:
            self.m.reset()

    module = lab.module(validation_step=step, on_validation_epoch_end=end, m=kind())
    lab.trainer(max_epochs=2, num_sanity_val_steps=-1).fit(module, data(1), data([1, 9]))
    assert lab.values("v") == [10, 10]


def test_trainings_data_does_not_come_back_once_a_hook_has_taken_its_result_and_reset_it(lab):
    hooks = {"on_validation_epoch_start": logs_result("t"), "on_validation_epoch_end": logs_result("v")}
    module = lab.module(training_step=feeds(), validation_step=feeds(), m=MeanMetric(), **hooks)
    lab.trainer(val_check_interval=2).fit(module, data([1, 3, 10, 30]), data([7]))
    assert (lab.values("t"), lab.values("v")) == ([2, 20], [7, 7])
