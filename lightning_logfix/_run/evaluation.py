"""The events of the validation and test loops, and of the sanity check."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_logfix._model.batches import Layout
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number, StepValue, plain
from lightning_logfix._reduce.steps import Step
from lightning_logfix._run.padding import Repeats
from lightning_logfix._run.stage import Stage

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

Call = Callable[[], None]


class Evaluation(Stage):
    training = False

    def __init__(self, run: "Run") -> None:
        super().__init__(run, "all")
        self.repeats = Repeats(run)
        self.running = False  # from the start hooks until the row is written
        self.sanity = False
        self._has_started = False
        self._begin()

    def _begin(self) -> None:
        self.loader = None
        self.counts: dict[int, int] = {}  # batches so far, by dataloader
        self._starts: dict[int, int] = {}  # the x of each dataloader's first batch
        self._loader_is_open = False
        self._layouts: set[Layout] = set()
        self.loaders_of: dict[str, set[int]] = {}  # for keys without the dataloader suffix
        self._loaders_settled = self._hooks_settled = False

    def prepare(self) -> None:
        """Before the loop makes its iterators."""
        if self.run.options.fixes:
            self.view.count_validation_from_zero()
        self.repeats.prepare()

    def around_loop(self, go: Callable[[], Any]) -> Any:
        self._has_started = False
        try:
            results = go()
        finally:
            self.repeats.restore()
        if not self._has_started and self.run.ranks.can_meet and self.view.evaluation_loaders:
            # A rank without batches skips the whole loop, while the others wait for it.
            self.around_start(lambda: None)
            self.end_loaders()
            self.end_epoch_hooks()
            self.write_epoch()
            self.run.end_evaluation()
        return results

    def around_start(self, call: Call) -> None:
        self._has_started = True
        self.sanity = self.view.trainer.sanity_checking
        if self.sanity:
            self.run.training.timing.look_around()
        elif self.view.fitting:
            self.run.training.before_validation()
        self.run.activate(self)
        if self.running:  # the Tuner caught an exception in the last loop
            self.discard()
        self._begin()
        self.running = True
        call()
        self.running = True  # the Tuner runs whole loops inside this hook

    def start_batch(self, batch: Any, loader: int | None) -> None:
        self.collect()
        if loader != self.loader or not self._loader_is_open:
            self._end_loader()
            self.loader, self._loader_is_open = loader, True
            self.capture.enter(self.run, False, loader)
            self.run.audit.tell("batches_started", self)
        place = loader or 0
        self.index = self.counts.get(place, 0)
        self.counts[place] = self.index + 1
        self.steps.open = Step(self.index, self.view.trainer.current_epoch, place)
        self.muted = self.repeats.start_batch(place, self.index)
        self.in_batch = True
        self.capture.batch = batch

    def step_of(self, index: int) -> int:
        return self.view.step

    def end_batch(self) -> None:
        self.collect()
        for record in self.open if self.loader is not None else ():
            if record.layout not in self._layouts:
                self._layouts.add(record.layout)
                for call in record.layout.calls:
                    self.note_loader(call.signature.key)
        if self.muted:
            self.repeats.end_batch()
        super().end_batch()

    def note_loader(self, key: Key) -> None:
        if key.loader is None and self.loader is not None:
            self.loaders_of.setdefault(key.root, set()).add(self.loader)

    def end_step(self) -> None:
        step = self.steps.seal()
        if step is None or not step.batches:
            return
        wanted = self.wanted_steps() if self.run.options.fixes else None
        self.backlog.add(step, wanted)
        unsynced = self.run.ranks.size == 1 or any(not k.shares_steps for r in step.batches for k in r.layout.steps)
        if unsynced and wanted is not None and self.view.trainer.loggers:
            self.read_steps(wanted)
            if self.run.ranks.size == 1:
                self._write_points(self.meet("steps", self.backlog.take())[0])
                self.run.nonfinite.stop_if_asked()
            else:
                self._write_points(self.backlog.take(lambda key: not key.shares_steps))
            self.run.writer.save_if_due()

    def _write_points(self, points: list[StepValue]) -> None:
        if not points or not self.run.writes:
            return
        axes = self.run.memory.axes
        stage = "test" if self.view.trainer.testing else "validation"
        for point in points:
            counter = f"{stage}:{point.loader}"
            if point.loader not in self._starts:
                # A run that began without LogFix has used an unknown stretch of this axis.
                used = (
                    self.view.stock_validation_batches(point.loader) if axes.step_axis_only and self.view.fitting else 0
                )
                self._starts[point.loader] = axes.counters.get(counter, used)
            reached = max(point.step + 1, self.counts.get(point.loader, 0))
            axes.counters[counter] = max(axes.counters.get(counter, 0), self._starts[point.loader] + reached)
        self.run.writer.write_evaluation_steps(points, self._starts)

    def end_batches(self) -> None:
        self.leave_steps()
        self._end_loader()

    def _end_loader(self) -> None:
        if not self._loader_is_open:
            return
        self._loader_is_open = False
        self._layouts.clear()
        self.run.audit.tell("batches_ended", self)
        if self.loader is None:
            return
        if self.run.ranks.size == 1:
            self.settle("epoch", batches_only=True)
        else:  # ranks may differ in which loaders have batches, so they meet after the last
            self.metrics.hold(lambda key: key.per_batch)

    def end_loaders(self) -> None:
        self.loader = None
        self.capture.enter(self.run, False, None)
        self.steps.seal()
        self.backlog.read(self.wanted_steps() if self.run.options.fixes and not self.sanity else None)
        points, messages = self.settle("epoch", self.backlog.take(), counts=self.counts, loaders_of=self.loaders_of)
        self._loaders_settled = True
        for message in messages:
            for loader, count in message["counts"].items():
                self.counts[loader] = max(count, self.counts.get(loader, 0))
            for key_id, loaders in list(message["loaders_of"].items()):
                self.loaders_of[key_id] = loaders | self.loaders_of.get(key_id, set())
        self._write_points(points)
        self._show_synced_steps(points)
        if self.run.options.fixes:
            self.view.set_evaluation_results([self._result_row(loader) for loader in sorted({0, *self.counts})])
        self.run.nonfinite.stop_if_asked()

    def _show_synced_steps(self, points: list[StepValue]) -> None:
        last = {self.run.table[point.key]: point.value for point in sorted(points, key=lambda p: (p.loader, p.step))}
        if last:
            self.board.set_steps(list(last), self.run.device.upload([float(value) for value in last.values()]))

    def _result_row(self, loader: int | None) -> dict[str, Number]:
        """One dataloader's values, or with None those of the epoch-level hooks, which Lightning adds to each."""
        return {
            key.epoch_tag: plain(value.number)
            for key, value in self.values.items()
            if key.logger and value.number is not None and not self.sanity and loader in self._loaders(key)
        }

    def _loaders(self, key: Key) -> set[int] | set[None]:
        if not key.per_batch:
            return {None}
        return self.loaders_of.get(key.root, {0}) if key.loader is None else {key.loader}

    def end_epoch_hooks(self) -> None:
        colliding = self.run.training.take_colliding_steps() if self.view.fitting and not self.sanity else []
        self.run.training.write_points(self.settle("hooks", colliding)[0])
        self._hooks_settled = True
        if not self.sanity:
            # Before 2.5 a resume runs the validation that saved the checkpoint again.
            repeated = self.view.fitting and self.run.training.next_step is None
            self.record_history(self.view.trainer.current_epoch, self.view.step, replace=repeated)
        self.run.audit.tell("values_settled", self)
        self.run.audit.tell("epoch_ended", self)
        self.run.nonfinite.stop_if_asked()

    def hook_results(self) -> dict[str, Number]:
        return self._result_row(None) if self._hooks_settled else {}

    def write_epoch(self) -> None:
        self.running = self._loaders_settled = False
        run = self.run
        if run.writes and not self.sanity:
            ambiguous = self.ambiguous_tags()
            epoch = self.view.trainer.current_epoch
            run.writer.write_epoch(
                self.epoch_row(), self.view.step, epoch, lambda tag: None if tag in ambiguous else self._axis_epoch(tag)
            )
            run.writer.save()
        run.tell_of_skipped(final=False)

    def _axis_epoch(self, tag: str) -> int | None:
        trainer, axes = self.view.trainer, self.run.memory.axes
        if self.view.fitting:
            in_mid_epoch = self.view.validates_in_mid_epoch
            return None if in_mid_epoch else axes.on_epochs(tag, trainer.current_epoch, "validation", in_fit=True)
        if trainer.validating and trainer.global_step == 0 and not trainer.ckpt_path:
            return axes.on_epochs(tag, -1, "alone", in_fit=False)  # epoch 0 belongs to the fit that may follow
        if tag in axes.epochs or self.run.options.epoch_axis == "epoch":
            return axes.on_epochs(tag, trainer.current_epoch, "alone", in_fit=False)
        return None

    def around_end(self, call: Call) -> None:
        if self.sanity or not self.view.fitting:
            call()
            return
        self.run.audit.tell("judging", "validation")
        self.run.training.timing.around_validation_end(call)

    def end_epoch(self) -> None:
        super().end_epoch()
        self.steps.seal()
        self.backlog.read(None)
        self.steps.recent.clear()

    def rescue(self) -> None:
        """After an exception: write what is whole and unwritten, without the other ranks."""
        if self.sanity:
            return
        if (step := self.steps.seal()) is not None:
            self.backlog.add(step, self.wanted_steps())
        self.backlog.read(self.wanted_steps())
        self._write_points(self.backlog.take(lambda key: not key.shares_steps))
        if self._loaders_settled:
            self.write_epoch()
            self.running = True
