"""Chooses the x of each curve's next point. TensorBoard hides the earlier ones if an x repeats or goes back."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Axes:
    """Remembers each tag's last x, and chooses the next. It outlives a run, with the Trainer and in checkpoints."""

    steps: dict[str, int] = field(default_factory=dict)  # each tag's last x on the step axis
    epochs: dict[str, int] = field(default_factory=dict)  # and on the epoch axis
    owners: dict[str, str] = field(default_factory=dict)  # which kind of loop wrote that last epoch
    counters: dict[str, int] = field(default_factory=dict)  # evaluation batches so far, by stage and dataloader
    step_axis_only: bool = False  # the run began without LogFix
    unit: str = "step"  # of the step axis: the `x_axis` option

    def load(self, other: "Axes") -> None:
        vars(self).update(vars(other))

    def use(self, unit: str) -> None:
        """Set the unit of the step axis. A new unit resets each tag's last x, which means nothing in that unit."""
        if unit != self.unit:
            self.unit, self.steps = unit, dict.fromkeys(self.steps, -1)

    def on_steps(self, tags: Iterable[str], x: int, gap: int = 0) -> dict[int, list[str]]:
        """Place tags on the step axis, and return them by x. A tag goes at `x`, but at least `gap` past its last."""
        placed: dict[int, list[str]] = {}
        for tag in tags:
            at = self.steps[tag] = max(x, self.steps[tag] + gap) if tag in self.steps else x
            placed.setdefault(at, []).append(tag)
        return placed

    def after_fit(self, tag: str, epoch: int, by_epoch: bool) -> int | None:
        """Place a value from outside the fit's epochs: return its epoch, or None for the step axis.

        It stays on the step axis unless `by_epoch` is set, or its tag is on the epoch axis already.
        """
        return self.on_epochs(tag, epoch, "alone", in_fit=False) if by_epoch or tag in self.epochs else None

    def on_epochs(self, tag: str, epoch: int, owner: str, in_fit: bool) -> int | None:
        """Place a tag at this epoch, or return None if it has to use the step axis."""
        if self.step_axis_only or tag in self.steps:
            return None
        last = self.epochs.get(tag)
        if last is not None and not in_fit:
            epoch = max(epoch, last + (last >= 0))  # evaluations before the fit must leave epoch 0 free
        # A resume may make the same loop write the same epoch again.
        elif last is not None and (epoch < last or (epoch == last and self.owners[tag] != owner)):
            return None
        self.epochs[tag], self.owners[tag] = epoch, owner
        return epoch
