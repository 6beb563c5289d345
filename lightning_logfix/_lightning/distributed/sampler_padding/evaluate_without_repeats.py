"""Counts each evaluation sample once, by leaving `DistributedSampler`'s repeat out of a rank's batches.

| the rank's last batch                 | what happens                                                       |
|---------------------------------------|--------------------------------------------------------------------|
| has other samples too                 | the repeat is never loaded, so one batch is a sample short         |
| is only the repeat                    | it runs, as the model may need its collectives, but is not counted |
| either, if the step needs it as it is | it stays whole, and only Metrics leave the repeat out              |

The other ranks run stock's batches in any case, so a rank decides alone. It learns what the step needs from the
batches before. If only the short batch shows it, that one is broken off, and stock's batch runs in its place.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torchmetrics import Metric

from lightning_logfix._engine.fix_mode.evaluation import FixingEvaluation
from lightning_logfix._engine.stages.epoch_state import IN_BATCH, Phase
from lightning_logfix._lightning.distributed.sampler_padding import restore_outputs
from lightning_logfix._lightning.distributed.sampler_padding.detect_and_undo_changes import AttributeSnapshot, restorer
from lightning_logfix._lightning.distributed.sampler_padding.intercept_collectives import GATHERS, Collective
from lightning_logfix._lightning.distributed.sampler_padding.loader_pass import LoaderPass, StepNeeds
from lightning_logfix._lightning.distributed.sampler_padding.sampler_without_repeat import (
    ShortBatches,
    load_batch,
    use_batch_sampler,
)
from lightning_logfix._lightning.distributed.sampler_padding.send_repeat_outputs import Refiller, has_collecting_metrics
from lightning_logfix._lightning.distributed.sampler_padding.trim_metric_updates import without_last_sample
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types.events import Changed, Emit, PaddingFound
from lightning_logfix._types.sampler_padding import Padding, Repeats

_GATHERS = "the step has a collective of its batch's shape"
_FAILS = "the step cannot take a smaller batch"


class _NeedsWhole(BaseException):
    """Breaks a short batch off. A step's own `except Exception` must not stop it."""


