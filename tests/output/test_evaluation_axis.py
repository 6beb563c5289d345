"""The x of an evaluation's step value counts the batches, whether they log or not."""

import pytest
from support import fit

from lightning_logfix._known_faults.lab import data


def logs_when(condition):
    def step(self, batch, i, dataloader_idx=0):
        if condition(self, i):
            self.log("v", batch.mean(), on_step=True, on_epoch=False)

    return step


def xs(lab, tag="v"):
    return [x for x, _ in lab.points(tag)]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda self, i: i == 0, [0, 5, 10]),
        (lambda self, i: i == 3, [3, 8, 13]),
        (lambda self, i: i == 1 and self.current_epoch == 2, [11]),
    ],
    ids=["first-batch", "later-batch", "last-epoch"],
)
def test_a_key_from_one_batch(lab, condition, expected):
    module = {"validation_step": logs_when(condition)}
    fit(lab, lambda *_: None, 1, validation=5, module=module, max_epochs=3, num_sanity_val_steps=2)
    assert xs(lab) == expected


def test_stock_starts_each_epoch_at_the_same_x(lab):
    module = {"validation_step": logs_when(lambda self, i: i == 0)}
    fit(lab, lambda *_: None, 1, validation=5, module=module, max_epochs=3, logfix=False)
    assert xs(lab)[::5] == [0, 5, 10]  # and repeats the value at each batch between


def test_each_dataloader_counts_its_own_batches(lab):
    model = lab.module(validation_step=logs_when(lambda self, i: i == 0))
    lab.trainer(max_epochs=3).fit(model, data(1), [data(5), data(2)])
    assert (xs(lab, "v/dataloader_idx_0"), xs(lab, "v/dataloader_idx_1")) == ([0, 5, 10], [0, 2, 4])


def test_repeated_tests_go_on_counting(lab):
    trainer, model = lab.trainer(), lab.module(test_step=logs_when(lambda self, i: i == 0))
    for _ in range(3):
        trainer.test(model, data(5), verbose=False)
    assert xs(lab) == [0, 5, 10]
