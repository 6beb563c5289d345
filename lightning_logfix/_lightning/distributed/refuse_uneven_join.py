"""Refuses ranks that run different numbers of batches under torch's `Join`, which fix mode cannot follow."""

import math

from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.rank_message_topics import Topic


def refuse_if_uneven(view: TrainerView, exchange: Exchange) -> None:
    """Raise if the ranks train inside `Join` on different or unknown numbers of batches.

    Call it in an epoch's first batch, where no rank has joined yet.
    """
    config = getattr(view.trainer.strategy.model, "_join_config", None)
    if config is None or not config.enable or config.throw_on_early_termination:
        return
    counts = exchange.send(Topic.JOIN, view.trainer.num_training_batches)
    if len(set(counts)) > 1 or math.inf in counts:
        shown = ", ".join("an unknown number" if count == math.inf else str(count) for count in counts)
        raise LogFixError(
            f"The ranks train inside `Join`, on these numbers of batches: {shown}. LogFix merges values at"
            " points that a rank which has joined never reaches. Give all ranks the same, known number of"
            " batches, or use LogFix(mode='audit')."
        )
