"""LogFix's collectives under other strategies, warning filters, and a process group that goes away."""

import warnings
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from support import NAMESPACE, fit
from torchmetrics import MeanMetric

from lightning_logfix._known_faults.lab import data

VALUES = [[1, 2, 3, 6], [10, 20, 30, 60]]
RIGHT = [5.5, 11, 16.5, 33], [16.5], [16.5]


def step(self, batch, i):
    self.mean.update(batch)
    self.log("t", batch.mean(), on_epoch=True, sync_dist=True)
    self.log("m", self.mean, on_step=False, on_epoch=True)


def curves(lab):
    return lab.values("t_step"), lab.values("t_epoch"), lab.values("m")


def future_warnings_are_errors(lab):
    def run(logfix):
        saver = lab.checkpoint(every_n_train_steps=2, dirpath=str(lab.folder / str(len(seen))))
        fit(lab, step, VALUES[lab.rank], saver, validation=2, module={"mean": MeanMetric()}, logfix=logfix)
        seen.append(curves(lab))

    seen = []
    with warnings.catch_warnings(record=True) as in_stock:
        warnings.simplefilter("always")
        run(False)
    warnings.simplefilter("error", FutureWarning)
    for warning in in_stock:  # a user would have had to let these pass
        warnings.filterwarnings("ignore", category=warning.category, lineno=warning.lineno)
    run({"mode": "audit"})
    run({"mode": "fix"})
    return seen


def test_logfix_adds_no_future_warning(on_ranks):
    assert on_ranks(future_warnings_are_errors)[0] == [RIGHT] * 3


def destroys_the_group(lab):
    def destroy(self):
        groups.append(dist.group.WORLD)  # freed by DDP under the GIL, it can deadlock with its threads, in stock too
        dist.barrier()
        dist.destroy_process_group()
        self.trainer.save_checkpoint("after.ckpt")

    seen, groups = [], []
    for hook in ("on_train_end", "on_fit_end"):
        for logfix in (False, {"mode": "audit"}, {"mode": "fix"}):
            fit(lab, step, VALUES[lab.rank], module={"mean": MeanMetric(), hook: destroy}, logfix=logfix)
            seen.append((curves(lab), dist.is_initialized()))
            store = dist.FileStore(str(lab.folder / f"group{len(seen)}"), lab.ranks)
            dist.init_process_group("gloo", None, timedelta(seconds=40), lab.ranks, lab.rank, store)
    return seen


def test_the_user_may_destroy_the_process_group_at_the_end(on_ranks):
    assert on_ranks(destroys_the_group)[0] == [(RIGHT, False)] * 6


def concatenating_strategy(lab):
    shapes = []

    class Concatenates(import_module(f"{NAMESPACE}.strategies").DDPStrategy):
        """As XLA's does with a tensor that has a dimension."""

        def all_gather(self, tensor, group=None, sync_grads=False):
            shapes.append(tensor.ndim)
            parts = [torch.empty_like(tensor) for _ in range(self.world_size)]
            dist.all_gather(parts, tensor)
            return torch.cat(parts)

    def run(values, *callbacks, path=None, **arguments):
        trainer = lab.trainer(*callbacks, strategy=Concatenates(), **arguments)
        trainer.fit(lab.module(training_step=step, mean=MeanMetric()), data(values), ckpt_path=path)
        return curves(lab), trainer.callback_metrics["t_step"].item()

    audited = run(VALUES[lab.rank], logfix={"mode": "audit", "strict": True})
    fixed = run(VALUES[lab.rank], lab.checkpoint(every_n_train_steps=2))
    return audited, fixed, run([5] * 4, path="2.ckpt")[0][1:], set(shapes)


def test_a_strategy_whose_all_gather_concatenates(on_ranks):
    resumed = [(1 + 2 + 10 + 20 + 4 * 5) / 8]
    assert on_ranks(concatenating_strategy) == [((RIGHT, 33), (RIGHT, 33), (resumed, resumed), {1, 2})] * 2
