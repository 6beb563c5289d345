"""Wires fix mode, in which LogFix takes the place of stock's logging."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor

from lightning_logfix._audit.observe.what_fix_mode_changed import ChangeWatcher
from lightning_logfix._audit.rule import Rule
from lightning_logfix._capture.capture import Capture
from lightning_logfix._capture.refuse_non_scalar_loss import check_loss
from lightning_logfix._capture.resolve import Resolver
from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._engine.fix_mode.engine import FixingEngine
from lightning_logfix._engine.stages.interfaces import Outputs
from lightning_logfix._lightning.callbacks.delayed_hooks import DelayedHooks
from lightning_logfix._lightning.callbacks.timed_bar import TimedBar
from lightning_logfix._lightning.distributed import refuse_uneven_join
from lightning_logfix._lightning.distributed.collectives import StrategyCollectives
from lightning_logfix._lightning.distributed.delay_signals import HeldSignals
from lightning_logfix._lightning.distributed.sampler_padding.detection import find_paddings
from lightning_logfix._lightning.distributed.sampler_padding.evaluate_without_repeats import PaddingDropper
from lightning_logfix._lightning.loggers.trainer_at_queue_time import as_of_now
from lightning_logfix._lightning.patching.callback_selection import IdleCallbacks
from lightning_logfix._lightning.patching.trainer_hooks import Call
from lightning_logfix._lightning.run import tested_epoch_and_step
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._lightning.run.checkpoint_saving import CheckpointStateBuilder
from lightning_logfix._lightning.run.remove_clashing_values import withdraw_values
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer import loader_names
from lightning_logfix._lightning.trainer.read_and_correct_loops import TrainerControl
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._output.background import BackgroundWriter
from lightning_logfix._output.place_and_write_rows import Row, RowWriter
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.errors_and_warnings import contained, warn
from lightning_logfix._types.events import KeyShadowed, PaddingFound
from lightning_logfix._types.keys import Key
from lightning_logfix._types.options import Options
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._types.x_per_key import Axes


class FixRun(Run):
    """A run in fix mode: LogFix does the logging, and delays the callbacks that depend on the numbers."""

    engine: FixingEngine

    def __init__(
        self, view: TrainerView, callback: object, options: Options, state: CallbackState, rules: Iterable[type[Rule]]
    ) -> None:
        super().__init__(view, callback, options, state, rules)
        self._resolver = Resolver(view, options, self.keys, warn, self.auditor.emit)
        self.capture = Capture(view, self._resolver, view.device)
        self._is_alone = view.world_size == 1
        collectives = StrategyCollectives(view)
        self._exchange = Exchange(collectives, self.keys, self.findings)
        self._control = TrainerControl(view, partial(tested_epoch_and_step.tested_weights, view, state, options.x_axis))
        parts = self.loggers.sinks, self.keys, state.axes, options.epoch_values_axis, self.auditor.emit
        in_background = options.writes == "background"
        self._writer = writer = (
            BackgroundWriter(partial(as_of_now, view), *parts) if in_background else RowWriter(*parts)
        )
        self.engine = FixingEngine(self.inputs(), Outputs(self._exchange, writer, view.dicts, self._control))
        self.auditor.add(ChangeWatcher(self.auditor.context, self.reporting.changes))
        self.keys.on_shadowed = self._note_shadowed
        self._order = DelayedHooks(view, self.engine.training, self._report_ranked)
        self._bar = TimedBar(view, self._order.call_hook)
        self._stock_bar = self._bar.bar  # kept, so that its id stays its own
        if self._stock_bar is not None:
            for hook in view.empty_batch_hooks(self._stock_bar):
                self.idle.setdefault(hook, IdleCallbacks()).always[id(self._stock_bar)] = None
            for hook, skips in self._bar.skips.items():
                self.idle.setdefault(hook, IdleCallbacks()).bar = skips
        self._padding = PaddingDropper(view, self.engine.evaluation, self._exchange)
        self.take_callback_rows = self.engine.take_callback_rows
        self.around["on_before_backward"] = self._around_backward
        cluster = getattr(view.trainer.strategy, "cluster_environment", None)
        self._signals = HeldSignals(getattr(cluster, "requeue_signal", None), collectives.store.count)
        self._saver = CheckpointStateBuilder(
            self.engine, state, self._order, has_barrier=view.namespace.release >= (2, 1)
        )
        state.axes.use(options.x_axis)
        if self._was_loaded:
            self.engine.load(state.progress)
        while state.unreset:
            if (metric := state.unreset.pop()()) is not None:
                metric.reset()

    def attach(self, on_end: Call) -> None:
        super().attach(on_end)
        self._undo.callback(self._writer.close)
        self._undo.callback(self._signals.release)
        self._undo.callback(self._padding.close)
        self._undo.callback(self._order.resumed.uncover_gaps)
        self.engine.training.corrections.run.copies.attach(self._undo)

    def saved_state(self) -> SavedState:
        return self._saver.saved_state()

    def around_save(self, save: Call) -> None:
        self._saver.around_save(save)

    def load(self, saved: SavedState) -> None:
        self._was_loaded = True
        self.state.load(saved)
        self.state.axes.use(self.options.x_axis)
        self.engine.load(saved.progress)

    def note_checkpoint(self, checkpoint: Mapping[str, object]) -> None:
        super().note_checkpoint(checkpoint)
        with contained("find the epoch and step of the checkpoint"):
            tested_epoch_and_step.note_checkpoint(self.view, checkpoint, self.options.x_axis)

    def start_batch(self, batch: object, loader: int | None) -> None:
        if self.engine.active.training:
            self._order.release_overdue()
        if self._is_alone:
            self.engine.active.start_batch(batch, loader)
            return
        self._signals.release()
        self.engine.active.start_batch(batch, loader)
        if self.engine.active.training and self._step_has_collective():
            self._signals.watch()
        self._padding.note_batch(True)

    def end_batch(self) -> None:
        if self.engine.active.training:
            self._order.after_module_batch_end()
        if not self._is_alone:
            self._padding.note_batch(False)
        self.engine.active.end_batch()

    def end_step(self) -> None:
        self.engine.active.end_step()
        if self._signals.is_watching and not self.view.position().epoch_is_over:  # else the epoch's exchange follows
            self._signals.release()

    def end_batches(self) -> None:
        self._padding.note_batch(False)
        if self.engine.active.training:
            self._order.release_overdue()
        self._bar.catch_up()
        self.engine.active.end_batches()
        self._signals.release()

    def end_loaders(self) -> None:
        super().end_loaders()
        self._padding.end_loaders()

    def end_epoch_hooks(self) -> None:
        self._order.release_bar()
        if self.options.drop_padding and not self.engine.active.training:
            self.auditor.emit(self._padding.found())
        self.engine.active.end_epoch_hooks()
        if not self.engine.active.training:
            self._padding.note_spared_metrics(self.auditor.emit)
        if self.options.loader_names and not self.engine.active.training:  # the ranks now know each other's keys
            loader_names.refuse_numbered(self.view.monitors(), self.keys)

    def write_epoch(self) -> None:
        if self.engine.active.training:
            self._order.resumed.uncover_gaps()
        self.engine.write_epoch()

    def hook_results(self) -> Row:
        return self.engine.evaluation.hook_results()

    def refresh(self, bar: bool) -> None:
        self.engine.refresh(bar)

    def prepare_evaluation(self) -> None:
        self._control.count_validation_from_zero()
        if self.options.loader_names:
            self.capture.name_loaders(self.view.loader_names())
        paddings = {}
        with self.auditor.checking("padding"):
            paddings = find_paddings(self.view)
        if self.options.drop_padding:
            self._padding.start_evaluation(paddings)
        else:
            self.auditor.emit(PaddingFound(paddings))

    def _note_shadowed(self, key: Key, winner: Key, was_logged: bool) -> None:
        if was_logged:
            self.capture.recheck_calls()
            withdraw_values(key, self.engine, self.view.dicts())
        self.auditor.emit(KeyShadowed(key, winner, was_logged))

    def _run_training(self, go: Callable[[], object]) -> object:
        result = go()
        self.engine.training.write_last_hooks()  # now, while the module's Metrics are still on their device
        return result

    def _run_evaluation(self, go: Callable[[], object]) -> object:
        try:
            results = go()
        except Exception:
            with contained("write the last step values"):  # a process of `ddp_spawn` gets no `on_exception`
                self.engine.evaluation.write_waiting_steps()
            raise
        finally:
            self._padding.end_evaluation()
        if (
            self.view.world_size > 1
            and self.view.dataloaders(training=False)
            and self.view.trainer._evaluation_loop.skip
        ):
            self.engine.join_without_batches()
            self._padding.end_loaders()
            self._padding.end_evaluation()
        return results

    def _around_train_start(self, call: Call) -> None:
        at = self.view.position()
        if not self._was_loaded and at.global_step > 0 and (at.from_checkpoint or self.state.progress is None):
            self.state.axes.load(Axes(step_axis_only=True, unit=self.options.x_axis))
        elif not self._was_loaded and at.total_batch_idx >= 0 and self.state.progress is not None:
            self.engine.training.resumer.carry_over(self.state.progress)
        self._order.resumed.start()
        super()._around_train_start(call)

    def _around_epoch_start(self, call: Call) -> None:
        self._order.start_epoch()
        self._bar.start_epoch()
        super()._around_epoch_start(call)

    def _around_backward(self, call: Call, loss: Tensor) -> None:
        if loss.numel() != 1 and self.view.module.automatic_optimization and not self.view.overrides("backward"):
            check_loss(self.view.module, loss)
        if not self._is_alone and self._step_has_collective():
            self._signals.hold()
        call()

    def _step_has_collective(self) -> bool:
        """Tell whether LogFix starts a collective at the end of the current batch."""
        training = self.engine.training
        ends_step = not self.view.accumulating()
        return ends_step and bool(training.publisher.synced.keys or training.exchanges_after_batch())

    def _around_batch_end(self, call: Call, *arguments: object) -> None:
        if not self._is_alone and self._step_has_collective():
            self._signals.hold()  # for a batch without a backward pass
        if self.view.world_size > 1 and self.engine.training.epoch.batches == 0:
            refuse_uneven_join.refuse_if_uneven(self.view, self._exchange)
        if self._order.share_step_early() and not self.engine.training.exchanges_after_batch():
            self._signals.release()
        self._order.around_batch_end(call, self.by_step, arguments)

    def _around_epoch_end(self, call: Call) -> None:
        self.engine.training.start_end_hooks()
        self._order.resumed.cover_gaps()
        super()._around_epoch_end(partial(self._order.around_epoch_end, call))
        self.engine.training.end_callback_hooks()

    def around_monitors(self, call: Call) -> None:
        super().around_monitors(partial(self._order.around_monitors, call))

    def _around_evaluation_start(self, call: Call) -> None:
        self._bar.catch_up()
        self._bar.start_loop()
        self.engine.start_evaluation()
        self._order.resumed.cover_gaps()
        self._signals.release()
        call()

    def _around_validation_end(self, call: Call) -> None:
        judged = self.view.fitting and not self.view.trainer.sanity_checking
        super()._around_validation_end(partial(self._order.around_validation_end, call) if judged else call)

    def _finish(self) -> None:
        if self.view.fitting:
            self.engine.training.write_last_hooks()
        self._writer.drain()
        if self._padding.is_uneven:
            self._padding.lingers = any(self._exchange.send(Topic.END, self._padding.keeps_outputs()))
        self._exchange_last(self._exchange)
        self.engine.active.nonfinite.warn_of_skipped(final=True)
        if self.view.fitting and self.view.rank == 0:
            self._resolver.overrides.warn_of_unused({key.name for key in self.keys if key.root == key.id})

    def _remember(self) -> None:
        if self._exchange.interrupted:
            metrics = (*self.engine.training.metrics.objects(), *self.engine.evaluation.metrics.objects())
            self.state.unreset = list(map(weakref.ref, metrics))
        self._saver.keep_last_progress()

    def _rescue(self, exception: BaseException) -> None:
        self._exchange.interrupted = True
        self._saver.note_exception(exception)
        if isinstance(exception, KeyboardInterrupt):
            self._writer.limit_waits()
        self.engine.rescue()
        self._bar.catch_up()
