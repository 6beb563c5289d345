"""Tells where each of a Trainer's loggers writes, as far as the logger object shows it."""

import re
from typing import Any

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._types.trainer_records import Destination

_TELLS_RUNS_APART = re.compile("prefix|suffix|postfix|version|fold|split|trial|offset|run")


def destinations(trainer: Any, namespace: Namespace) -> list[Destination]:
    """Return each logger but `DummyLogger`, with the settings that decide where it writes."""
    dummy = namespace.module("loggers.logger").DummyLogger
    loggers = [logger for logger in trainer.loggers if not isinstance(logger, dummy)]
    return [Destination(logger, _settings(logger)) for logger in loggers]


def _settings(logger: Any) -> str:
    """Describe a logger's name, version, folder and other attributes that may tell its runs apart.

    A user's own logger may rename keys by any attribute. Other numbers and flags are likely to be its counters.
    """
    attributes = getattr(logger, "__dict__", {}).items()
    named = {
        name: value for name, value in attributes if isinstance(value, str | int) and _TELLS_RUNS_APART.search(name)
    }
    public = {name: value for name, value in attributes if isinstance(value, str) and not name.startswith("_")}
    place = [getattr(logger, name, None) for name in ("name", "version", "save_dir")]
    return repr((place, sorted({**named, **public}.items())))