class PaddingDropper:
    """Leaves the repeated sample out of each padded dataloader's batches.

    It records the outcome in the stage's `repeats`, which the ranks exchange.
    """

    def __init__(self, view: TrainerView, stage: FixingEvaluation, exchange: Exchange) -> None:
        self._view, self._stage, self._exchange = view, stage, exchange
        self.is_uneven = False  # in this run some rank has had a short batch
        self.lingers = False  # and its outputs may yet be gathered after the run
        self._fills = 0  # before this evaluation
        self._passes: dict[int, LoaderPass] = {}
        self._habits: dict[tuple[str, int], StepNeeds] = {}
        self._kept: list[dict[object, int]] = []  # the lists' lengths before each short batch of the last evaluation
        self._has_gathers = self._is_short = self._may_repeat = False
        self._on_open: list[Callable[[], object]] = []  # for when the stage has readied the Metrics for the batch
        self._undo = ExitStack()

    def start_evaluation(self, paddings: Mapping[int, Padding]) -> None:
        """Give the padded dataloaders short batches, before the loop makes its iterators.

        The sanity check's values are not kept, so it is only watched.
        """
        self.end_evaluation()
        view, self._kept = self._view, []
        for index, padding in paddings.items():
            if padding.obstacle:
                self._stage.repeats.counted_twice[index] = padding
                continue
            habits, loader = self._habits.setdefault((view.evaluation_step, index), StepNeeds()), self._loader(index)
            padding = padding._replace(mine=padding.mine and not view.trainer.sanity_checking)
            self._passes[index] = now = LoaderPass(padding, habits)
            if padding.mine and padding.last_batch_size > 1:
                if not isinstance(loader.batch_sampler, ShortBatches):  # one loader may be there twice
                    use_batch_sampler(
                        loader, ShortBatches(loader.batch_sampler, padding, partial(_may_trim, habits)), self._undo
                    )
                now.sampler = loader.batch_sampler
        if self._passes:
            self._take_gathers()
            wrap(Patch.BATCH_SAMPLER, view.trainer._evaluation_loop, "_evaluation_step", self._around_batch, self._undo)
        self._fills = GATHERS.uneven.fills

    def end_loaders(self) -> None:
        """Put the repeats back into the collected outputs, now that the ranks know what became of each other's."""
        repeats, refiller = self._stage.repeats, Refiller(self._view, self._exchange, self._passes)
        self._stage.unpadded = repeats.mended
        if repeats.is_short:
            self._take_gathers()
            self.is_uneven = GATHERS.is_uneven = True
            repeats.is_in_outputs |= refiller.refill_lists()
        if repeats.may_be_paired:
            refiller.refill_metrics(self._undo)

    def found(self) -> PaddingFound:
        """Return the audit's event on the repeats that still count. Call it after the epoch-end hooks."""
        repeats = self._stage.repeats
        return PaddingFound(repeats.counted_twice, repeats.is_in_outputs or GATHERS.uneven.fills != self._fills)

    def note_spared_metrics(self, emit: Emit) -> None:
        """Report as changed the keys whose Metrics have left the repeat out, although its batch stayed whole."""
        scores = {key_id for key_id, score in self._stage.metrics.scores().items() if score.is_spared}
        for loader, padding in self._stage.repeats.counted_twice.items():
            computed = self._stage.corrections.computed_metrics()
            paths = {id(metric): path for path, metric in self._view.all_metrics().items()}
            for key in self._stage.epoch.numbers():
                path = key.metric or paths.get(id(computed.get(key.id)))
                if path and key.loader in (None, loader) and (key.root in scores or padding.spares(path)):
                    emit(Changed(key.tag, "padding", "padded samples count once"))

    def end_evaluation(self) -> None:
        self._undo.close()
        self._on_open = []
        self._passes, self._stage.padded_batches, self._stage.repeats = {}, {}, Repeats()

    def note_batch(self, is_open: bool) -> None:
        """Note that a batch has started or ended, in training too."""
        if self._view.world_size > 1:
            GATHERS.in_batch = is_open
            self._may_repeat &= is_open
            while self._on_open:
                self._on_open.pop()()

    def keeps_outputs(self) -> bool:
        """Tell whether a list still has what a short batch has added."""
        now = self._list_lengths() if self._kept else {}
        return any(length > before.get(which, 0) for before in self._kept for which, length in now.items())

    def _list_lengths(self) -> dict[object, int]:
        """Return each list's length by its path and id, so that no output is kept alive."""
        lists = restore_outputs.lists_of(self._owners())
        return {(path, id(entries)): length for path, (entries, _, length) in lists.items()}

    def close(self) -> None:
        self.end_evaluation()
        self.note_batch(False)
        if self._has_gathers:
            self._has_gathers, self._kept = False, []
            GATHERS.release(self.lingers)

    def _take_gathers(self) -> None:
        if not self._has_gathers:
            self._has_gathers = True
            GATHERS.acquire(self._view.namespace, self._view.mesh)

    def _loader(self, index: int) -> Any:
        return self._view.dataloaders(training=False)[index]

    def _owners(self) -> list[object]:
        return [self._view.module, *self._view.trainer.callbacks]

    def _users_objects(self) -> list[object]:
        """Return the owners without Lightning's callbacks and LogFix's, whose counters are not about the samples."""
        ours = self._view.namespace.name.partition(".")[0], "lightning_logfix"
        module, *callbacks = self._owners()
        return [
            module,
            *(callback for callback in callbacks if type(callback).__module__.partition(".")[0] not in ours),
        ]

    def _submodules(self) -> list[object]:
        """Return the submodules, which may keep totals too. Metrics are restored apart."""
        root = self._view.module
        return [part for part in modules(root).values() if part is not root and not isinstance(part, Metric)]

    def _outputs(self) -> AttributeSnapshot:
        return AttributeSnapshot(self._owners())

    def _around_batch(self, stock: Callable[..., None], batch: object, idx: int, loader: int, *rest: object) -> None:
        """Run one evaluation batch, from its transfer to its last hook: short if it can be, else whole."""
        if (now := self._passes.get(loader)) is None:
            return stock(batch, idx, loader, *rest)
        now.index += 1
        padding, sampler = now.padding, now.sampler
        run = partial(self._run, now, loader, lambda batch: stock(batch, idx, loader, *rest))
        if now.index == padding.short_batch and sampler is not None and sampler.replaced:
            # Workers fetch ahead, so the short batch may have been made before the step showed what it needs.
            if not now.habits.needs_whole and self._try_short(partial(run, batch), now):
                self._stage.repeats.mended.add(loader)
                return None
            now.reloads, sampler.replaced = sampler.replaced, {}
        if now.index in now.reloads:
            batch = load_batch(self._loader(loader), now.reloads[now.index])
        if now.index == padding.batches - 1 and padding.mine and loader not in self._stage.repeats.mended:
            return self._run_with_repeat(partial(run, batch), now, loader)
        return run(batch)

    def _run(self, now: LoaderPass, loader: int, stock: Callable[[object], None], batch: object) -> None:
        is_even = now.index < now.padding.short_batch or now.padding.last_batch_size == 1
        is_even |= self._view.trainer.sanity_checking
        before, fills = (GATHERS.listener, GATHERS.in_short_batch), GATHERS.uneven.fills
        GATHERS.listener = partial(self._hear, now, is_even)
        GATHERS.in_short_batch = not (is_even or now.habits.all_know)
        lists = restore_outputs.lists_of(self._owners()) if now.index == 0 or not is_even else None
        held = None if lists is None else AttributeSnapshot(self._users_objects())
        try:
            stock(batch)
        finally:
            GATHERS.listener, GATHERS.in_short_batch = before
        if lists is not None and held is not None:
            now.has_tally |= not is_even and held.has_changed_tally()
            added = restore_outputs.added_since(lists, restore_outputs.lists_of(self._owners()))
            now.outputs[now.index] = restore_outputs.BatchOutputs(
                (now.sampler or now.padding).size_of(now.index), added
            )
            if now.index == 0 and (now.outputs[0].has_samples() or held.has_longer_tensor()):
                self._stage.repeats.may_be_paired |= has_collecting_metrics(self._view)
        if GATHERS.uneven.fills != fills:  # it was too late to break the short batch off
            now.habits.needs_whole = _GATHERS
            self._stage.repeats.counted_twice[loader] = now.padding._replace(obstacle=_GATHERS)

    def _hear(self, now: LoaderPass, is_even: bool, collective: Collective) -> None:
        """Learn from a collective of the step whether it needs whole batches, and break a short one off if so."""
        habits, size = now.habits, now.padding.size_of(now.index) - self._is_short
        lengths = [] if collective in habits.harmless else [length for shape in collective.shapes for length in shape]
        has_its_shape = any(length and length % size == 0 for length in lengths)
        if has_its_shape and self._may_repeat:
            raise _NeedsWhole(_GATHERS)
        self._may_repeat = False  # the other ranks would not start this one again
        # A small last batch would fit a tensor of fixed size by chance.
        if not self._is_short and (now.index == 0 or now.index < now.padding.batches - 1):
            if has_its_shape:
                habits.needs_whole = _GATHERS
                habits.all_know |= collective.is_seen_by_all and is_even
            else:
                habits.harmless.add(collective)

    def _try_short(self, run: Callable[[], None], now: LoaderPass) -> bool:
        """Run the short batch, and return False if the step needs stock's.

        What it has logged and kept by then is taken back.
        """
        view, left_out, padding = self._view, GATHERS.uneven.left_out, now.padding
        progress = view.trainer._evaluation_loop.batch_progress
        outputs, position, roll_back = self._outputs(), progress.state_dict(), ExitStack()
        roll_back.callback(AttributeSnapshot(self._submodules()).put_back)  # with limits of its own, for their buffers
        self._on_open = [lambda: roll_back.callback(restorer(view.all_metrics().values()))]
        before, remaining, lengths = dict(left_out), padding.samples - 1, self._list_lengths()
        left_out[remaining] = padding.repeats
        self._is_short = self._may_repeat = True
        try:
            with ExitStack() as undo:
                wrap(
                    Patch.BATCH_SAMPLER,
                    view.trainer.strategy,
                    view.evaluation_step,
                    partial(self._around_strategy, outputs),
                    undo,
                )
                run()
        except (Exception, _NeedsWhole) as error:
            if not self._may_repeat:
                raise
            self._forget_batch()
            outputs.put_back()
            roll_back.close()
            progress.load_state_dict(position)
            left_out.clear()
            left_out.update(before)
            now.habits.needs_whole = str(error) if isinstance(error, _NeedsWhole) else _FAILS
            return False
        finally:
            self._is_short, self._may_repeat, self._on_open = False, False, []
        self._stage.repeats.is_short = True
        self._kept.append(lengths)
        return True

    def _forget_batch(self) -> None:
        """Close the open batch as one that never came."""
        stage = self._stage
        if stage.phase in IN_BATCH:
            stage.phase, stage.epoch.open = Phase.SKIPPED_BATCH, []
            stage.leave_batch()
            stage.corrections.take_back_batch()
            stage.epoch.batch_counts[stage.epoch.loader or 0] -= 1

    def _around_strategy(
        self, outputs: AttributeSnapshot, stock: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """Run the strategy's step, and raise the module's error only after that has returned.

        DDP must get to the end of its `forward`, or it would broadcast the buffers again on this rank alone.
        """
        errors: list[BaseException] = []

        def around_step(step: Callable[..., object], *args: object, **kwargs: object) -> object:
            undo.close()
            try:
                return step(*args, **kwargs)
            except (Exception, _NeedsWhole) as error:
                errors.append(error)
                return None

        with ExitStack() as undo:  # only now, as Lightning reads the step's signature before
            wrap(Patch.BATCH_SAMPLER, self._view.module, self._view.evaluation_step, around_step, undo)
            output = stock(*args, **kwargs)
        if errors:
            raise errors.pop()
        if self._may_repeat and outputs.has_odd_entry():
            raise _NeedsWhole(_FAILS)
        return output

    def _run_with_repeat(self, run: Callable[[], None], now: LoaderPass, loader: int) -> None:
        padding, outputs, view = now.padding, self._outputs(), self._view
        spared: dict[str, bool] = {}
        if is_alone := padding.last_batch_size == 1 and not now.habits.needs_whole:
            self._stage.padded_batches[loader] = now.index
            run()
        else:
            void = self._stage.corrections.results.void
            trimming = without_last_sample(view.module, view.all_metrics(), padding.last_batch_size, spared, void)
            self._stage.epoch.repeat = padding.last_batch_size
            with ExitStack() as undo:
                self._on_open = [partial(undo.enter_context, trimming)]
                run()
        if is_alone and not now.habits.needs_whole:  # else the other ranks have gathered the repeat
            self._stage.repeats.mended.add(loader)
        else:
            self._stage.repeats.counted_twice[loader] = padding._replace(obstacle=now.habits.needs_whole, spared=spared)
        self._stage.repeats.is_in_outputs |= outputs.has_changed()


def _may_trim(habits: StepNeeds) -> bool:
    return not habits.needs_whole
