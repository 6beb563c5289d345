"""Finds the values that include earlier evaluations, as when a Metric is never reset or a list never cleared."""

import math

from lightning_logfix._audit.report.text import some
from lightning_logfix._audit.rule import certain_finding
from lightning_logfix._audit.rules.verify_rule_docs import CarriedOverValue
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import Key
from lightning_logfix._verify.checks.rounding_tolerance import Rounding
from lightning_logfix._verify.data.batching import some_of
from lightning_logfix._verify.result import Judgement, Outcome, shown
from lightning_logfix._verify.trials.largest_batch import LargestBatch
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import TrialRunner

_INCLUDES = "it includes earlier evaluations"


class CarryOverCheck:
    """Evaluates a part of the samples and then all, to see whether the first changes the second's values.

    With the same samples twice, a mean would not show it.
    """

    def __init__(self, runner: TrialRunner, largest: LargestBatch, rounding: Rounding) -> None:
        self._runner, self._plan, self._alone, self._rounding = runner, largest.plan, largest.users, rounding
        self._part = {index: some_of(batches) for index, batches in largest.plan.items()}

    def judge(self, outcome: Outcome) -> None:
        """Run the evaluations, and mark in `outcome` the keys that include an earlier one."""
        runner, judged = self._runner, outcome.judged
        measured = [j.key for j in judged.values() if j.verdict in ("stable", "unstable") and not j.is_noisy]
        for key in measured:  # such as the best of a list of scores
            is_stable = judged[key.id].verdict == "stable" and key.metric is None
            if is_stable and self._differ(key, runner.with_leftovers, self._alone):
                judged[key.id] = judged[key.id]._replace(reason="without what earlier evaluations left", as_one=None)
        first, second = runner.run_twice("two evaluations in a row", self._part, self._plan, trains=False)
        # A best-so-far has one of the two values. A count of the evaluations does not depend on the samples.
        pairs = (second, self._alone), (second, first), (first, self._alone)
        moved = [key for key in measured if all(self._differ(key, *pair) for pair in pairs)]
        if not moved:
            return
        both = {index: self._part[index] + batches for index, batches in self._plan.items()}
        as_one_evaluation = runner.run("both evaluations as one", both, as_given=True)
        is_sure = runner.subject.stage == "validate" and not (second.was_cut_short or runner.lacks_a_callback)
        if is_sure and runner.has_training_epoch_hooks:  # they may do the resetting
            second = runner.run_twice("a training epoch's hooks between two", self._part, self._plan, trains=True)[1]
            is_sure = second.error is None and not second.was_cut_short
        for key in moved:
            if key.id in second.values and not self._differ(key, second, self._alone):
                continue
            if key.id in second.values and self._differ(key, second, as_one_evaluation):
                self._leave_unchecked(outcome, key, f"{_INCLUDES} in its own way")
            elif is_sure or self._was_logged_wrongly(judged[key.id]):
                self._report(outcome, key, as_one_evaluation)
            elif runner.subject.stage == "validate":
                self._leave_unchecked(outcome, key, f"{_INCLUDES}, unless another hook resets it")
            elif judged[key.id].verdict == "stable":
                judged[key.id] = judged[key.id]._replace(reason="a second test would include this one")

    def _differ(self, key: Key, one: Measurement | None, other: Measurement) -> bool:
        values = [run.values.get(key.id) if run else None for run in (one, other)]
        return values[0] is not None and values[1] is not None and self._rounding.differ(key.id, *values)  # type: ignore[arg-type]

    def _was_logged_wrongly(self, judgement: Judgement) -> bool:
        subject, key = self._runner.subject, judgement.key
        logged, alone = subject.logged.get(key.id, math.nan), self._alone.values[key.id]
        is_comparable = judgement.is_whole and subject.has_same_weights and subject.ranks == 1 and logged == logged
        return is_comparable and self._rounding.differ(key.id, logged, alone)

    @staticmethod
    def _leave_unchecked(outcome: Outcome, key: Key, reason: str) -> None:
        if (judgement := outcome.judged[key.id]).verdict == "stable":
            outcome.judged[key.id] = judgement._replace(verdict="unchecked", reason=reason, as_one=None)

    def _report(self, outcome: Outcome, key: Key, both: Measurement) -> None:
        held = some([f"`{name}`" for name in self._runner.leftovers.names()]) or "what the hooks keep"
        message = (
            f"{key.tag!r} includes earlier evaluations: it is {shown(self._alone.values[key.id])} by itself, and"
            f" {shown(both.values.get(key.id))} after an evaluation of other samples. {held} outlasted that one."
        )
        fix = Fix(advice=f"Reset or clear {held} at the end of `on_{self._runner.subject.word}_epoch_end`.")
        correct = self._one_batch(outcome.judged[key.id])
        finding = certain_finding(CarriedOverValue.name, key.tag, message, fix, key.location, None, correct)
        outcome.add_mistake(key, _INCLUDES, finding)
        outcome.judged[key.id] = outcome.judged[key.id]._replace(as_one=correct, is_carried=True)

    def _one_batch(self, judgement: Judgement) -> float | None:
        return self._alone.values[judgement.key.id] if judgement.verdict == "stable" else judgement.as_one
