"""Signal handlers that save a checkpoint, on ranks that the signal finds at different points."""

import os
import signal
import sys
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import NAMESPACE, RELEASE, L
from sync.in_turn import in_turn

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")]
VALUES = [[1, 2, 3, 6], [10, 20, 30, 60]]
HOOKS = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
HOOKS += ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end")
# Each rank's point and batch. In stock no collective lies between the two.
PLACES = [
    (("on_train_batch_start", 1), ("on_train_batch_start", 1)),
    (("training_step", 2), ("on_before_backward", 2)),
    (("on_after_backward", 0), ("on_train_batch_end", 0)),
    (("on_train_batch_end", 1), ("on_before_optimizer_step", 1)),
    (("on_before_optimizer_step", 3), ("on_train_epoch_end", 3)),
]
APART = []
if not hasattr(L.loops._TrainingEpochLoop, "_broadcast_sigterm_tensor"):  # which starts each batch with a collective
    APART.append((("on_train_batch_end", 1), ("on_train_batch_start", 2)))


def step(self, batch, i):
    self.log("t", batch.mean(), on_epoch=True, sync_dist=True)


def signalled_module(lab, place, number, **hooks):
    """It sends itself the signal once, at `place`. Python runs the handler before the next line."""
    sent = []

    def reach(point, module, *_):
        if not sent and (point, module.trainer.fit_loop.epoch_loop.batch_idx) == place:
            sent.append(point)
            signal.raise_signal(number)

    def training_step(self, batch, i):
        step(self, batch, i)
        reach("training_step", self)

    def backward(self, loss):
        loss.backward()
        reach("backward", self)  # where Python handles a signal that has come during the pass

    hooks = {hook: lambda *args, hook=hook: reach(hook, *args) for hook in HOOKS} | hooks
    return lab.module(training_step=training_step, backward=backward, **hooks)


def outcome(lab, module):
    return module.weight.item(), lab.values("t_step"), lab.values("t_epoch"), sorted(map(str, Path().glob("*.ckpt")))


def resume(lab, path):
    """The epochs that get a mean, and whether LogFix said that it withholds one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # By the index, because the dataloader starts over.
        module = lab.module(training_step=lambda self, _, i: step(self, torch.tensor(1.0 * VALUES[lab.rank][i]), i))
        lab.trainer(max_epochs=2).fit(module, data(4), ckpt_path=path)
    warned = any(warning.category is LogFixWarning and "incomplete" in str(warning.message) for warning in caught)
    return [(row["epoch"], row["t_epoch"]) for _, row in lab.rows if "t_epoch" in row], warned


def requeue(places, mode, lab):
    stub = lab.folder / f"bin{lab.rank}" / "scontrol"
    stub.parent.mkdir()
    stub.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    stub.chmod(0o755)
    job = {"JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": lab.rank, "LOCALID": lab.rank, "NODEID": 0}
    variables = {f"SLURM_{name}": str(value) for name, value in job.items()} | {"PATH": str(stub.parent)}
    with mock.patch.dict(os.environ, variables):
        cluster = import_module(f"{NAMESPACE}.plugins.environments").SLURMEnvironment()
        module = signalled_module(lab, places[lab.rank], signal.SIGUSR1)
        trainer = lab.trainer(plugins=[cluster], logfix=mode != "stock" and {"mode": mode}, max_epochs=2)
        trainer.fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module), Path("requeued").read_text()


def beside_stock(program, cases, folder):
    """Rank 0's results, by case and mode."""
    runs = [(case, mode) for case in cases for mode in ("stock", "audit", "fix")]
    results = in_turn([partial(program, *run) for run in runs], folder, patience=15)
    return {run: seen[0] if isinstance(seen, list) else seen.details for run, seen in zip(runs, results, strict=True)}


def whole_run(file):
    return -8, [5.5, 11, 16.5, 33] * 2, [16.5] * 2, [file]


@pytest.mark.parametrize(
    "places",
    [
        pytest.param(PLACES + APART, id="between hooks"),
        pytest.param([(("backward", 1), ("on_before_optimizer_step", 1))], id="in the backward pass"),
    ],
)
def test_slurms_requeue_saves_and_goes_on_as_in_stock(tmp_path, places):
    seen = beside_stock(requeue, places, tmp_path)
    assert seen == dict.fromkeys(seen, (whole_run("hpc_ckpt_1.ckpt"), "requeue 7\n"))


def save(trainer, *_):
    trainer.save_checkpoint("signal.ckpt")


class Saver:
    def __init__(self, trainer):
        self.trainer = trainer

    def __call__(self, number, frame):
        save(self.trainer)

    def method(self, number, frame):
        del number, frame
        save(self.trainer)


def preempt(owner, *arguments):
    owner.job.method(*arguments)


HANDLERS = {
    "lambda": lambda trainer: lambda *_: save(trainer),
    "partial": lambda trainer: partial(save, trainer),
    "method": lambda trainer: Saver(trainer).method,
    "object": Saver,
    "through another object": lambda trainer: partial(preempt, SimpleNamespace(job=Saver(trainer))),
    "late": lambda trainer: Saver(trainer).method,
}


