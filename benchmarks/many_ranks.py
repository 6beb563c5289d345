"""What rank 0 of a large job spends on a step, a draw of the bar and a write. The other ranks are simulated."""

import statistics
import time
from functools import partial

import torch
from counts import Operations
from harness import Step, Table, in_turn, trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from per_key import log, values

KEYS, WRITE_EVERY = 20, 50


class Simulated(SingleDeviceStrategy):
    """Each of the other ranks sends what this one does, and the network takes no time."""

    def __init__(self, device, size):
        super().__init__(device)
        self.world_size = size

    def all_gather(self, tensor, group=None, sync_grads=False):
        return tensor.expand(self.world_size, *tensor.shape).contiguous()


def one_fit(device, size):
    """Every step reads the bar's values. The last ten count the operations of that read."""
    logging, starts, draws, counted = log(values(KEYS, device), prog_bar=True, sync_dist=True), [], [], []

    def work(module, batch):
        start = time.process_time()
        if len(starts) < 3 * WRITE_EVERY:
            assert module.trainer.progress_bar_metrics or not starts
            draws.append(time.process_time() - start)
            starts.append(start)
        else:
            with Operations() as operations:
                assert module.trainer.progress_bar_metrics
            counted.append(operations)
        logging(module, batch)

    batches = torch.utils.data.DataLoader([torch.ones(8, device=device)] * (3 * WRITE_EVERY + 10), batch_size=None)
    strategy = Simulated("cuda:0" if device == "cuda" else device, size)
    trainer(device, True, max_epochs=1, strategy=strategy, log_every_n_steps=WRITE_EVERY).fit(Step(work), batches)
    steps = [end - start - draw for start, end, draw in zip(starts, starts[1:], draws, strict=False)]
    return {
        "a step, µs": 1e6 * statistics.median(steps),
        "a draw, µs": 1e6 * statistics.median(draws),
        "its tensor operations": counted[-1].count,
        "a step with a write, ms": 1e3 * statistics.mean(steps[WRITE_EVERY - 1 :: WRITE_EVERY]),
    }


def simulated_ranks(settings):
    turns = {size: partial(one_fit, settings.device, size) for size in (8, 64, 256, 1024)}
    samples = in_turn(turns, max(settings.rounds // 3, 1))
    rows = [
        {"ranks": size, **{name: statistics.median(fit[name] for fit in fits) for name in fits[0]}}
        for size, fits in samples.items()
    ]
    return [Table(f"Rank 0's CPU time with {KEYS} synced `prog_bar` keys", rows)]
