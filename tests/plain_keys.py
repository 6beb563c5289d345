"""Keys for the tests that make no `self.log` call."""

from dataclasses import replace

from lightning_logfix._types.keys import Key

_OFF = dict.fromkeys(("on_step", "prog_bar", "sync_dist", "rank_zero_only"), False)
_UNSET = dict.fromkeys(("loader", "group", "metric", "location"))
_MEAN = Key("t", "training_step", True, reduction="mean", on_epoch=True, logger=True, pools=True, **_OFF, **_UNSET)


def key(name="t", **fields):
    """An epoch mean from `training_step`, unless the fields say otherwise."""
    return replace(_MEAN, name=name, **fields)
