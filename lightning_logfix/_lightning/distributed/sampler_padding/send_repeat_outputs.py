"""Sends the repeated sample's outputs to the ranks that have left it out, so that what they collect has stock's length.

`restore_outputs.py` has the work on the lists and the Metrics themselves.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from torchmetrics import CatMetric, Metric

from lightning_logfix._lightning.distributed.sampler_padding import restore_outputs
from lightning_logfix._lightning.distributed.sampler_padding.loader_pass import LoaderPass
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._types.sampler_padding import Padding

_MAX_OUTPUT_BYTES = 2**27  # of all ranks' first batches together


def has_collecting_metrics(view: TrainerView) -> bool:
    """Tell whether some Metric may hand out the samples that it has collected."""
    return bool(_cat_metrics(view) or _own_metrics(view))


def _cat_metrics(view: TrainerView) -> dict[str, CatMetric]:
    return {path: metric for path, metric in view.all_metrics().items() if isinstance(metric, CatMetric)}


def _own_metrics(view: TrainerView) -> list[Metric]:
    own = (m for m in view.all_metrics().values() if not type(m).__module__.startswith("torchmetrics."))
    return [m for m in own if not isinstance(m, CatMetric) and list in map(type, m._defaults.values())]


class Refiller:
    """Puts the repeats back after an evaluation's last dataloader. All ranks must call each method together."""

    def __init__(self, view: TrainerView, exchange: Exchange, passes: dict[int, LoaderPass]) -> None:
        self._view, self._exchange, self._passes = view, exchange, passes

    def refill_metrics(self, undo: ExitStack) -> None:
        """Give each `CatMetric` the repeat that the lists have, so that their lengths match as in stock."""
        metrics, paddings = _cat_metrics(self._view), {loader: now.padding for loader, now in self._passes.items()}
        sources = {(loader, p.rank): p.samples - p.mine for loader, p in paddings.items() if p.rank < p.repeats}
        own = {place: restore_outputs.first_rows(metrics, samples) for place, samples in sources.items()}
        firsts = {place: rows for sent in self._exchange.send(Topic.OUTPUTS, own) for place, rows in sent.items()}
        for loader, padding in paddings.items():
            if padding.mine:
                restore_outputs.refill_metrics(metrics, padding.samples, firsts.get((loader, padding.source), {}))
        # Only its result shows whether a Metric of the user's hands the samples out, or scores them.
        for metric in _own_metrics(self._view):
            wrap(Patch.METRIC_CALLS, metric, "compute", partial(self._with_repeats, [*paddings.values()]), undo)

    def _with_repeats(
        self, paddings: list[Padding], compute: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        result = compute(*args, **kwargs)
        for padding in paddings:
            result = restore_outputs.with_repeats(result, padding, self._view.mesh.count)
        return result

    def refill_lists(self) -> bool:
        """Put the repeat back into the lists of outputs, and tell whether any rank has done so.

        The ranks whose first sample is repeated send their first batch's outputs to the others.
        """
        most_bytes = _MAX_OUTPUT_BYTES // (self._view.world_size * max(len(self._passes), 1))
        own = {
            (loader, now.padding.rank): restore_outputs.packed(now.outputs[0], most_bytes)
            for loader, now in self._passes.items()
            if now.padding.rank < now.padding.repeats and 0 in now.outputs and now.outputs[0].added
        }
        firsts = {place: first for sent in self._exchange.send(Topic.OUTPUTS, own) for place, first in sent.items()}
        return bool(firsts) and any(self._exchange.send(Topic.OUTPUTS, self._refill_from(firsts)))

    def _refill_from(self, firsts: Mapping[tuple[int, int], bytes]) -> bool:
        is_refilled = False
        for loader, now in reversed(self._passes.items()):  # dataloaders may share a list
            padding, first, source = now.padding, firsts.get((loader, 0)), firsts.get((loader, now.padding.source))
            last = range(padding.short_batch, padding.batches)
            was_short = now.sampler is not None and now.sampler.replaced and all(index in now.outputs for index in last)
            if first and source and was_short and not now.has_tally:
                with contained("put the repeated sample back into the collected outputs"):
                    is_refilled |= restore_outputs.refill(
                        [now.outputs[i] for i in last], [*map(padding.size_of, last)], first, source
                    )
        return is_refilled
