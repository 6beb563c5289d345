"""Readies the module, its callbacks and its data for `verify`'s runs, and puts them back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from lightning_logfix._types.options import Options
from lightning_logfix._verify.isolation.process_state import undisturbed, without_other_ranks
from lightning_logfix._verify.isolation.snapshot import Snapshot, weights_of
from lightning_logfix._verify.result import CannotRun
from lightning_logfix._verify.subject import Subject
from lightning_logfix._verify.trials import callback_choice, memory
from lightning_logfix._verify.trials.callback_probes import swaps_weights, that_log
from lightning_logfix._verify.trials.runner import TrialRunner
from lightning_logfix._verify.trials.trainer_setup_and_run import TrialTrainers

QUIET_SECONDS = 3.0
_PROGRESS = "{desc} ({n} batches in {elapsed})"


@contextmanager
def runner_for(subject: Subject, options: Options, most_samples: int) -> Iterator[TrialRunner]:
    """Yield a runner for the subject, and then put the module, its data, the callbacks and the process back."""
    if subject.is_sharded:
        raise CannotRun("a sharded model cannot run in one process")
    with ExitStack() as undo:
        undo.enter_context(undisturbed(subject.device))
        folder = Path(undo.enter_context(TemporaryDirectory(prefix="logfix-", ignore_cleanup_errors=True)))
        trainers = TrialTrainers(subject, folder)
        roots = [subject.module, *trainers.training_state()]
        undo.callback((before := _snapshot(roots, [subject.datamodule], trainers)).restore)
        if candidates := callback_choice.candidates(subject, trainers.configured_callbacks()):
            roots += [candidate.callback for candidate in candidates]
            undo.callback((before := _snapshot(roots, [], trainers, before)).restore)
        for candidate in candidates:
            trainers.prepare(candidate.callback)
        with without_other_ranks():
            undo.enter_context(trainers.set_up())
        _move(subject)
        undo.callback((ready := _snapshot(roots, [subject.datamodule, *trainers.loaders], trainers, before)).restore)
        progress = tqdm(desc="LogFix verify", bar_format=_PROGRESS, delay=QUIET_SECONDS, mininterval=1, leave=False)
        new_runner = partial(TrialRunner, subject, trainers, ready, options, folder, undo.enter_context(progress))
        chosen = [
            c
            for c in candidates
            if c.is_sure or (c.may_swap and swaps_weights(c.callback, subject, trainers, ready, folder))
        ]
        if open_ones := [c for c in candidates if c.may_log and c not in chosen]:
            chosen += that_log(open_ones, chosen, trainers, new_runner())
        trainers.callbacks = [candidate.callback for candidate in candidates if candidate in chosen]
        runner = new_runner()
        runner.find_samples(most_samples)
        yield runner


def _move(subject: Subject) -> None:
    """Move the module to the subject's device: once for all runs, and only if it has to."""
    devices = {subject.module.device.type, *(weight.device.type for weight in weights_of(subject.module))}
    if devices != {subject.device.type} and (subject.device.type == "cpu" or devices == {"cpu"}):
        if subject.is_in_a_run:
            raise CannotRun("several ranks run on the CPU, and the module must not move during its run")
        subject.module.to(subject.device)


def _snapshot(
    roots: list[object], data: list[object], trainers: TrialTrainers, earlier: Snapshot | None = None
) -> Snapshot:
    snapshot = Snapshot(roots, data, trainers.foreign)
    if earlier is None and snapshot.size > memory.available() // 2:
        raise CannotRun(f"there is no memory for a copy of the module's {snapshot.size / 2**30:.1f} GiB")
    snapshot.copy_values(earlier)
    return snapshot
