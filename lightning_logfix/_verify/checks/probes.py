"""Further runs that show why a value moves. Each is made once, and serves all keys."""

import math
from collections.abc import Callable
from functools import partial

from lightning_logfix._types.keys import Key
from lightning_logfix._verify.checks.divides_by_batch_size import TrueBatchSize
from lightning_logfix._verify.checks.rounding_tolerance import Rounding, gap
from lightning_logfix._verify.data.batching import as_one, flat, shuffled
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import Plan, TrialRunner

_TWICE = 32  # samples for the test with each one twice
_AGAIN = 4
_MOST_NOISE = 3e-3  # Bessel's correction moves a spread of so few samples by more
Pick = Callable[[list[object]], list[object]]


class Probes:
    """Answers questions on why a key's value moves, with extra runs. `one` is the run of the samples as one batch."""

    def __init__(self, runner: TrialRunner, plan: Plan, one: Measurement, rounding: Rounding) -> None:
        self._runner, self._plan, self._one, self._rounding = runner, plan, one, rounding
        self._runs: dict[str, Measurement] = {}

    def with_true_batch_size(self, key: Key) -> float | None:
        """Return the value with the one batch's true size, if the step divides by a fixed batch size. Else None."""
        runner, label = self._runner, "one batch, with its size in place of yours"
        sizes = {
            runner.samples[i].batch_size: len(flat(b))
            for i, b in self._plan.items()
            if runner.samples[i].batch_size > 1
        }
        if sizes and label not in self._runs:
            mode = partial(TrueBatchSize, sizes, [runner.subject.module, runner.subject.datamodule])
            self._runs[label] = runner.run(
                label, {i: as_one(batches) for i, batches in self._plan.items()}, within=mode
            )
        value = self._runs[label].values.get(key.id, math.nan) if sizes else math.nan
        factors = (count / size for size, count in sizes.items() if count != size)
        is_scaled = any(not self._rounding.differ(key.id, value * f, self._one.values[key.id]) for f in factors)
        return value if is_scaled and abs(value) > 0 and self.changes_with_duplicates(key) else None

    def follows_the_order(self, key: Key, uneven: float) -> bool:
        """Tell whether one batch in the order of the uneven ones gives their value.

        That happens when outputs are matched with the data set's labels by position.
        """
        if any(self._runner.samples[index].is_shuffled for index in self.loaders(key)):
            return False
        return not self._rounding.differ(key.id, self._value(key, "one batch in another order", shuffled), uneven)

    def reads_one_sample(self, key: Key) -> bool:
        """Tell whether the step reads only a batch's first sample.

        With batch_size=1 a step often takes `batch[0]`, or the data set gives whole batches.
        """
        if all(self._runner.samples[index].batch_size > 1 for index in self.loaders(key)):
            return False
        first = self._value(key, "one sample", lambda indices: indices[:1])
        return not self._rounding.differ(key.id, first, self._one.values[key.id])

    def changes_with_duplicates(self, key: Key) -> bool:
        """Tell whether the value changes when each sample is there twice. A score of the data, such as F1, does not."""
        once, twice = self._once_and_twice(key)
        # A spread with Bessel's correction changes too, but by less.
        allowed = max(0.05 * abs(once), self._rounding.allowed(key.id, once))
        return math.isfinite(once + twice) and gap(once, twice) > allowed

    def follows_the_position(self, key: Key, error: float) -> bool:
        """Tell whether the same batch gives another value when it comes again, as with a warm-up or a step count."""
        values = []
        for times in (1, _AGAIN):
            if (label := f"the first batch x {times}") not in self._runs:
                plan = {index: batches[:1] * times for index, batches in self._plan.items()}
                self._runs[label] = self._runner.run(label, plan, as_given=True)
            values.append(self._runs[label].values.get(key.id, math.nan))
        once, again = values
        moves = gap(once, again) > max(error / 1000, 1e-5 * abs(once))
        return math.isfinite(once + again) and moves and self._rounding.differ(key.id, again, _AGAIN * once)

    def noise(self, key: Key) -> float:
        """Return how far the batch's shape alone moves the value, or 0 if that is too far to be rounding."""
        once, twice = self._once_and_twice(key)
        return gap(once, twice) if gap(once, twice) < _MOST_NOISE * abs(once) else 0

    def _once_and_twice(self, key: Key) -> tuple[float, float]:
        def some(indices: list[object]) -> list[object]:
            return indices[:: max(1, len(indices) // _TWICE, 2 * (len(indices) >= 8))]

        once = self._value(key, "a few samples", some)
        return once, self._value(key, "each of those twice", lambda indices: some(indices) * 2)

    def ignores_the_shares(self, key: Key, ranks: int) -> bool:
        """Tell whether in one process each rank's share gives exactly the value of all, as a learning rate does."""

        def share(rank: int) -> Pick:
            return lambda indices: indices[rank::ranks] or indices

        values = (self._value(key, f"rank {rank}'s samples", share(rank)) for rank in range(ranks))
        return all(math.isclose(value, self._one.values[key.id], rel_tol=1e-9) for value in values)

    def loaders(self, key: Key) -> list[int]:
        """Return the indices of the dataloaders that the key's value may come from."""
        return list(self._plan) if key.loader is None else [key.loader] * (key.loader in self._plan)

    def _value(self, key: Key, label: str, pick: Pick) -> float:
        """Return the key's value for one batch of the samples that `pick` chooses. NaN if that fails."""
        if label not in self._runs:
            self._runs[label] = self._runner.run(label, {i: [pick(flat(batches))] for i, batches in self._plan.items()})
        return self._runs[label].values.get(key.id, math.nan)
