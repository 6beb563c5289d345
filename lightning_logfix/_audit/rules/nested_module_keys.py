"""A rule about the keys of LightningModules that the trained one holds."""

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events


class ShadowedNestedKey(Rule):
    """A nested LightningModule logs a name that the outer module, or another nested one, has.

    The two values would share one curve and one monitor. So the outer module keeps the name, or else the nested one
    that logged it first, and the other's values are left out. `step` and `epoch` always belong to the outer module.
    """

    name = "shadowed-nested-key"
    modes = ("fix",)
    bad = 'self.log("loss", loss)  # in the trained module, and in its `self.teacher`'
    good = 'self.log("teacher_loss", loss)  # in the teacher'

    def on_shadowed(self, event: events.KeyShadowed) -> Findings:
        key, winner, was_logged = event
        start = f"The nested module `{key.owner}` logs {key.name!r}"
        effect = "so its values are left out" + " from now on" * was_logged
        if winner.id == key.id:
            fix = self.fixes.in_words(key, f"log {key.name!r} with the same arguments on all ranks")
            yield self.finding(key, f"{start} with arguments that differ between the ranks, {effect}.", fix)
            return
        holder = f"the nested module `{winner.owner}`" if winner.owner else "the outer module"
        place = f" ({winner.location})" if winner.location else ""
        name, what = (
            f"{key.owner.replace('.', '_')}_{key.name}",
            f"log {key.name!r} under another name in `{key.owner}`",
        )
        fix = self.fixes.with_name(key, name, winner, what)
        yield self.finding(key, f"{start}, which belongs to {holder}{place}, {effect}.", fix)
