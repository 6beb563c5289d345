"""The training loop's events: steps, writes and the epoch's end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_logfix._capture.resolve import check_loss
from lightning_logfix._compat import monitors
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import StepValue
from lightning_logfix._reduce.steps import Selection, Step
from lightning_logfix._run.stage import Stage
from lightning_logfix._run.timing import Timing
from lightning_logfix._sync.steps import Round, SharedSteps

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

Call = Callable[[], None]


class Training(Stage):
    training = True

    def __init__(self, run: "Run") -> None:
        super().__init__(run, run.options.step_values)
        self.shared = SharedSteps(run.ranks, run.table, run.device, self.skip, keep_all=self.step_values != "latest")
        self.timing = Timing(run)
        self.closed = False  # the epoch's batches are over
        self.in_callbacks = False  # their `on_train_batch_end`, which comes before the module's
        self.next_step: int | None = None
        self._step = 0  # of the current batch
        self._written_step = -1
        self._has_met = run.ranks.size == 1
        self._flushed = False
        self._hooks_settled = self._settles_late = False
        self._unwritten_epoch: tuple[int, int] | None = None
        self._shown_rounds: list[Round | None] = [None, None]

    def around_start(self, call: Call) -> None:
        self.run.activate(self)
        self.run.resume.start()
        self.timing.look_around()
        call()

    def around_epoch_start(self, call: Call) -> None:
        self.closed = False
        self.timing.look_around()
        call()

    def start_batch(self, batch: Any, loader: int | None) -> None:
        self.collect()
        self.timing.release_overdue()
        self.index = self.view.batch_idx
        if self.batches == 0 or self.run.resume.is_busy:
            self._start_first_batches()
        self._step = self.view.step
        if self.steps.open is None:
            self.steps.open = Step(self._step, self.view.trainer.current_epoch)
        self.in_batch = True
        self.capture.batch = batch

    def _start_first_batches(self) -> None:
        starts = self.batches == 0
        self.closed = self._flushed = False
        self.run.resume.start_batch(self.index)
        if starts:
            self.run.audit.tell("batches_started", self)

    def step_of(self, index: int) -> int:
        size = self.view.trainer.accumulate_grad_batches
        return self._step - (self.index // size - index // size)

    def around_backward(self, call: Call, loss: Any) -> None:
        if self.capture.traced is not None:
            self.capture.take_traced()
        if loss.numel() != 1 and self.view.module.automatic_optimization and not self.view.overrides("backward"):
            check_loss(self.view.module, loss)
        call()

    def around_batch_end(self, call: Call, *args: Any) -> None:
        if self.shared.keys and not self.timing.shares_late(self.shared.keys):
            self._share()
        self.in_callbacks = True
        if self.timing.by_step:
            self.timing.around_batch_end(call, args)
        else:
            call()
        self.in_callbacks = False

    def _share(self) -> None:
        if not self.view.accumulating:
            self.collect()
            self.shared.share(self.steps, self.steps.serial)

    def end_batch(self) -> None:
        if self.shared.keys and self.timing.shares_late(self.shared.keys):
            self._share()
        if self.timing.by_step:
            self.timing.release_after_module()
        super().end_batch()
        if self.run.resume.is_busy:
            self.run.resume.end_batch(self.index)

    @property
    def write_is_due(self) -> bool:
        # Stock also writes while `should_stop` is set, but ranks may differ on that. The last write covers it.
        interval = self.view.trainer.log_every_n_steps
        return interval != 0 and (self._step + 1) % interval == 0

    def end_step(self) -> None:
        if self.view.accumulating:
            self.next_step = self._step
            return
        self.next_step = self._step + 1
        self._seal_step()
        if self.write_is_due:
            self._write_steps()
        elif not self._has_met:
            self.meet("steps")
            self._share_new_keys()
        self._has_met = True
        if self.run.resume.just_saved:  # a kill after the checkpoint must not lose the rows before it
            self.run.resume.just_saved = False
            self.run.writer.save()

    def _seal_step(self) -> None:
        if (step := self.steps.seal()) is not None and (step.batches or step.earlier):
            self.backlog.add(step, None if self.step_values == "latest" else self.wanted_steps())
            if len(step.batches) > 1:
                self.run.audit.tell("step", step)

    def wanted_steps(self) -> Callable[[Key], bool] | None:
        return None if self.view.trainer.log_every_n_steps == 0 else super().wanted_steps()

    def _take_steps(self) -> list[StepValue]:
        self.read_steps(self.wanted_steps())
        self._written_step = self._step
        self.shared.written()
        return self.backlog.take()

    def _write_steps(self) -> None:
        points, _ = self.meet("steps", self._take_steps())
        self.write_points(points)
        self.run.audit.tell("steps_written", self, points)
        self._share_new_keys()
        self.run.writer.save_if_due()
        self.run.nonfinite.stop_if_asked()

    def _share_new_keys(self) -> None:
        if self.run.options.fixes and self.shared.adopt_agreed_keys():
            self.shared.share(self.steps, self.steps.serial)

    def write_points(self, points: list[StepValue]) -> None:
        if points and self.run.writes:
            self.run.writer.write_training_steps(points)

    def take_colliding_steps(self) -> list[StepValue]:
        """Unwritten step values whose tag an epoch row is about to move past them."""
        keys = [key for key in self.run.table if key.logger]
        tags = {key.step_tag for key in keys if key.on_step and key.training}
        tags &= {key.epoch_tag for key in keys if key.on_epoch}
        if not tags or not self.run.options.fixes:
            return []
        self.read_steps(self.wanted_steps())
        return self.backlog.take(lambda key: key.step_tag in tags)

    def refresh(self, bar: bool = False) -> None:
        if self.shared.rounds and not self.closed:
            newest = self.shared.rounds[-1]
            if self._shown_rounds[0] is not newest:
                self._shown_rounds[0] = newest
                self.board.set_steps(*self.shared.tensors())
            if bar and self._shown_rounds[1] is not newest and any(key.prog_bar for key in newest.keys):
                self._shown_rounds[1] = newest
                for point in self.shared.points([newest]):
                    if (key := self.run.table[point.key]).prog_bar:
                        self.board.set_bar(key.step_tag, point.value)
        super().refresh(bar)

    def local_steps(self, selection: Selection) -> Selection:
        if not self.shared.rounds:
            return selection
        keys, _, serial = self.shared.rounds[-1]
        ids = {key.id for key in keys}
        return {
            k: (step, calls)
            for k, (step, calls) in selection.items()
            if k.id not in ids or calls[-1][0].serial > serial
        }

    def before_validation(self) -> None:
        self.run.resume.apply(None)
        self.run.resume.pause_for_validation()
        self.leave_steps()
        if self.view.epoch_is_over:
            self.settle("epoch", final=False)
        self.run.audit.tell("validation_started", self)

    def end_batches(self) -> None:
        if self.in_batch:  # `on_train_batch_start` returned -1
            super().end_batch()
        self.timing.release_overdue()
        self.run.resume.apply(None)
        self._seal_step()
        self.run.audit.tell("batches_ended", self)
        # When the run is known to end here, its last step goes out ahead of the epoch's row and checkpoint.
        self._flushed = self.view.limit_reached
        self.board.clear()  # already shown, and must not be laid over a validation value of the same name
        self.leave_steps()
        self.board.retire()
        cut = None if self.view.saw_all_batches else self.run.resume.own_sums()
        late = self.run.ranks.size == 1 or monitors.late_hooks_may_log(self.view)
        points, messages = self.settle("epoch", self._take_steps() if self._flushed else (), cut=cut, late=late)
        self._settles_late = any(message["late"] for message in messages)  # one rank alone may have a bar
        self.closed, self._hooks_settled = True, False
        self._unwritten_epoch = self.view.trainer.current_epoch, max(self.view.step - 1, 0)
        if self.run.options.fixes:  # now, for a checkpoint that an ordinary callback saves
            self.record_history(*self._unwritten_epoch)
        self.run.resume.close([message["cut"] for message in messages])
        self.write_points(points)
        self.run.audit.tell("steps_written", self, points)
        self.run.nonfinite.stop_if_asked()

    def around_epoch_end(self, call: Call) -> None:
        with self.timing.bar_held_back():
            call()
        self.metrics.hold(lambda key: not key.per_batch)  # in stock the bar's read computes them here

    def around_monitors(self, call: Call) -> None:
        self._settle_hooks()
        self.run.audit.tell("judging", "epoch")
        with self.timing.without_starved_monitors():
            call()

    def _settle_hooks(self) -> None:
        self._hooks_settled = True
        self.write_points(self.settle("hooks", self.take_colliding_steps())[0])
        if self._unwritten_epoch is not None and self.run.options.fixes:
            self.record_history(*self._unwritten_epoch)
        self.run.audit.tell("values_settled", self)
        self.run.nonfinite.stop_if_asked()

    def end_epoch_hooks(self) -> None:
        self.timing.release_bar()
        if not self._hooks_settled or self._settles_late:
            self._settle_hooks()
        if self._unwritten_epoch is not None and not self.run.options.fixes:
            self.record_history(*self._unwritten_epoch)
        self.run.audit.tell("epoch_ended", self)

    def write_epoch(self) -> None:
        if self._unwritten_epoch is not None:
            self.write_epoch_at(*self._unwritten_epoch)
        self.end_epoch()

    def write_epoch_at(self, epoch: int, step: int) -> None:
        self._unwritten_epoch = None
        run = self.run
        if run.writes:
            ambiguous = self.ambiguous_tags()

            def axis_epoch(tag: str) -> int | None:
                return None if tag in ambiguous else run.memory.axes.on_epochs(tag, epoch, "training", in_fit=True)

            run.writer.write_epoch(self.epoch_row(), step, epoch, axis_epoch)
            run.writer.save()
        run.tell_of_skipped(final=False)

    def around_end(self, call: Call) -> None:
        self.run.resume.apply(0)  # for a checkpoint from the last epoch's last batch
        if not self._flushed:
            self._flushed = True
            self._write_steps()
        self.run.writer.save()
        self.board.retire()
        call()

    def rescue(self) -> None:
        """After an exception: write what is whole and unwritten, without the other ranks."""
        if self.in_batch and self.view.accumulating:
            self._rescue_steps()  # the open step lacks micro-batches, so it must not displace the last whole one
        step = self.steps.open
        self._seal_step()
        self._rescue_steps()
        if step is not None and (self.in_batch or self.view.accumulating):
            self.run.resume.interrupted_step = step
        if self._unwritten_epoch is not None:
            self.write_epoch_at(*self._unwritten_epoch)

    def _rescue_steps(self) -> None:
        self.backlog.read(self.wanted_steps())
        points = self.backlog.take(_stays_local)
        self.backlog.take()
        shared = [point for point in self.shared.points(self.shared.rounds) if point.step > self._written_step]
        self._written_step = max((point.step for point in shared), default=self._written_step)
        self.write_points(points + self.backlog.condensed(shared))


def _stays_local(key: Key) -> bool:
    return not key.shares_steps
