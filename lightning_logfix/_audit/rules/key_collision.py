"""The rule about two hooks that log under one name."""

import re

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import AXIS, Key
from lightning_logfix._types.values import Number

_STAGE_WORD = re.compile(r"(?<![a-z])(?:training|train|validation|valid|val|eval|test)(?![a-z])", re.IGNORECASE)


class KeyCollision(Rule):
    """Two hooks or stages log under one name.

    Their values land on one curve, and a monitor gets whichever was logged last: at the end of an
    epoch that is the training value, not the validation value.
    """

    name = "key-collision"
    bad = 'self.log("loss", loss, on_epoch=True)  # in training_step and in validation_step'
    good = 'self.log("train_loss", loss, on_epoch=True)\nself.log("val_loss", loss)'

    def start(self) -> None:
        self._evaluated: dict[Key, Number] = {}
        self._checked = 0

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        keys = list({**self.keys.agreed, **self.keys.local}.values())
        if len(keys) == self._checked or event.at.sanity:
            return
        published = event.published
        if event.at.fitting and not event.at.training:
            self._evaluated = dict(published)
            return
        self._checked = len(keys)
        monitored = {monitor.name: monitor for monitor in self.trainer.monitors()}
        claims: dict[str, list[Key]] = {}
        for key in keys:
            written = {
                tag for tag, on in ((key.step_tag, key.on_step), (key.epoch_tag, key.on_epoch)) if on and key.logger
            }
            if key.name not in (AXIS, "epoch"):
                for tag in sorted(written | (key.tags & monitored.keys())):
                    claims.setdefault(tag, []).append(key)
        for tag, same in sorted(claims.items(), key=lambda claim: claim[0] not in monitored):
            if len(same) < 2:
                continue
            first, *others = sorted(same, key=lambda key: not key.training)
            places = " and ".join(f"`{key.hook}`" for key in (first, *others))
            effect = (
                f"{monitored[tag].label} gets whichever came last"
                if tag in monitored
                else "their values share one curve"
            )
            if not others[-1].training and names.has(first.name, {"train", "training"}):
                first, others = others[-1], [first]  # the name is training's own
            gets_training = first.training and tag in monitored and monitored[tag].when == "epoch"
            measured = gets_training and first in published and others[-1] in self._evaluated
            numbers = (published[first], self._evaluated[others[-1]]) if measured else ()
            fix = self._renamed(first, others[-1])
            yield self.finding(first, f"{tag!r} is logged from {places}, so {effect}.", fix, *numbers)

    def _renamed(self, key: Key, other: Key) -> Fix:
        """Return a fix that renames `key`, while `other` keeps the name that both have.

        If that names the other's stage, this key's stage takes its place.
        """
        stage = "train" if key.training else "test" if "test" in key.hook else "val"
        name = f"{key.hook}_{key.name}"
        if key.training != other.training:
            swapped = _STAGE_WORD.sub(stage, key.name, count=1)
            name = swapped if swapped != key.name else f"{stage}_{key.name}"
        return self.fixes.with_name(key, name, other, f"log {key.name!r} under another name in `{key.hook}`")
