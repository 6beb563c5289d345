"""What is known of one pass over a padded dataloader, and of what its step needs."""

from dataclasses import dataclass, field

from lightning_logfix._lightning.distributed.sampler_padding import restore_outputs
from lightning_logfix._lightning.distributed.sampler_padding.intercept_collectives import Collective
from lightning_logfix._lightning.distributed.sampler_padding.sampler_without_repeat import ShortBatches
from lightning_logfix._types.sampler_padding import Padding


@dataclass
class StepNeeds:
    """What this run has learned of one dataloader's step: whether it needs whole batches."""

    needs_whole: str | None = None  # why
    all_know: bool = False  # that it does
    harmless: set[Collective] = field(default_factory=set)  # those that do not have the batch's shape


@dataclass
class LoaderPass:
    """The state of one pass over a padded dataloader."""

    padding: Padding
    habits: StepNeeds
    sampler: ShortBatches | None = None
    index: int = -1  # of the current batch
    reloads: dict[int, list[int]] = field(default_factory=dict)
    # Of the first batch, and from the short one on.
    outputs: dict[int, restore_outputs.BatchOutputs] = field(default_factory=dict)
    has_tally: bool = False  # those batches change something else too, which cannot be given the repeat
