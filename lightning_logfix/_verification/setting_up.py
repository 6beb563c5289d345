"""Readies the module, its callbacks and its data for `verify`'s runs, and puts them back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from lightning_logfix._lightning import trial_callbacks
from lightning_logfix._lightning.trial_subject import Subject
from lightning_logfix._lightning.trials import Trials
from lightning_logfix._model.options import Options
from lightning_logfix._verification import memory
from lightning_logfix._verification.bench import Bench
from lightning_logfix._verification.result import CannotRun
from lightning_logfix._verification.side_effects import Outside, harmless
from lightning_logfix._verification.snapshot import Snapshot, weights_of
from lightning_logfix._verification.surroundings import undisturbed, without_other_ranks

QUIET_SECONDS = 3.0
_PROGRESS = "{desc} ({n} batches in {elapsed})"


@contextmanager
def bench_for(subject: Subject, options: Options, most_samples: int) -> Iterator[Bench]:
    """Afterwards the module, its data, the callbacks and the process are as they were."""
    if subject.is_sharded:
        raise CannotRun("a sharded model cannot run in one process")
    with ExitStack() as undo:
        undo.enter_context(undisturbed(subject.device))
        folder = Path(undo.enter_context(TemporaryDirectory(prefix="logfix-", ignore_cleanup_errors=True)))
        trials = Trials(subject, folder)
        roots = [subject.module, *trials.training_state()]
        undo.callback((before := _snapshot(roots, [subject.datamodule], trials)).restore)
        if candidates := trial_callbacks.candidates(subject):
            roots += [callback for callback, _ in candidates]
            undo.callback((before := _snapshot(roots, [], trials, before)).restore)
        for callback, _ in candidates:
            trials.prepare(callback)
        with without_other_ranks():
            undo.enter_context(trials.set_up())
        _move(subject)
        undo.callback((ready := _snapshot(roots, [subject.datamodule, *trials.loaders], trials, before)).restore)
        trials.callbacks = [
            c for c, is_sure in candidates if is_sure or _swaps_weights(c, subject, trials, ready, folder)
        ]
        progress = tqdm(desc="LogFix verify", bar_format=_PROGRESS, delay=QUIET_SECONDS, mininterval=1, leave=False)
        bench = Bench(subject, trials, ready, options, folder, undo.enter_context(progress))
        bench.find_samples(most_samples)
        yield bench


def _move(subject: Subject) -> None:
    """Once for all runs, and only if it has to."""
    devices = {subject.module.device.type, *(weight.device.type for weight in weights_of(subject.module))}
    if devices != {subject.device.type} and (subject.device.type == "cpu" or devices == {"cpu"}):
        if subject.is_in_a_run:
            raise CannotRun("several ranks run on the CPU, and the module must not move during its run")
        subject.module.to(subject.device)


def _swaps_weights(callback: object, subject: Subject, trials: Trials, state: Snapshot, folder: Path) -> bool:
    """Its hooks at an evaluation's start give the module other weights."""
    known = list(map(id, weights_of(subject.module)))
    try:
        with suppress(Exception, Outside), without_other_ranks(), harmless(folder, [subject.module, callback]):
            trials.call(trial_callbacks.start_hooks(subject), [callback], of_module=False)
        weights = weights_of(subject.module)
        return list(map(id, weights)) != known or state.has_changed(weights)
    finally:
        state.restore()


def _snapshot(roots: list[object], data: list[object], trials: Trials, earlier: Snapshot | None = None) -> Snapshot:
    snapshot = Snapshot(roots, data, trials.foreign)
    if earlier is None and snapshot.size > memory.available() // 2:
        raise CannotRun(f"there is no memory for a copy of the module's {snapshot.size / 2**30:.1f} GiB")
    snapshot.copy_values(earlier)
    return snapshot
