"""Counts NaN and inf over all ranks, and acts on the `nonfinite` option."""

from lightning_logfix._model.errors import LogFixError, warn
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import NonFiniteCount


class NonFinite:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self.tallies: dict[str, tuple[Key, NonFiniteCount]] = {}
        self._result: tuple[Key, str] | None = None
        self._told: dict[str, int] = {}

    def note(self, key: Key, tally: NonFiniteCount) -> NonFiniteCount:
        if key.id in self.tallies:
            tally = tally.plus(self.tallies[key.id][1])
        self.tallies[key.id] = key, tally
        return tally

    def note_result(self, key: Key, epoch: int) -> None:
        """A Metric's result is not finite. Which batch did it is hidden in the Metric's state."""
        self._result = self._result or (key, f"its result for epoch {epoch}")

    def stop_if_asked(self) -> None:
        if self._mode != "raise":
            return
        first = self._result
        if self.tallies:
            key, tally = min(self.tallies.values(), key=lambda entry: entry[1])
            first = key, tally.place(key)
        if first is not None:
            key, place = first
            raise LogFixError(
                f"{key.tag!r} was NaN or inf, first in {place}; it is logged in `{key.hook}` ({key.location})."
                " LogFix(nonfinite='raise') stops the run. Mend the cause, or choose nonfinite='skip' or 'keep'."
            )

    def tell_of_skipped(self, final: bool) -> None:
        """Once when a key is first affected, and with the total when the run ends."""
        for key, tally in self.tallies.values() if self._mode == "skip" else ():
            if key.id not in self._told or (final and self._told[key.id] != tally.values):
                self._told[key.id] = tally.values
                warn(
                    f"LogFix skipped {tally.values} non-finite value{'s' * (tally.values != 1)} of {key.tag!r}"
                    f"{'' if final else ' so far'}, the first in {tally.place(key)}."
                )
