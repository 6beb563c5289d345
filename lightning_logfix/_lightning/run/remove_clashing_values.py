"""Removes a nested module's values from a run, when another module turns out to log the same name."""

from lightning_logfix._engine.fix_mode.engine import FixingEngine
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._types.keys import Key


def withdraw_values(key: Key, engine: FixingEngine, dicts: MetricDicts) -> None:
    """Remove a key's values from the engine and the Trainer's dicts, so that no monitor takes them for another's.

    What the loggers have got stays.
    """
    stage = engine.training if key.training else engine.evaluation
    engine.refresh(False)  # first, as the waiting calls belong to the active stage
    stage.publisher.refresh()
    stage.publisher.entries.retire()
    stage.epoch.resumed.gone.add(key.root)
    for entries in dicts:
        for name in (key.tag, key.step_tag, key.epoch_tag):
            entries.pop(name, None)
