"""A Metric's state may hold more than tensors, and the checkpoint must still load with `weights_only=True`."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support import EPOCH_ONLY
from torchmetrics import Metric

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data


class Kept(Metric):
    """Counts its entries."""

    def __init__(self):
        super().__init__()
        self.add_state("entries", [], dist_reduce_fx=None)

    def update(self, entry):
        self.entries.append(entry)

    def compute(self):
        self.computed_from = list(self.entries)
        return torch.tensor(float(len(self.entries)))


class KeptByIdentity(Kept):
    __hash__ = object.__hash__  # torchmetrics' own hashes each entry of a list state


def run(lab, make, *callbacks, ckpt_path=None, **arguments):
    def step(self, batch, i):
        self.kept.update(make(i))
        self.log("count", self.kept, **EPOCH_ONLY)
        self.log("t", float(i), **EPOCH_ONLY)

    module = lab.module(training_step=step, kept=KeptByIdentity())
    lab.trainer(*callbacks, **arguments).fit(module, data(4), ckpt_path=ckpt_path)
    return module.kept.computed_from


ENTRIES = {
    "float64": lambda i: np.array([i, 0.1]),
    "a reversed view": lambda i: np.arange(i + 3, dtype=np.int16)[::-1],
    "bools in two dimensions": lambda i: np.eye(i + 1, dtype=bool),
    "empty": lambda i: np.zeros((0, i), dtype=np.float32),
    "no dimension": lambda i: np.array(i),
    "a number": np.float32,
    "strings": lambda i: [np.array([[str(i), "cat"]]), np.str_(i)],
    "plain objects": lambda i: np.array([str(i), None, [i]], dtype=object),
    "nested": lambda i: {"boxes": (np.full(2, i), [np.int64(i), "cat", None])},
}


@pytest.mark.parametrize("make", ENTRIES.values(), ids=ENTRIES)
def test_numpy_state_comes_back_as_it_was(lab, make):
    run(lab, make, lab.checkpoint(every_n_train_steps=2))
    assert torch.load("2.ckpt", weights_only=True)["global_step"] == 2
    entries = run(lab, make, ckpt_path="2.ckpt")
    assert repr(entries) == repr([make(i) for i in range(4)])  # with the types and dtypes
    assert lab.values("count") == [4]


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
@pytest.mark.skipif(torch.__version__ < "2.1", reason="Lightning's own `state_dict` hashes each module there")
def test_metric_that_cannot_be_hashed_once_it_holds_arrays_is_saved(lab, logfix):
    """Stock hashes a logged Metric, so this one is computed by hand."""

    def on_train_epoch_end(self):
        self.log("count", self.kept.compute())
        self.kept.reset()

    module = lab.module(
        training_step=lambda self, batch, i: self.kept.update(np.full(2, i)),
        on_train_epoch_end=on_train_epoch_end,
        kept=Kept(),
    )
    lab.trainer(lab.checkpoint(every_n_train_steps=2), logfix=logfix).fit(module, data(4))
    assert (torch.load("2.ckpt", weights_only=True)["global_step"], lab.values("count")) == (2, [4])


OTHERS = {
    "an object": Fraction,
    "a set": lambda i: {i},
    "objects in an array": lambda i: np.array([Fraction(i)]),
    "the other byte order": lambda i: np.array([i], dtype=np.dtype("f4").newbyteorder()),
    "a masked array": lambda i: np.ma.array([i], mask=[True]),
}


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_metric_with_other_objects_is_withheld_and_the_rest_is_whole(lab, make):
    run(lab, make, lab.checkpoint(every_n_train_steps=2))
    assert torch.load("2.ckpt", weights_only=True)["global_step"] == 2
    with pytest.warns(LogFixWarning, match=r"no value of the Metric `self\.kept`"):
        run(lab, make, ckpt_path="2.ckpt", max_epochs=2)
    assert (lab.points("count"), lab.values("t")) == ([(7, 4)], [1.5, 1.5])
