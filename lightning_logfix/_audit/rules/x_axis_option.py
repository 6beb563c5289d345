"""A rule about the key that `x_axis` names."""

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule, certain_finding
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix, SetOption
from lightning_logfix._types.errors_and_warnings import nearest
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key


class UnusableXAxis(Rule):
    """The key that `x_axis` names is not logged in training, falls, or is not a whole number.

    A curve's x is a whole number that never goes back. No value is lost: until the key has a value, the x is the
    global step, and after a fall it stays at the highest so far. But the curves no longer say what they should.
    """

    name = "unusable-x-axis"
    modes = ("fix",)
    bad = 'self.log("tokens", mask.sum())  # with LogFix(x_axis="tokens")'
    good = 'self.log("tokens", mask.sum(), reduce_fx="cumsum", sync_dist=True)'

    def on_fault(self, event: events.AxisFault) -> Findings:
        name = self.options.x_axis
        if self.trainer.rank != 0 or not self.trainer.has_logger():
            return
        if (key := next(filter(self.options.is_x_axis, self.keys), None)) is not None and event.kind != "missing":
            yield self._about_values(key, event)
        elif name == "samples":
            message = "The samples of a training batch could not be counted, so the x is the global step."
            yield certain_finding(
                self.name, name, message, Fix(advice="Pass batch_size= to a `self.log` call in `training_step`.")
            )
        else:
            known = [key.tag for key in self.keys if key.training]
            hint = f" (the nearest key is {nearest(name, known)})" if known else ""
            message = f"x_axis={name!r} had not been logged by training step {event.step}{hint}, so the x is the step."
            fix = Fix(advice="Log it in `training_step`, from the first step on, with reduce_fx='cumsum'.")
            if name == "epoch":
                fix = Fix((SetOption("LogFix", "x_axis", "'step'"), SetOption("LogFix", "epoch_axis", "'epoch'")))
            yield certain_finding(self.name, name, message, fix)

    def _about_values(self, key: Key, event: events.AxisFault) -> Finding:
        start = f"{key.tag!r} is the x axis, but"
        if event.kind == "falls":
            message = f"{start} fell from {event.before:g} to {event.after:g} at step {event.step}."
            advice = "Log what each batch adds, never less than 0, with reduce_fx='cumsum' and sync_dist=True."
        elif event.kind == "fraction":
            message = f"{start} {event.before:g} and {event.after:g} round to the same x."
            advice = "Log it in a smaller unit, such as seconds for hours."
        else:
            message = f"{start} was {event.after:g} at step {event.step}, which no logger can store as an x."
            advice = "Keep it finite, and log it in a unit that keeps it under 9e18."
        return self.finding(key, message, Fix(advice=advice))
