"""Evaluates the module on given batches, always from the same state."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import BatchSampler
from torchmetrics import Metric
from tqdm import tqdm

from lightning_logfix._lightning.trial_subject import Subject
from lightning_logfix._lightning.trials import Trials
from lightning_logfix._metrics import state as metric_state
from lightning_logfix._model.options import Options
from lightning_logfix._model.randomness import seed_all
from lightning_logfix._verification import memory
from lightning_logfix._verification.batching import Batches, Planned, Samples, obstacle_of
from lightning_logfix._verification.leftovers import Leftovers
from lightning_logfix._verification.recorder import Measurement, Recorder
from lightning_logfix._verification.sizes import padding_values, possible_sizes
from lightning_logfix._verification.snapshot import Snapshot
from lightning_logfix._verification.surroundings import FreshNoise, undisturbed, without_other_ranks

Plan = dict[int, Batches]  # for each dataloader that can be re-batched
Overrides = Mapping[str, Mapping[str, object]]
QUIET_SECONDS = 3.0
_PROGRESS = "{desc} ({n} batches in {elapsed})"
_GLIMPSE = 2  # batches of a dataloader that cannot be re-batched; they show its keys


class CannotRun(Exception):
    """The module cannot be evaluated without harm."""


@contextmanager
def bench_for(subject: Subject, options: Options) -> Iterator["Bench"]:
    """Afterwards the module, its data and the process are as they were."""
    if subject.is_sharded:
        raise CannotRun("a sharded model cannot run in one process")
    with ExitStack() as undo:
        undo.enter_context(undisturbed(subject.device))
        folder = Path(undo.enter_context(TemporaryDirectory(prefix="logfix-", ignore_cleanup_errors=True)))
        trials = Trials(subject, folder)
        roots = [subject.module, *trials.training_state()]
        undo.callback((before := _snapshot(roots, [subject.datamodule], trials)).restore)
        with without_other_ranks():
            undo.enter_context(trials.set_up())
        if subject.device.type == "cpu":
            subject.module.cpu()
        data = [subject.datamodule, *trials.loaders]
        undo.callback((ready := _snapshot([*roots, *trials.callbacks], data, trials, before)).restore)
        progress = tqdm(desc="LogFix verify", bar_format=_PROGRESS, delay=QUIET_SECONDS, mininterval=1, leave=False)
        yield Bench(subject, trials, ready, options, folder, undo.enter_context(progress))


def _snapshot(roots: list[object], data: list[object], trials: Trials, earlier: Snapshot | None = None) -> Snapshot:
    snapshot = Snapshot(roots, data, trials.foreign)
    if earlier is None and snapshot.size > memory.available() // 2:
        raise CannotRun(f"there is no memory for a copy of the module's {snapshot.size / 2**30:.1f} GiB")
    snapshot.copy_values(earlier)
    return snapshot


class Bench:
    """`samples` has the dataloaders that can be re-batched, and `obstacles` says why the others cannot."""

    def __init__(
        self, subject: Subject, trials: Trials, state: Snapshot, options: Options, folder: Path, progress: tqdm
    ) -> None:
        self.subject, self.folder, self._trials, self._state, self._progress = subject, folder, trials, state, progress
        nonfinite, names = options.nonfinite.replace("raise", "keep"), options.loader_names and options.fixes
        self._options = Options(
            keys=options.keys, sync=options.sync, nonfinite=nonfinite, loader_names=names, mends=subject.is_mended
        )
        self.skips_nonfinite = options.nonfinite == "skip"
        self.overrides = options.keys
        self._padding = padding_values(subject.module)
        # What an earlier `validate()` has left can only be updated in inference mode, which gradients rule out.
        self._inference_mode = any(tensor.is_inference() for tensor in state.tensors)
        self._filled = [m for m in metric_state.parts(subject.module).values() if metric_state.updates(m)]
        self._to_empty: list[Metric] = []
        self.leftovers = Leftovers(subject.module)
        self.seconds = 0.0  # of CPU time, in the longest run
        self.samples: dict[int, Samples] = {}
        self.obstacles: dict[int, str] = {}
        seed_all(0, subject.device)
        after_ranks = subject.is_set_up and subject.trainer.world_size > 1
        for index, loader in enumerate(trials.loaders):
            if obstacle := "a CombinedLoader mixes its dataloaders" if trials.mixes_loaders else obstacle_of(loader):
                self.obstacles[index] = obstacle
            elif (samples := Samples(loader, after_ranks)).count < 2:
                self.obstacles[index] = "it has fewer than two samples"
            else:
                self.samples[index] = samples
        self._glimpses: dict[int, _Glimpse] = {}

    def run(
        self, label: str, plan: Plan, seed: int = 0, keys: Overrides | None = None, as_given: bool = False
    ) -> Measurement:
        """In one process. An error of the hooks is part of the result. Seeds above 1 also beat the hooks' own.

        `as_given` says that the batches have the user's size. Otherwise a loader's `batch_size` is that of the largest.
        """
        self.show(label)
        device, started = self.subject.device, time.process_time()
        planned = {index: Planned(batches) for index, batches in plan.items()}
        sizes = {} if as_given else {index: max(map(len, batches)) for index, batches in plan.items()}
        loaders = {index: self.samples[index].loader(batches, sizes.get(index)) for index, batches in planned.items()}
        counts = list(map(metric_state.updates, self._filled))
        with ExitStack() as undo:
            undo.callback(self._state.restore)
            undo.enter_context(without_other_ranks())
            if seed > 0:
                self._state.reseed(seed)
            if seed > 1:
                undo.enter_context(FreshNoise(seed, device))
            result = self._evaluate(loaders, seed, keys or {}, 1, self._count_batch)
            self.leftovers.note()
            used = [m for m, count in zip(self._filled, counts, strict=True) if metric_state.updates(m) != count]
        self.seconds = max(self.seconds, time.process_time() - started)
        self._filled = []
        if stale := [metric for metric in used if not metric_state.keeps_extremes(metric)]:
            self._to_empty += stale  # their old data is not of these samples
            return self.run(label, plan, seed, keys, as_given)
        if result.error is None and not all(
            b.was_read and len(result.entries[i]) == len(b) for i, b in planned.items()
        ):
            result.error = CannotRun("the dataloader or the step forms the batches in its own way")
        return result

    def run_as_rank(self, shares: Mapping[int, list[object]], keys: Overrides, ranks: int, rank: int) -> Measurement:
        """In a forked process, which need not put anything back."""
        loaders = {}
        for index, indices in shares.items():
            samples = self.samples[index]
            sampler = self._trials.share(indices, rank, ranks)
            loaders[index] = samples.loader(BatchSampler(sampler, samples.batch_size, drop_last=False))  # type: ignore[arg-type]
        return self._evaluate(loaders, 0, keys, ranks, lambda batch: {})

    def show(self, label: str) -> None:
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
    ) -> Measurement:
        result, own = Measurement(), self.overrides
        merged = {pattern: {**own.get(pattern, {}), **arguments} for pattern, arguments in keys.items()}
        options = replace(self._options, keys={**{p: a for p, a in own.items() if p not in keys}, **merged})
        listener = partial(Recorder, into=result, measure=measure)
        hook = register_module_forward_hook(partial(_note_dtype, result.dtypes))  # autocast shows nowhere else
        try:
            given = [loaders.get(i) or self._glimpse(i) for i in range(len(self._trials.loaders))]
            with torch.inference_mode(self._inference_mode):
                for metric in self._to_empty:
                    metric.reset()
            seed_all(seed, self.subject.device)
            result.findings = self._trials.run(given, options, listener, self._inference_mode, ranks)
        except Exception as error:
            result.error = error
        finally:
            hook.remove()
        return result

    def _glimpse(self, index: int) -> "_Glimpse":
        if index not in self._glimpses:
            self._glimpses[index] = _Glimpse(list(itertools.islice(self._trials.loaders[index], _GLIMPSE)))
        return self._glimpses[index]


class _Glimpse:
    """Lightning would take a list for several dataloaders."""

    def __init__(self, batches: Sequence[object]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[object]:
        return iter(copy.deepcopy(self._batches))  # a step may change its batch

    def __len__(self) -> int:
        return len(self._batches)


def _note_dtype(dtypes: set[torch.dtype], module: object, inputs: object, output: object) -> None:
    if isinstance(output, Tensor):
        dtypes.add(output.dtype)
