"""Runs the module on given batches, always from the same state."""

import copy
import glob
import itertools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import BatchSampler
from tqdm import tqdm

from lightning_logfix._batches.masks import padding_values
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types.options import Options
from lightning_logfix._utils.random_state import seed_all
from lightning_logfix._verify.data.batch_size_candidates import possible_sizes
from lightning_logfix._verify.data.batching import Batches, PlannedBatchSampler, Samples
from lightning_logfix._verify.data.samples_from_dataloader import samples_of
from lightning_logfix._verify.isolation.dropout_and_sampling import ConstantNoise, FreshNoise, WithoutDropout
from lightning_logfix._verify.isolation.earlier_evaluations import Leftovers
from lightning_logfix._verify.isolation.process_state import without_other_ranks
from lightning_logfix._verify.isolation.side_effects import ExternalCallBlocked, writes_redirected
from lightning_logfix._verify.isolation.snapshot import Snapshot, weights_of
from lightning_logfix._verify.result import CannotRun
from lightning_logfix._verify.subject import Subject
from lightning_logfix._verify.trials import memory
from lightning_logfix._verify.trials.callback_choice import may_reset
from lightning_logfix._verify.trials.layer_outputs import LayerOutputs
from lightning_logfix._verify.trials.recorder import Measurement, Recorder
from lightning_logfix._verify.trials.trainer_setup_and_run import TrialTrainers

Plan = dict[int, Batches]  # for each dataloader that can be re-batched
Overrides = Mapping[str, Mapping[str, object]]
_TRAINING_EPOCH_HOOKS = ("on_train_epoch_end", "on_train_epoch_start")
_GLIMPSE = 2  # batches of a dataloader that cannot be re-batched; they show its keys


