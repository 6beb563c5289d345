"""Gets the samples of any kind of dataloader."""

import math
from typing import Any

from lightning_logfix._verify.data.batching import Samples, has_own_batches, obstacle_of
from lightning_logfix._verify.data.collated_batches import collect
from lightning_logfix._verify.isolation.dropout_and_sampling import with_fixed_noise
from lightning_logfix._verify.isolation.process_state import without_other_ranks
from lightning_logfix._verify.result import CannotRun
from lightning_logfix._verify.subject import Subject

_MOST_OF_A_STREAM = 100_000  # samples, as it may have no end


def samples_of(loader: Any, subject: Subject, most: int) -> Samples:
    """Return a dataloader's samples. Raises `CannotRun` if they cannot be batched in another way."""
    samples = None if has_own_batches(loader) else _by_index(loader, subject)
    with without_other_ranks():
        if samples is None or not samples.can_be_rebatched():
            samples = _collected(loader, subject, most)
    if samples.count < 2:
        raise CannotRun("it has fewer than two samples")
    return samples


def _by_index(loader: Any, subject: Subject) -> Samples:
    if obstacle := obstacle_of(loader):
        raise CannotRun(obstacle)
    samples = Samples(loader, subject.ranks > 1, subject.limit)
    if subject.training:
        samples.use(with_fixed_noise(loader.dataset))
    return samples


def _collected(loader: Any, subject: Subject, most: int) -> Samples:
    limit = subject.limit if isinstance(subject.limit, int) else math.inf
    own, is_all, is_split, is_guess = collect(loader, min(most, _MOST_OF_A_STREAM), limit)
    samples = Samples(own, after_ranks=False)
    is_limited = isinstance(subject.limit, float) and subject.limit < 1
    samples.has_more, samples.is_split = not is_all or is_limited or subject.ranks > 1, is_split
    samples.split_is_guess = is_guess
    samples.left_out *= not samples.has_more
    return samples
