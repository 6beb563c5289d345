"""A checkpoint has every rank's sums if all are known to save it. Any other is marked, and starts no collective."""

import contextlib
import threading
import warnings
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from support import EPOCH_ONLY, RELEASE, callback, fit, logs
from torchmetrics import CatMetric

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.cases.ranks_resume_monitors import counted_collectives
from lightning_logfix._known_faults.lab import data

VALUES = [[1, 2, 3, 6], [10, 20, 30, 60]]
MEAN = (1 + 2 + 3 + 6 + 10 + 20 + 30 + 60) / 8
BY_COLLECTIVE = RELEASE >= (2, 1)  # in 2.0 a rank may save alone, so the parts go through the store


def step(self, batch, i):
    self.log("t", batch.mean(), on_epoch=True, sync_dist=True)


def dump_on_rank_zero(trainer, path):
    if trainer.is_global_zero:
        torch.save(trainer._checkpoint_connector.dump_checkpoint(), path)


def dumps_in_each_hook(lab):
    started = []

    def dump(self, trainer, *_):
        with counted_collectives() as calls:
            dump_on_rank_zero(trainer, "dump.ckpt")
        started.extend(calls)

    hooks = ["on_train_start", "on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"]
    hooks += ["on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end"]
    seen = []
    for logfix in (False, {"mode": "audit"}, {"mode": "fix"}):
        dumps = callback(**dict.fromkeys(hooks, dump))
        fit(lab, step, VALUES[lab.rank], dumps, validation=2, max_epochs=2, logfix=logfix)
        seen.append((lab.values("t_step"), lab.values("t_epoch")))
    return seen, started


def test_rank_zero_alone_may_ask_for_a_checkpoints_contents(on_ranks):
    (seen, started), _ = on_ranks(dumps_in_each_hook)
    assert seen == [([5.5, 11, 16.5, 33] * 2, [MEAN] * 2)] * 3
    assert started == []


def save_plainly(trainer, path):
    trainer.save_checkpoint(path)


def save_from_a_thread(trainer, path):
    thread = threading.Thread(target=trainer.save_checkpoint, args=(path,))
    thread.start()
    thread.join()


def crash(trainer, path):
    raise ZeroDivisionError


def resumed(lab, path):
    """The epochs' means, and whether LogFix said that it withholds one."""
    dist.barrier()  # the file is there
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lab.trainer(max_epochs=2).fit(lab.module(training_step=step), data([5] * 4), ckpt_path=path)
    said = [str(warning.message) for warning in caught if warning.category is LogFixWarning]
    return [(row["epoch"], row["t_epoch"]) for _, row in lab.rows if "t_epoch" in row], any(
        "incomplete" in s for s in said
    )


def saves_in_mid_epoch(lab):
    seen = {}
    for save in (save_plainly, dump_on_rank_zero, save_from_a_thread, crash):
        path = f"{save.__name__}.ckpt"

        def start(self, batch, i, save=save, path=path):
            if i == 2:
                save(self.trainer, path)

        on_exception = callback(on_exception=lambda _, trainer, *__, path=path: trainer.save_checkpoint(path))
        with counted_collectives() as calls, contextlib.suppress(ZeroDivisionError):
            fit(lab, step, VALUES[lab.rank], on_exception, module={"on_train_batch_start": start})
        seen[save.__name__] = "gather" in calls, lab.values("t_epoch"), *resumed(lab, path)
    return seen


def test_only_a_plain_save_on_all_ranks_has_their_sums(on_ranks):
    seen, _ = on_ranks(saves_in_mid_epoch)
    whole = (1 + 2 + 10 + 20 + 4 * 5) / 8
    assert seen == {
        "save_plainly": (BY_COLLECTIVE, [MEAN], [(0, whole), (1, 5)], False),
        "dump_on_rank_zero": (False, [MEAN], [(1, 5)], True),
        "save_from_a_thread": (False, [MEAN], [(1, 5)], True),
        "crash": (False, [], [(1, 5)], True),
    }


def saves_by_callback(lab):
    fit(lab, step, VALUES[lab.rank], lab.checkpoint(every_n_train_steps=2))
    by_step = resumed(lab, "2.ckpt")
    at_end = callback(on_train_epoch_end=lambda _, trainer, __: dump_on_rank_zero(trainer, "end.ckpt"))
    fit(lab, step, VALUES[lab.rank], at_end)
    return by_step, resumed(lab, "end.ckpt")[1], [point.value for point in lab.logfix.history["t"]]


def test_model_checkpoint_and_a_dump_at_an_epochs_end_withhold_nothing(on_ranks):
    (by_step, warned, history), _ = on_ranks(saves_by_callback)
    assert by_step == ([(0, (1 + 2 + 10 + 20 + 4 * 5) / 8), (1, 5)], False)
    assert (warned, history[0], history[-1]) == (False, MEAN, 5)


def bytes_received_in_a_save(lab):
    received = []

    def counting(real, group, outputs, *args, **kwargs):
        received.extend(tensor.numel() * tensor.element_size() for tensors in outputs for tensor in tensors)
        return real(group, outputs, *args, **kwargs)

    def gains(self, batch, i):
        self.kept.update(torch.rand(50_000, generator=torch.Generator().manual_seed(10 * lab.rank + i)))
        logs(**EPOCH_ONLY)(self, batch)

    def save(self, batch, i):
        if i == 3:
            with contextlib.ExitStack() as stack:
                for name in ("allgather", "gather"):
                    spy = partial(counting, getattr(dist.ProcessGroup, name))
                    stack.enter_context(mock.patch.object(dist.ProcessGroup, name, lambda *a, spy=spy: spy(*a)))
                self.trainer.save_checkpoint("big.ckpt")

    def count(self):
        self.log("kept", float(len(self.kept.compute())))

    hooks = {"training_step": gains, "on_train_epoch_end": count}
    lab.trainer().fit(lab.module(**hooks, kept=CatMetric(), on_train_batch_start=save), data(4))
    lab.trainer().fit(lab.module(**hooks, kept=CatMetric()), data(4), ckpt_path="big.ckpt")
    return sum(received), lab.values("kept")


def test_state_goes_only_to_the_rank_that_writes_it(on_ranks):
    (on_zero, kept), (on_one, _) = on_ranks(bytes_received_in_a_save)
    assert kept == [2 * 4 * 50_000]
    assert (on_zero > 2 * 3 * 50_000 * 3) == BY_COLLECTIVE  # three of a random float's four bytes do not compress
    assert on_one < 50_000
