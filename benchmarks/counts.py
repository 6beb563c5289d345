"""What is counted, not timed: tensor operations, host reads and memory."""

import gc
import tracemalloc

import torch
from harness import Step, Table, trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from per_key import log, log_dict, values
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_logfix._known_faults.cases.one_process import HostReads


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def _fit(settings, work, logfix, steps, call="fit", **arguments):
    batches = torch.utils.data.DataLoader([torch.ones(8, device=settings.device)] * steps, batch_size=None)
    getattr(trainer(settings.device, logfix, max_epochs=1, **arguments), call)(Step(work), batches)


def operations(settings):
    """Over a whole fit, so that set-up, writes and the audit are in."""

    def count(work, logfix):
        with Operations() as counter:
            _fit(settings, work, logfix, 200)
        return counter.count

    entries, bare = values(20, settings.device), count(None, False)
    works = {
        "stock": (log(entries), False),
        "LogFix": (log(entries), True),
        "LogFix, log_dict": (log_dict(entries), True),
    }
    rows = [{"": name, "operations": (count(*work) - bare) / 200 / 20} for name, work in works.items()]
    return [Table("Tensor operations per key and step at 20 keys, views aside", rows)]


def host_reads(settings):
    """A bar draws by the clock, so its share of a step grows with the step's time."""

    def per_step(logfix, bar, call):
        marks, logging = [], log(values(5, settings.device), prog_bar=True)
        arguments = {"others": [bar()], "enable_progress_bar": True} if bar else {}
        with HostReads() as reads:
            _fit(settings, lambda *step: (marks.append(reads.count), logging(*step)), logfix, 502, call, **arguments)
        return (marks[501] - marks[1]) / 500

    bars = {"none": None, "tqdm": TQDMProgressBar, "Rich": RichProgressBar}
    rows = [
        {"call": call, "bar": name, "stock": per_step(False, bar, call), "LogFix": per_step(True, bar, call)}
        for call in ("fit", "validate")
        for name, bar in bars.items()
    ]
    return [Table("Host reads per step, with 5 prog_bar keys and a write every 50 steps", rows)]


def memory(settings):
    """The most that a fit holds in its last 256 steps; LogFix's buffers fill and empty in cycles."""

    def held(steps):
        logging, seen = log(values(100, settings.device)), []

        def work(module, batch):
            logging(module, batch)
            if module.global_step >= steps - 256 and module.global_step % 16 == 15:
                gc.collect()
                tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]
                storages = {
                    tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors
                }
                del tensors
                seen.append((sum(storages.values()) / 1024, tracemalloc.get_traced_memory()[0] / 1024))

        gc.unfreeze()
        gc.collect()
        tracemalloc.start()
        _fit(settings, work, True, steps)
        tracemalloc.stop()
        return {"steps": steps, "tensors, KiB": max(s[0] for s in seen), "Python objects, KiB": max(s[1] for s in seen)}

    return [Table("Memory at 100 keys", [held(512), held(5120)])]