class TrialRunner:
    """Runs the module on given batches, and puts its state back after each run.

    `samples` has the dataloaders that can be re-batched, and `obstacles` says why the others cannot.
    """

    def __init__(
        self, subject: Subject, trainers: TrialTrainers, state: Snapshot, options: Options, folder: Path, progress: tqdm
    ) -> None:
        self.subject, self.folder, self._trainers, self._state, self._progress = (
            subject,
            folder,
            trainers,
            state,
            progress,
        )
        nonfinite, names = options.nonfinite.replace("raise", "keep"), options.loader_names and options.fixes
        self._options = Options(
            keys=options.keys, sync=options.sync, nonfinite=nonfinite, loader_names=names, mends=subject.is_mended
        )
        self.skips_nonfinite = options.nonfinite == "skip"
        self.overrides = options.keys
        self._padding = padding_values(modules(subject.module).values())
        # What an earlier `validate()` has left can only be updated in inference mode, which gradients rule out.
        self._inference_mode = any(tensor.is_inference() for tensor in state.tensors)
        self.leftovers = Leftovers([subject.module, *trainers.callbacks], state.metrics(), subject.module)
        self.with_leftovers: Measurement | None = None  # the first run, if it started from earlier evaluations' data
        self.step_only: set[str] = set()  # the names that get an epoch value here, which shows how a step is reduced
        self.notes: list[str] = []
        self.seconds = 0.0  # of CPU time, in the longest run
        self.samples: dict[int, Samples] = {}
        self.obstacles: dict[int, str] = {}
        self._glimpses: dict[int, _FirstBatches] = {}
        self._is_first, self._has_old_data, self._holds_noise = True, False, False
        self._skipped: set[str] = set()  # the module's hooks that fail here

    @property
    def has_training_epoch_hooks(self) -> bool:
        return any(map(self._trainers.overrides, _TRAINING_EPOCH_HOOKS))

    @property
    def lacks_a_callback(self) -> bool:
        """Whether the user's run has hooks between two evaluations that these runs have not."""
        return may_reset(self.subject, self._trainers.callbacks)

    def find_samples(self, most: int) -> None:
        """Fill `samples` and `obstacles` from the dataloaders."""
        subject = self.subject
        seed_all(0, subject.device)
        for index, loader in enumerate(self._trainers.loaders):
            try:
                if self._trainers.mixes_loaders:
                    raise CannotRun("a CombinedLoader mixes its dataloaders")
                self.samples[index] = samples_of(loader, subject, most)
            except CannotRun as reason:
                self.obstacles[index] = str(reason)
        self._state.restore()  # a stream may keep its position
        if subject.accumulates:
            keys = subject.keys or self.run_first_batches().keys.values()
            self.step_only = {key.name for key in keys if key.per_batch and not (key.on_epoch or key.metric)}

    def run(
        self,
        label: str,
        plan: Plan,
        seed: int = 0,
        keys: Overrides | None = None,
        as_given: bool = False,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Measurement:
        """Run the plan's batches in this process, and return what was logged.

        An error of the hooks is part of the result. A seed above 1 also overrides any that the hooks set themselves.

        `as_given` says that the batches have the user's size. Otherwise a loader's `batch_size` is that of the largest.
        """
        once = partial(self._once, label, plan, seed, keys or {}, as_given, within)
        result = once()
        if self._is_first:
            while result.error is not None and self._leave_something_out(result.error):
                result = once()
            self._is_first = False
            if self._has_old_data:
                self.with_leftovers, result = result, once()
        return result

    @contextmanager
    def constant_noise(self) -> Iterator[None]:
        """Hold torch's random draws constant in the runs inside."""
        self._holds_noise = True
        try:
            yield
        finally:
            self._holds_noise = False

    @contextmanager
    def in_fix_mode(self) -> Iterator[None]:
        """Give the runs inside all of fix mode's corrections, also if the user's Trainer has none."""
        before, self._options = self._options, replace(self._options, mends=True)
        try:
            yield
        finally:
            self._options = before

    def run_first_batches(self) -> Measurement:
        """Run the first batches of each dataloader, which shows the keys."""
        return self._once("the first batches", {})

    def _leave_something_out(self, error: Exception) -> bool:
        """Leave out the callback or the training epoch's hook that raised this error.

        Return False if it was neither. Either may need a part of the user's Trainer that the throwaway ones lack.
        """
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for callback in self._trainers.callbacks:
            if any(frame.f_code in _code_of(callback) for frame in frames):
                self._trainers.callbacks.remove(callback)
                self.notes.append(f"{type(callback).__name__} took no part, as it fails here: {error!r}")
                return True
        hooks = {frame.f_code.co_name for frame in frames}.intersection(_TRAINING_EPOCH_HOOKS) - self._skipped
        self._skipped |= hooks
        return bool(hooks)

    def run_twice(self, label: str, first: Plan, second: Plan, trains: bool) -> tuple[Measurement, Measurement]:
        """Run two evaluations in a row, with or without a training epoch's hooks between them."""
        self.show(label)
        with self._surroundings(0):
            earlier = self._evaluate(self._loaders(first, True)[0], 0, {}, 1, self._count_batch)
            try:
                self._trainers.call(_TRAINING_EPOCH_HOOKS * trains, self._trainers.callbacks, of_module=True)
            except (Exception, ExternalCallBlocked) as error:
                return earlier, Measurement(error=CannotRun(repr(error)))
            later = self._evaluate(self._loaders(second, True)[0], 0, {}, 1, self._count_batch)
        later.was_cut_short |= earlier.was_cut_short
        return earlier, later

    def _loaders(self, plan: Plan, as_given: bool) -> tuple[dict[int, object], dict[int, PlannedBatchSampler]]:
        planned = {index: PlannedBatchSampler(batches) for index, batches in plan.items()}
        sizes = {} if as_given else {index: max(map(len, batches)) for index, batches in plan.items()}
        return {i: self.samples[i].loader(batches, sizes.get(i)) for i, batches in planned.items()}, planned

    @contextmanager
    def _surroundings(self, seed: int) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._state.restore)
            undo.enter_context(without_other_ranks())
            undo.enter_context(writes_redirected(self.folder, [self.subject.module, *self._trainers.callbacks]))
            if seed > 0:
                self._state.reseed(seed)
            if seed > 1:
                undo.enter_context(FreshNoise(seed, self.subject.device))
            if self._holds_noise:
                undo.enter_context(ConstantNoise())
            if self.subject.training:
                undo.enter_context(WithoutDropout(self.subject.module))
                for weight in self.subject.module.parameters():
                    weight.grad = None  # a step's own `backward` would add to the user's gradients
            self._trainers.skip(*self._skipped)
            with torch.inference_mode(self._inference_mode):
                if not self._is_first:
                    self.leftovers.empty()
            yield

    def _once(
        self,
        label: str,
        plan: Plan,
        seed: int = 0,
        keys: Overrides | None = None,
        as_given: bool = False,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Measurement:
        self.show(label)
        (loaders, planned), started = self._loaders(plan, as_given), time.process_time()
        with self._surroundings(seed), within():
            first = plan[0][0] if 0 in plan else []
            result = self._evaluate(loaders, seed, keys or {}, 1, self._count_batch, first)
            if self._is_first:
                self._has_old_data = self.leftovers.note()
            if self.subject.training and as_given and not seed:
                result.changes_weights = self._state.has_changed(weights_of(self.subject.module))
        self.seconds = max(self.seconds, time.process_time() - started)
        if memory.is_out_of_memory(result.error):
            memory.release(self.subject.device)
        if result.error is None and not all(
            b.was_read and len(result.by_loader[i]) == len(b) for i, b in planned.items()
        ):
            result.error = CannotRun("the dataloader or the step forms the batches in its own way")
        return result

    def run_as_rank(self, shares: Mapping[int, list[object]], keys: Overrides, ranks: int, rank: int) -> Measurement:
        """Evaluate one rank's share of the samples. This runs in a forked process, which need not put anything back."""
        loaders = {}
        for index, indices in shares.items():
            samples = self.samples[index]
            sampler = self._trainers.share(indices, rank, ranks)
            loaders[index] = samples.loader(BatchSampler(sampler, samples.batch_size, drop_last=False))  # type: ignore[arg-type]
        with torch.inference_mode(self._inference_mode):
            self.leftovers.empty()
        with writes_redirected(self.folder, [self.subject.module, *self._trainers.callbacks]):
            return self._evaluate(loaders, 0, keys, ranks, lambda batch: {})

    def show(self, label: str) -> None:
        """Name the current run in the progress line."""
        self._progress.set_description_str(f"LogFix verify, {label}", refresh=False)
        self._progress.update(0)

    def _count_batch(self, batch: object) -> dict[str, float]:
        self._progress.update()
        return possible_sizes(batch, self._padding)

    def _evaluate(
        self,
        loaders: Mapping[int, object],
        seed: int,
        keys: Overrides,
        ranks: int,
        measure: Callable[[object], dict[str, float]],
        first_batch: Sequence[object] = (),
    ) -> Measurement:
        result, own = Measurement(layers=LayerOutputs(first_batch)), self.overrides
        added: dict[str, dict[str, object]] = {glob.escape(name): {"on_epoch": True} for name in self.step_only}
        added |= {pattern: {**added.get(pattern, {}), **arguments} for pattern, arguments in keys.items()}
        merged = {pattern: {**own.get(pattern, {}), **arguments} for pattern, arguments in added.items()}
        options = replace(self._options, keys={**{p: a for p, a in own.items() if p not in added}, **merged})
        listener = partial(Recorder, into=result, measure=measure)
        with ExitStack() as undo:
            undo.callback(register_module_forward_hook(result.layers.note).remove)
            for callback in self._trainers.callbacks:
                for hook in filter(lambda name: name.startswith("on_"), dir(self.subject.namespace.root.Callback)):
                    wrap(Patch.TRIALS, callback, hook, partial(_breaking_off, result), undo)
            try:
                given = [loaders.get(i) or self._glimpse(i) for i in range(len(self._trainers.loaders))]
                seed_all(seed, self.subject.device)
                result.findings = self._trainers.run(given, options, listener, self._inference_mode, ranks)
            except Exception as error:
                result.error = _without_locals(error)
        return result

    def _glimpse(self, index: int) -> "_FirstBatches":
        if index not in self._glimpses:
            self._glimpses[index] = _FirstBatches(list(itertools.islice(self._trainers.loaders[index], _GLIMPSE)))
        return self._glimpses[index]


class _FirstBatches:
    """A few batches that act as a dataloader. Lightning would take a list for several dataloaders."""

    def __init__(self, batches: Sequence[object]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[object]:
        return iter(copy.deepcopy(self._batches))  # a step may change its batch

    def __len__(self) -> int:
        return len(self._batches)


def _breaking_off(result: Measurement, hook: Callable[..., object], *args: object, **kwargs: object) -> None:
    try:
        hook(*args, **kwargs)
    except ExternalCallBlocked:
        result.was_cut_short = True


def _code_of(callback: object) -> set[object]:
    members = (member for base in type(callback).__mro__ for member in vars(base).values())
    return {getattr(member, "__code__", None) for member in (*members, *vars(callback).values())}


def _without_locals(error: Exception) -> Exception:
    """Clear the locals of an exception's frames, which would keep the failed batch's activations on the device."""
    chain: list[BaseException | None] = [error]
    for link in chain:
        if link is not None:
            traceback.clear_frames(link.__traceback__)
            chain += [other for other in (link.__cause__, link.__context__) if other and other not in chain]
    return error
