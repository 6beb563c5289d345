"""Counts NaN and inf over all ranks, and acts on the `nonfinite` option."""

from lightning_logfix._types.errors_and_warnings import LogFixError, warn
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import NonFiniteCount


class NonFiniteLog:
    """Keeps each key's count of NaN and inf for a whole run, and warns or raises. Only rank 0 warns."""

    def __init__(self, mode: str, rank: int) -> None:
        self._mode = mode
        self._warns = mode == "skip" and rank == 0
        self.counts: dict[str, tuple[Key, NonFiniteCount]] = {}
        self._result: tuple[Key, str] | None = None
        self._warned: dict[str, int] = {}

    def add(self, key: Key, count: NonFiniteCount) -> NonFiniteCount:
        """Add to a key's count, and return its count so far."""
        if key.id in self.counts:
            count = count.plus(self.counts[key.id][1])
        self.counts[key.id] = key, count
        return count

    def restore(self, counts: dict[Key, NonFiniteCount]) -> None:
        if self._mode != "raise":  # or the resumed run would stop for an old value
            self.counts.update({key.id: (key, count) for key, count in counts.items()})

    def add_result(self, key: Key, epoch: int) -> None:
        """Note that a Metric's result is not finite. Its state does not show which batch caused that."""
        self._result = self._result or (key, f"its result for epoch {epoch}")

    def stop_if_asked(self) -> None:
        """Raise if `nonfinite="raise"` is set and a value was NaN or inf."""
        if self._mode != "raise":
            return
        first = self._result
        if self.counts:
            key, count = min(self.counts.values(), key=lambda entry: entry[1])
            first = key, count.place(key)
        if first is not None:
            key, place = first
            raise LogFixError(
                f"{key.tag!r} was NaN or inf, first in {place}; it is logged in `{key.hook}` ({key.location})."
                " LogFix(nonfinite='raise') stops the run. Mend the cause, or choose nonfinite='skip' or 'keep'."
            )

    def warn_of_skipped(self, final: bool) -> None:
        """Warn of skipped values: once when a key is first affected, and with the total when the run ends."""
        for key, count in self.counts.values():
            if self._warns and (key.id not in self._warned or (final and self._warned[key.id] != count.values)):
                self._warned[key.id] = count.values
                warn(
                    f"LogFix skipped {count.values} non-finite value{'s' * (count.values != 1)} of {key.tag!r}"
                    f"{'' if final else ' so far'}, the first in {count.place(key)}."
                )
