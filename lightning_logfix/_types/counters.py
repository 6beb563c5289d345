"""Numbers that run through a whole fit: `cumsum` totals, the samples seen, and the key that is the x axis."""

from bisect import bisect_right
from dataclasses import dataclass, field

from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number

SAMPLES = "train/samples"
Place = tuple[int, int]  # a dataloader and a step, as in `StepValue`


def counter_name(key: Key) -> str:
    """Return the name of a key's counter.

    It omits the hook, so that a total survives a resume with code that logs it elsewhere.
    """
    return f"{'train' if key.training else 'eval'}:{key.tag}" + f"@{key.owner}" * bool(key.owner)


@dataclass
class Counter:
    """One rank's counter, with its value after each step that may still be written."""

    merge: str | None  # the reduction over ranks, if it is synced
    group: list[int] | None = None
    start: Number | None = None  # the value before `places`
    places: list[Place] = field(default_factory=list)
    values: list[Number] = field(default_factory=list)
    # The last validation or epoch whose hooks added to it, and how much. A resume may run those again.
    occasion: int | None = None
    added: Number = 0

    def at(self, place: Place | None = None) -> Number | None:
        """Return the value after the step at `place`, or the newest."""
        count = len(self.places) if place is None else bisect_right(self.places, place)
        return self.values[count - 1] if count else self.start

    def set(self, place: Place, value: Number) -> None:
        if self.places and place <= self.places[-1]:
            self.values[-1] = value
        else:
            self.places.append(place)
            self.values.append(value)

    def since(self, place: Place | None = (-1, -1)) -> "Counter":
        """Return a copy with only the steps after `place`: by default all, and with None only the newest value."""
        count = len(self.places) if place is None else bisect_right(self.places, place)
        kept = self.places[count:], self.values[count:]
        return Counter(self.merge, self.group, self.at(place), *kept, self.occasion, self.added)


RankCounters = dict[str, Counter]  # by name
