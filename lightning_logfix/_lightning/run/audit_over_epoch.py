"""Audit mode: lets stock Lightning log the values of `over_epoch`.

Stock gets an empty Metric under the key, so it checks the call, and says when the value is due and when to reset.
It takes only one number from a Metric, so the results are added to what it reads from its collection.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torchmetrics import Metric

from lightning_logfix._capture.cuda_graphs import RawCall
from lightning_logfix._capture.resolve import LogArguments, Resolver, check_function
from lightning_logfix._capture.torch_compile_helpers import eager
from lightning_logfix._lightning.distributed.collectives import StrategyCollectives
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._reduce.result_entries import expand
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.duplicate_states import DuplicateRankFilter
from lightning_logfix._torchmetrics.over_epoch_metric import ArgumentCopies, OverEpochMetric
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import OVER_EPOCH
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.sampler_padding import Padding


class _Placeholder(Metric):
    """The empty Metric that stock gets for an `over_epoch` value. It computes to None, so stock publishes nothing."""

    full_state_update = False
    score: OverEpochMetric
    step: object  # the last batch's value
    failure: LogFixError | None = None

    def __init__(self, score: OverEpochMetric) -> None:
        super().__init__()
        del vars(self)["compute"]  # the wrapper would sync, and warn that nothing was updated
        vars(self)["score"] = score  # not as a submodule, which stock would move to the device in each step
        self.reset()

    def update(self) -> None: ...

    def compute(self) -> None: ...

    def reset(self) -> None:
        """Reset the score, and raise its delayed error.

        Stock has written the epoch's other values by now, so an error no longer costs them.
        """
        self.score.reset()
        self.step, failure, self.failure = None, self.failure, None
        if failure is not None:
            raise failure


class _NoFindings:
    """Gives an `Exchange` no findings to carry, since the audit's wait for the end of the run."""

    def take_unshared(self) -> list[Finding]:
        return []

    def merge(self, by_rank: list[list[Finding]]) -> None: ...


class AuditOverEpoch:
    """Computes one run's `over_epoch` values, and adds them to what stock logs.

    Their keys are apart from the audit's, so that they are logged even if the audit fails.
    """

    def __init__(self, view: TrainerView, options: Options) -> None:
        self._view, self._copies = view, DuplicateRankFilter(view.mesh)
        self._resolver = Resolver(view, options, KeyTable(), warn=lambda _: None)
        self._ranks = Exchange(StrategyCollectives(view), KeyTable(view.rank, view.mesh), _NoFindings())
        self._placeholders: dict[tuple[object, ...], _Placeholder] = {}
        self._collections: set[int] = set()
        self._undo = ExitStack()
        self._shared = ArgumentCopies()
        self._paddings: dict[int, Padding] = {}
        self._batches: dict[int, int] = {}  # by dataloader, how many have begun
        self._repeat = 0  # the size of the current batch, if it ends with a repeated sample

    def start_evaluation(self, paddings: dict[int, Padding]) -> None:
        self._paddings, self._batches = {i: p for i, p in paddings.items() if p.mine and not p.obstacle}, {}

    def start_batch(self, loader: int | None) -> None:
        if (padding := self._paddings.get(place := loader or 0)) is not None and not self._view.trainer.training:
            self._batches[place] = self._batches.get(place, 0) + 1
            self._repeat = padding.last_batch_size if self._batches[place] == padding.batches else 0

    def end_batch(self) -> None:
        self._shared, self._repeat = ArgumentCopies(), 0

    def close(self) -> None:
        self._undo.close()

    @eager
    def log(self, stock: Callable[[RawCall, object], None], raw: RawCall, value: OverEpoch) -> tuple[RawCall, Metric]:
        """Log an `over_epoch` value through stock. Return the call and the Metric as the audit is to see them."""
        trainer, call = self._view.trainer, LogArguments(*raw).for_over_epoch()._replace(metric_attribute=OVER_EPOCH)
        results = trainer._results
        loader = getattr(results, "dataloader_idx", None) if call.add_dataloader_idx else None
        if (placeholder := self._placeholders.get(site := (id(results), call.hook, call.name, loader))) is None:
            check_function(self._resolver, call, value)
            key = self._resolver.key(call, OverEpoch, results is not None and results.training, loader)
            placeholder = self._placeholders[site] = _Placeholder(OverEpochMetric(key, self._view.device.device))
        stock(call[: len(raw)], placeholder)
        if id(results) not in self._collections:
            self._collections.add(id(results))
            wrap(Patch.STOCK_RESULTS, results, "metrics", partial(self._with_results, results), self._undo)
            self._undo.callback(_forget_placeholders, results)
        score = placeholder.score
        score.note(value)
        arguments = (self._shared if score.key.per_batch else ArgumentCopies()).of(value)
        if call.on_epoch:
            score.update((arguments, self._repeat))
        if call.on_step:
            placeholder.step = score.step_value(arguments, trainer.sanity_checking, self._ranks.size == 1)
        return call[: len(raw)], score

    def _with_results(self, results: Any, stock: Callable[[bool], Any], on_step: bool) -> Any:
        found = stock(on_step)
        for placeholder in [item.value for _, item in results.valid_items() if isinstance(item.value, _Placeholder)]:
            key = placeholder.score.key
            result = placeholder.step if on_step else self._finish(placeholder) if key.on_epoch else None
            for keys, tensor, whole in () if result is None else expand(key, result):
                for part, number in zip(keys, [tensor] if whole else tensor, strict=True):
                    tag = part.step_tag if on_step else part.epoch_tag
                    if key.logger:
                        found["log"][tag] = number
                    if key.training or not on_step:
                        found["callback"].update({part.tag: number, tag: number})
                    if key.prog_bar:
                        found["pbar"][tag] = number.item()
        return found

    def _finish(self, placeholder: _Placeholder) -> object:
        if placeholder.failure is not None:
            return None
        score, is_sanity_check = placeholder.score, self._view.trainer.sanity_checking
        ranks, again = None if score.key.rank_zero_only else self._ranks, metric_state.cached_result(score) is None
        try:
            return score.finish(ranks, self._copies, is_sanity_check, again)
        except LogFixError as error:
            placeholder.failure = error
            if any(monitor.name.startswith(score.key.name) for monitor in self._view.monitors()):
                raise  # before the monitor fails for want of the value, and hides the cause
            return None


def _forget_placeholders(results: Any) -> None:
    """Remove the placeholders from a result collection.

    The Trainer must not keep the samples, nor a function that cannot be pickled.
    """
    for name in [name for name, item in results.items() if isinstance(item.value, _Placeholder)]:
        del results[name]
