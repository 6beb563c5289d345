"""Runs the candidate callbacks briefly, to see which of them log or swap the weights."""

from contextlib import suppress
from pathlib import Path

from lightning_logfix._verify.isolation.process_state import without_other_ranks
from lightning_logfix._verify.isolation.side_effects import ExternalCallBlocked, writes_redirected
from lightning_logfix._verify.isolation.snapshot import Snapshot, weights_of
from lightning_logfix._verify.subject import Subject
from lightning_logfix._verify.trials import callback_choice
from lightning_logfix._verify.trials.callback_choice import Candidate
from lightning_logfix._verify.trials.runner import TrialRunner
from lightning_logfix._verify.trials.trainer_setup_and_run import TrialTrainers


def that_log(
    candidates: list[Candidate], chosen: list[Candidate], trainers: TrialTrainers, runner: TrialRunner
) -> list[Candidate]:
    """Return the callbacks that log, by trying each on the first batches.

    None is tried if the keys of the user's run are all there without them.

    One that fails there may only lack samples, so it takes part.
    """

    def glance(*others: Candidate) -> tuple[set[str], set[str], bool]:
        trainers.callbacks = [candidate.callback for candidate in (*chosen, *others)]
        run = runner.run_first_batches()
        return set(run.keys), {key.name for key in run.keys.values()}, run.error is None

    ids, names, has_ended = glance()
    if (in_stock := runner.subject.names_in_stock) and in_stock <= names:
        return []
    return [candidate for candidate in candidates if glance(candidate)[::2] != (ids, has_ended)]


def swaps_weights(callback: object, subject: Subject, trainers: TrialTrainers, state: Snapshot, folder: Path) -> bool:
    """Tell whether a callback's hooks at an evaluation's start give the module other weights."""
    known = list(map(id, weights_of(subject.module)))
    try:
        with (
            suppress(Exception, ExternalCallBlocked),
            without_other_ranks(),
            writes_redirected(folder, [subject.module, callback]),
        ):
            trainers.call(callback_choice.start_hooks(subject), [callback], of_module=False)
        weights = weights_of(subject.module)
        return list(map(id, weights)) != known or state.has_changed(weights)
    finally:
        state.restore()
