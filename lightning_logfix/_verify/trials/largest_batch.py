"""Finds how many samples fit into one batch."""

from typing import NamedTuple

from lightning_logfix._verify.data.batching import as_one, flat
from lightning_logfix._verify.result import CannotRun
from lightning_logfix._verify.trials.memory import MemoryWatch, is_out_of_memory
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import Plan, TrialRunner


class LargestBatch(NamedTuple):
    """The largest batch that ran."""

    plan: Plan  # its samples, in the user's batches
    users: Measurement  # of those
    one: Measurement
    smaller: list[Measurement]
    limit: str | None  # why there are fewer samples than were asked for


def find_largest_batch(runner: TrialRunner, wanted: int) -> LargestBatch:
    """Grow one batch from the user's batch size towards `wanted` samples, as far as the memory allows.

    A small batch that fails says little: a score may need both classes.

    Each batch includes the widest of the user's, since one long sample can make `collate_fn` pad all others.
    """
    most = min(wanted, max(samples.count for samples in runner.samples.values()))
    first = count = min(most, *(samples.batch_size for samples in runner.samples.values()))
    target = {index: samples.draw(most) for index, samples in runner.samples.items()}
    users = runner.run("your batches", target, as_given=True)
    watch, ceiling, limit = MemoryWatch(), most, None
    widest = {index: _widest(users.widths(index, batches)) for index, batches in target.items()}
    tried: dict[int, tuple[Plan, Measurement]] = {}
    while True:
        plan = {index: runner.samples[index].draw(count, batches, widest[index]) for index, batches in target.items()}
        with watch.watching():
            size = max(len(flat(batches)) for batches in plan.values())
            run = runner.run(f"one batch of {size}", {index: as_one(batches) for index, batches in plan.items()})
        if is_out_of_memory(run.error) and count > 2:
            ceiling = larger = count // 2
        else:
            tried[count] = plan, run
            larger = min(ceiling, int(count * watch.safe_growth()))
        if larger <= max(tried, default=0) or (tried and larger < min(ceiling, 1.5 * max(tried))):
            break
        count = larger
    count, worked = max(tried), [count for count, (_, run) in tried.items() if run.error is None]
    if count < most:
        limit = "one batch of more would not fit in memory"
    if count not in worked and max(worked, default=0) > first:
        count, limit = max(worked), f"a batch of {count} fails: {describe(tried[count][1].error)}"
    plan, one = tried[count]
    users = users if plan == target else runner.run("your batches", plan, as_given=True)
    return LargestBatch(plan, users, one, [tried[smaller][1] for smaller in worked if smaller < count], limit)


def _widest(widths: list[float]) -> int | None:
    """Return the index of the batch with the most entries for each sample, or None if all have the same."""
    return widths.index(max(widths)) if len(set(widths)) > 1 else None


def describe(error: BaseException | None) -> str:
    """Describe an error in one short line."""
    text = next(iter(str(error).strip().splitlines()), "")
    text = text if len(text) <= 160 else f"{text[:157]}..."
    return text if isinstance(error, CannotRun) else f"{type(error).__name__}: {text}".rstrip(": ")