def own_handler(case, mode, lab):
    kind, places = case
    trainer = lab.trainer(logfix=mode != "stock" and {"mode": mode}, max_epochs=2)
    handler, installed = HANDLERS[kind](trainer), []

    def install(self=None, optimizer=None):
        if self is None or self.global_step == 1:
            signal.signal(signal.SIGUSR2, handler)

    def note(self):
        installed.append(signal.getsignal(signal.SIGUSR2) is handler)

    hooks = {"on_before_zero_grad": install} if kind == "late" else {}
    module = signalled_module(lab, places[lab.rank], signal.SIGUSR2, on_train_end=note, **hooks)
    signal.signal(signal.SIGUSR2, signal.SIG_DFL if kind == "late" else handler)
    trainer.fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module), installed, resume(lab, "signal.ckpt") if mode == "fix" else None


def test_a_users_handler_saves_as_in_stock_and_its_resume_is_exact(tmp_path):
    cases = [(kind, PLACES[1]) for kind in HANDLERS] + [(kind, PLACES[3]) for kind in ("lambda", "late")]
    cases.append(("through another object", (("on_train_batch_end", 1), ("on_after_backward", 1))))
    cases.append(("method", (("backward", 1), ("on_after_backward", 1))))
    seen = beside_stock(own_handler, cases + [("method", places) for places in APART], tmp_path)
    resumed = {"fix": ([(0, 16.5), (1, 16.5)], False)}
    assert seen == {(case, mode): (whole_run("signal.ckpt"), [True], resumed.get(mode)) for case, mode in seen}


def handled_by_rank_zero_alone(lab):
    """The other rank only joins the barrier, so rank 0 waits for its part in vain."""
    trainer = lab.trainer(max_epochs=2)
    join_barrier = trainer.strategy.barrier if RELEASE >= (2, 1) else int  # 2.0 saves without one
    signal.signal(signal.SIGUSR2, partial(save, trainer) if lab.rank == 0 else lambda *_: join_barrier())
    module = signalled_module(lab, ("training_step", 2), signal.SIGUSR2)
    with mock.patch("lightning_logfix._lightning.distributed.store._SECONDS", 0.1):
        trainer.fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module), resume(lab, "signal.ckpt")


def test_without_another_ranks_part_the_file_is_written_and_its_resume_withholds(on_ranks):
    assert on_ranks(handled_by_rank_zero_alone)[0] == (whole_run("signal.ckpt"), ([(1, 16.5)], True))


def saved_by_rank_zero_alone(lab):
    def on_train_batch_start(self, batch, i):
        if lab.rank == 0 and self.global_step == 2:
            save(self.trainer)

    module = lab.module(training_step=step, on_train_batch_start=on_train_batch_start)
    with mock.patch("lightning_logfix._lightning.distributed.store._SECONDS", 0.1):
        lab.trainer(max_epochs=2).fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module), resume(lab, "signal.ckpt")


@pytest.mark.skipif(RELEASE >= (2, 1), reason="from 2.1 on, saving has a barrier")
def test_where_stock_lets_rank_zero_save_alone_logfix_does(on_ranks):
    assert on_ranks(saved_by_rank_zero_alone)[0] == (whole_run("signal.ckpt"), ([(1, 16.5)], True))


def terminated(places, mode, lab):
    module = signalled_module(lab, places[lab.rank], signal.SIGTERM)
    trainer = lab.trainer(lab.callbacks.OnExceptionCheckpoint(".", "end"), logfix=mode != "stock" and {"mode": mode})
    with pytest.raises(SystemExit):
        trainer.fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module)


def test_sigterm_ends_the_run_at_the_step_at_which_it_ends_stock(tmp_path):
    seen = beside_stock(terminated, PLACES[1:], tmp_path)
    for (places, mode), result in seen.items():
        steps = places[0][1] + 1
        assert result == (-steps, [5.5, 11, 16.5, 33][:steps], [16.5] * (steps == 4), ["end.ckpt"]), (places, mode)


def flagged(places, mode, lab):
    def save_if_asked(self, *_):
        if self.should_save_checkpoint:
            self.should_save_checkpoint = False
            self.trainer.save_checkpoint(f"after_{self.global_step}.ckpt")

    def ask(*_):
        module.should_save_checkpoint = True

    signal.signal(signal.SIGUSR2, ask)
    hooks = {"on_train_batch_end": save_if_asked, "should_save_checkpoint": False}
    module = signalled_module(lab, places[lab.rank], signal.SIGUSR2, **hooks)
    lab.trainer(logfix=mode != "stock" and {"mode": mode}, max_epochs=2).fit(module, data(VALUES[lab.rank]))
    return outcome(lab, module)


def test_all_ranks_see_a_handlers_flag_in_the_same_step(tmp_path):
    around = [(("training_step", 1), ("on_after_backward", 1)), (("backward", 1), ("on_train_batch_start", 1))]
    after = (("on_after_backward", 1), ("on_before_optimizer_step", 1))
    for (places, mode), result in beside_stock(flagged, [*around, after], tmp_path).items():
        assert result == whole_run("after_3.ckpt" if (places, mode) == (after, "fix") else "after_2.ckpt")


def order_of_events(lab):
    events = []

    def wait_for_all():
        torch.distributed.barrier()
        events.append(("handled after", lab.values("t_step")))

    signal.signal(signal.SIGUSR2, lambda *_: wait_for_all())
    for place in (("training_step", 1), ("on_after_backward", 1), ("on_train_batch_end", 1)):
        lab.trainer().fit(signalled_module(lab, place, signal.SIGUSR2), data(VALUES[lab.rank]))
    return events


def test_after_the_backward_pass_a_handler_with_a_collective_runs_once_the_step_is_written(on_ranks):
    written = [[5.5], [5.5, 11], [5.5, 11]]
    assert on_ranks(order_of_events) == [[("handled after", values) for values in written]] * 2
