"""Compares each key's value in the user's batches, and in uneven ones, with that of all the samples as one batch."""

import glob
import math
from collections.abc import Container, Iterable
from dataclasses import replace

from torchmetrics import MeanMetric

from lightning_logfix._audit import names
from lightning_logfix._audit.fixes.call_edits import CallEdits
from lightning_logfix._audit.rule import certain_finding
from lightning_logfix._audit.rules import RULES
from lightning_logfix._audit.rules.verify_rule_docs import BatchDependentValue
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types.edits import Fix, SetArgument
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._user_code.editing import with_fix
from lightning_logfix._verify.checks import cause_messages
from lightning_logfix._verify.checks.argument_search import Remedy, find_remedy
from lightning_logfix._verify.checks.cause_messages import Cause
from lightning_logfix._verify.checks.fix_trials import first_that_work
from lightning_logfix._verify.checks.probes import Probes
from lightning_logfix._verify.checks.rounding_tolerance import NEGLIGIBLE, Rounding, gap
from lightning_logfix._verify.data.batch_size_candidates import is_padded
from lightning_logfix._verify.data.batching import as_one, flat, uneven
from lightning_logfix._verify.result import Judgement, shown
from lightning_logfix._verify.trials.largest_batch import LargestBatch, describe
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import TrialRunner

_NOISE_RANGE = 0.01  # a larger relative error is not taken for rounding


class BatchCheck:
    """Judges whether each key's value depends on the batching, and looks for the cause and a fix.

    Each run serves all keys. Three are always made, and a few more if a value moves.
    """

    def __init__(self, runner: TrialRunner, largest: LargestBatch) -> None:
        users = largest.users
        self._runner, self._plan, self._one, self._users = runner, largest.plan, largest.one, users
        self._uneven_plan = {index: uneven(batches) for index, batches in largest.plan.items()}
        self._uneven = runner.run("uneven batches", self._uneven_plan)
        self._control = runner.run("your batches with another seed", largest.plan, seed=1, as_given=True)
        self._runs = [users] if self._uneven.error else [users, self._uneven]
        self._repeats = [(users, self._control)]
        self._audits = [finding for run in self._runs for finding in run.findings]
        self._candidates: dict[Key, list[Fix]] = {}  # the fixes of unstable keys that have yet to be run
        self._over_epoch: set[Fix] = set()  # those of them that log `over_epoch`
        self._mended: list[Measurement] = []  # with the overrides that were found
        self.rounding = Rounding(
            largest.one, [*largest.smaller, *self._runs], self._repeats[0], runner.subject.precision
        )
        self.probes = Probes(runner, largest.plan, largest.one, self.rounding)
        self.fixes = CallEdits(
            list(users.keys.values()), runner.subject.is_mended, runner.subject.module, runner.overrides
        )

    def judge(self, only: Container[str] | None = None) -> dict[str, Judgement]:
        """Judge all keys, or those with these ids."""
        keys = {i: key for i, key in {**self._users.keys, **self._one.keys}.items() if only is None or i in only}
        settled = {key_id: self._at_first_sight(key) for key_id, key in keys.items()}
        moving = [keys[key_id] for key_id, judgement in settled.items() if judgement is None]
        judged = {key_id: judgement for key_id, judgement in settled.items() if judgement is not None}
        if moving:
            remedies, overridden = self._try_remedies(moving, judged)
            judged |= {key.id: self._of_moving(key, remedies.get(key.id), key.name in overridden) for key in moving}
            judged |= self._with_fixes(judged)
            judged |= {key.id: self._unless_split_wrongly(judged[key.id]) for key in moving}
        return {key_id: judged[key_id]._replace(is_whole=self._is_whole(key)) for key_id, key in keys.items()}

    def sure_findings(self) -> list[Finding]:
        """Return the audit's certain findings on mistakes that are the same in any batches."""
        return [f for f in self._users.findings if RULES[f.rule].varies_with in (None, "evaluations") and f.certain]

    def _at_first_sight(self, key: Key) -> Judgement | None:
        logged, correct = self._users.values.get(key.id), self._one.values.get(key.id)
        if key.loader in self._runner.obstacles:
            return Judgement(key, "unchecked", self._runner.obstacles[key.loader])
        if logged is None or correct is None or not all(key.id in run.values for run in self._runs):
            reason = "it is not logged in every batching" if key.on_epoch else "it has no epoch value"
            return Judgement(key, "unchecked", reason, logged)
        if not math.isfinite(correct):
            return Judgement(key, "unchecked", f"as one batch it is {correct}", logged)
        if key.id not in self._control.values or self.rounding.differ(key.id, self._control.values[key.id], logged):
            return self._random(key)
        return None if self._error(key, self._runs) > self.rounding.finest(key.id, correct) else self._stable(key)

    def _stable(self, key: Key, note: str = "", is_certain: bool = True) -> Judgement:
        logged = self._users.values[key.id]
        if key.loader is None and self._runner.obstacles:  # it may cover that dataloader too
            return Judgement(key, "unchecked", next(iter(self._runner.obstacles.values())))
        if self._uneven.error:
            return Judgement(key, "unchecked", f"uneven batches fail: {describe(self._uneven.error)}", logged)
        # A score that is the same in every batch, as that of an untrained model may be, shows nothing.
        values = {call.value for run in self._runs for call in run.calls.get(key.id, ())}
        is_constant = len(values) == 1 or (not values and key.metric is None and logged in (0, 1))
        settles = is_certain and not is_constant
        return Judgement(
            key, "stable", note, logged, self._one.values[key.id], is_constant=is_constant, settles=settles
        )

    def _random(self, key: Key) -> Judgement:
        return Judgement(key, "random", "it moves from run to run", self._users.values[key.id])

    def _error(self, key: Key, runs: Iterable[Measurement]) -> float:
        return max(gap(run.values.get(key.id, math.nan), self._one.values[key.id]) for run in runs)

    def _try_remedies(self, moving: list[Key], judged: dict[str, Judgement]) -> tuple[dict[str, Remedy], set[str]]:
        """Find a remedy for each moving key, and run the batches again with the new `reduce_fx`.

        Returns the remedies that work, and the names that were overridden. The runs serve as further controls too.
        """
        runner, correct = self._runner, self._one.values
        allowed = {key_id: self.rounding.allowed(key_id, value) for key_id, value in correct.items()}
        found = {k.id: find_remedy(k, self._runs, correct[k.id], self.rounding, runner.skips_nonfinite) for k in moving}
        remedies = {key_id: remedy for key_id, remedy in found.items() if remedy is not None}
        by_name = {k.name: r.reduce_fx for k in moving if (r := remedies.get(k.id)) and r.batch_size is None}
        overrides = {glob.escape(name): {"reduce_fx": reduce_fx} for name, reduce_fx in by_name.items()}
        again = [runner.run("your batches again", self._plan, 2, overrides, as_given=True)]
        if not self._uneven.error:
            again.append(runner.run("uneven batches again", self._uneven_plan, 3, overrides))
        self._repeats += zip(self._runs, again, strict=True)
        self._mended = again if overrides else []
        # An override goes by name, so it must suit each dataloader's key.
        checked = [*moving, *(judgement.key for judgement in judged.values() if judgement.verdict == "stable")]
        failed = {key.name for key in checked if key.name in by_name and self._error(key, again) > allowed[key.id]}
        for key in moving:
            if key.name in by_name.keys() - failed:
                remedies[key.id] = Remedy(by_name[key.name])
            elif key.id in remedies and remedies[key.id].batch_size is None:
                del remedies[key.id]
        return remedies, set(by_name)

    def _of_moving(self, key: Key, remedy: Remedy | None, was_overridden: bool) -> Judgement:
        logged, correct, error = self._users.values[key.id], self._one.values[key.id], self._error(key, self._runs)
        allowed = self.rounding.allowed(key.id, correct)
        if error <= allowed and remedy is None:
            return self._stable(key, "within the rounding of this precision and device", is_certain=False)
        # A best-so-far is made from another key, and moves when that one is overridden.
        follows = (
            bool(self._mended) and not (key.per_batch or was_overridden) and self._error(key, self._mended) <= allowed
        )
        if self._moves_by_chance(key, was_overridden or follows, error):
            return self._random(key)
        if follows or self._is_best_of_another(key):
            return Judgement(key, "unstable", "is made from another unstable key", logged, correct)
        if gap(logged, correct) <= allowed < error and self.probes.follows_the_order(key, self._uneven.values[key.id]):
            if not self._is_whole(key):  # its samples may have met the labels of others
                return Judgement(key, "unchecked", "it relies on the order of all the samples")
            return self._stable(key, "it relies on the order of the samples")
        if key.reduction == "last":
            return Judgement(key, "unchecked", "it is meant to be the last batch's value", logged)
        if self._describes_the_batches(key, also_by_size=remedy is None):
            return Judgement(key, "unchecked", "it is the size or the number of the batches", logged)
        if self.probes.reads_one_sample(key):
            return Judgement(key, "unchecked", "the step reads only one sample of a batch", logged)
        audits = cause_messages.matching_finding(key, self._audits, "batches")
        if error < NEGLIGIBLE and remedy is None and (audits is None or not audits.certain):
            return self._stable(key)
        if remedy is None and error < _NOISE_RANGE * abs(correct) and error < 5 * self.probes.noise(key):
            return self._stable(key, "within the rounding of this precision and device", is_certain=False)
        if (remedy is None or remedy.reduce_fx == "sum") and (right := self.probes.with_true_batch_size(key)):
            return self._of_fixed_size(key, right)
        if reason := self._no_mistake(key, remedy, error):
            return Judgement(key, "unchecked", reason, logged)
        return self._unstable(key, remedy, audits)

    def _of_fixed_size(self, key: Key, right: float) -> Judgement:
        logged = self._users.values[key.id]
        if not self.rounding.differ(key.id, logged, right):
            return Judgement(key, "stable", "as long as no batch is short: it divides by a fixed size", logged, right)
        cause = cause_messages.of_fixed_size(key, self.fixes)
        message = f"{key.tag!r} is {shown(logged)} in your batches, and {shown(right)} as one batch. {cause.account}"
        message = f"{message} {self.subset_note(key)}".rstrip()
        finding = certain_finding(BatchDependentValue.name, key.tag, message, cause.fix, key.location, logged, right)
        return Judgement(key, "unstable", cause.reason, logged, right, finding)

    def _no_mistake(self, key: Key, remedy: Remedy | None, error: float) -> str | None:
        """Return why the value may move although the logging is right. A reduction that fits rules most of that out."""
        runner, mixes = self._runner, self.rounding.layers.mixes_samples
        if remedy is None and mixes and any(runner.samples[index].is_split for index in self.probes.loaders(key)):
            return "its ready-made batches cannot be split without changing the model's outputs"
        if (remedy is None or key.reduction != "mean") and self._has_one_value_a_unit(key):
            return "each batch is one sample or one group, whose own score may be meant"
        if self.probes.follows_the_position(key, error):
            return "it changes from step to step on the same batch, as a count or a schedule does"
        if not runner.subject.training:
            return None
        if key.name in runner.step_only and (remedy is None or not REDUCTIONS[remedy.reduce_fx].weighted):
            return "a step value may describe its own batches"
        if remedy is not None:
            return None
        if mixes or self.probes.changes_with_duplicates(key):
            return "training makes it depend on its batch, as batch statistics or a contrastive loss do"
        return "the step changes the model's weights or buffers" if self._users.changes_weights else None

    def _unless_split_wrongly(self, judgement: Judgement) -> Judgement:
        """Leave an unstable key unchecked if the guess of its ready-made batches' samples may be the cause.

        The guess is borne out if a fix makes the value stable, and the key's weights add up as counts of samples do.
        """
        key = judgement.key
        is_guess = any(self._runner.samples[index].split_is_guess for index in self.probes.loaders(key))
        weights = [sum(call.weight for call in run.calls.get(key.id, ())) for run in (self._one, *self._runs)]
        adds_up = key.reduction != "mean" or all(math.isclose(weight, weights[0]) for weight in weights)
        if judgement.verdict != "unstable" or not is_guess or (judgement.has_working_fix and adds_up):
            return judgement
        reason = "it moves when its ready-made batches are split, but their first dimension may not be the samples'"
        return Judgement(key, "unchecked", reason, judgement.replayed)

    def _has_one_value_a_unit(self, key: Key) -> bool:
        """Tell whether each batch is one sample or one group, whose own score may be meant.

        Examples are a Dice score for each image, and a ranking score for each query of a batch sampler.
        """
        own = [self._runner.samples[index] for index in self.probes.loaders(key)]
        weights = {call.weight for call in self._users.calls.get(key.id, ())}
        is_by_group = weights == {1} and not any(samples.is_plain or samples.is_split for samples in own)
        return is_by_group or all(samples.largest_batch == 1 for samples in own)

    def _unstable(self, key: Key, remedy: Remedy | None, audits: Finding | None) -> Judgement:
        logged, correct = self._users.values[key.id], self._one.values[key.id]
        rule = cause_messages.rule_for(key, remedy, self._audits)
        cause = cause_messages.of_remedy(key, remedy, self.fixes) if remedy else self._other_cause(key, rule)
        candidates = [Fix(audits.edits)] if audits and audits.edits else []  # the audit has seen the cause
        if remedy is None and not cause.is_arbitrary:
            candidates += (offered := self.fixes.over_epoch_candidates(key))
            self._over_epoch.update(offered)
        elif remedy is not None and remedy.batch_size is not None:
            candidates += self.fixes.batch_size_candidates(key, remedy.batch_size, **remedy.new_constants(key))
        self._candidates |= {key: candidates} if candidates else {}
        values = [
            f"{shown(logged)} in your batches",
            *(f"{shown(r.values[key.id])} in uneven ones" for r in self._runs[1:]),
        ]
        message = f"{key.tag!r} depends on the batching: it is {', '.join(values)}, and {shown(correct)} as one batch."
        message = " ".join(filter(None, (message, cause.account, self.subset_note(key))))
        finding = certain_finding(rule, key.tag, message, cause.fix, key.location, logged, correct)
        override: dict[str, object] | None = None
        if remedy is not None and remedy.batch_size is None:
            override = {"reduce_fx": remedy.reduce_fx}
        judgement = Judgement(key, "unstable", cause.reason, logged, correct, finding, override, remedy is not None)
        return judgement._replace(is_arbitrary=remedy is None and (cause.is_arbitrary or self._may_count_padding(key)))

    def _may_count_padding(self, key: Key) -> bool:
        """Tell whether the key's batches are padded to different widths.

        One batch has the most padding, and a score may count it even if the model's outputs are the same.
        """
        runs = list(zip((self._plan, self._uneven_plan), self._runs, strict=False))
        return any(
            is_padded([pair for plan, run in runs for pair in zip(map(len, plan[i]), run.by_loader[i], strict=True)])
            for i in self.probes.loaders(key)
        )

    def _is_best_of_another(self, key: Key) -> bool:
        """Tell whether the key is a best-so-far: in each run it has another key's value, or one old best."""
        if key.per_batch or not names.has(key.name, names.BEST):
            return False
        runs = [self._one.values, *(run.values for run in self._runs)]
        others = [other for other in self._users.keys.values() if not names.has(other.name, names.BEST)]
        misses = (
            {run[key.id] for run in runs if self.rounding.differ(key.id, run.get(other.id, math.nan), run[key.id])}
            for other in others
        )
        return any(len(old) < 2 and len(old) < len({run[key.id] for run in runs}) for old in misses)

    def _describes_the_batches(self, key: Key, also_by_size: bool) -> bool:
        plans = ({i: as_one(batches) for i, batches in self._plan.items()}, self._plan, self._uneven_plan)
        values = [run.values[key.id] for run in (self._one, *self._runs)]
        batchings = [[plan[index] for plan in plans[: len(values)]] for index in self.probes.loaders(key)]
        sizes = ([max(map(len, batches)) for batches in own] for own in batchings if also_by_size)
        logged = [call.value for run in self._runs[1:] for call in run.calls.get(key.id, ())]
        if names.has(key.name, names.BATCH_SIZE) and any(logged == list(map(len, own[-1])) for own in batchings):
            return True
        return values in (*(list(map(len, own)) for own in batchings), *sizes)

    def _moves_by_chance(self, key: Key, was_overridden: bool, error: float) -> bool:
        """Tell whether the value moves between repeats of the same batches.

        An accuracy or a time can come out the same twice, but hardly in each batch and each repeat.
        """
        noise = 0.0
        for first, second in self._repeats:
            if key.id not in second.values:
                continue
            calls = zip(first.calls.get(key.id, ()), second.calls.get(key.id, ()), strict=False)
            if any(self.rounding.differ(key.id, float(a.value), float(b.value)) for a, b in calls):
                return True
            if second is self._control or not was_overridden:
                noise = max(noise, gap(first.values[key.id], second.values[key.id]))
        correct = self._one.values[key.id]
        return (
            noise > self.rounding.allowed(key.id, correct) or error < self.rounding.finest(key.id, correct) + 10 * noise
        )

    def _other_cause(self, key: Key, rule: str) -> Cause:
        is_batch_mean = key.per_batch and key.metric is None and key.reduction == "mean"
        if is_batch_mean and self.probes.changes_with_duplicates(key):
            return cause_messages.of_own_batch(key, rule)
        if self.rounding.layers.mixes_samples:
            return cause_messages.of_mixing(key, self.fixes)
        is_mean = isinstance(modules(self._runner.subject.module).get(key.metric or "?"), MeanMetric)
        return (cause_messages.of_mean_metric if is_mean else cause_messages.of_unknown)(key, self.fixes)

    def _with_fixes(self, judged: dict[str, Judgement]) -> dict[str, Judgement]:
        """Run the fixes that are code. Returns the new judgements of the keys that one of them mends."""

        def agrees(key: Key, run: Measurement) -> bool:
            return not self.rounding.differ(key.id, run.values.get(key.id, math.nan), self._one.values[key.id])

        def is_right(key: Key, run: Measurement) -> bool:
            others = (judged[other.id] for other in self.fixes.siblings(key) if other.id in judged)
            return agrees(key, run) and all(agrees(j.key, run) for j in others if j.verdict == "stable")

        # Batches in which the value was right anyway would pass any fix.
        as_given = bool(self._uneven.error) or not any(agrees(key, self._users) for key in self._candidates)
        plan, found = self._plan if as_given else self._uneven_plan, {}
        for key, fix in first_that_work(self._runner, plan, as_given, self._candidates, is_right).items():
            judgement, given = judged[key.id], {edit.parameter for edit in fix.edits if isinstance(edit, SetArgument)}
            assert judgement.finding is not None
            reason = "stable with over_epoch" if fix in self._over_epoch else "stable with the fix below"
            names_a_size = judgement.has_working_fix and judgement.override is None  # its remedy is a `batch_size`
            reason = judgement.reason if names_a_size and "batch_size" in given else reason
            message = judgement.finding.message.replace(
                f" It is {judgement.reason}." * (reason != judgement.reason), ""
            )
            found[key.id] = judgement._replace(
                reason=reason,
                override=None,
                finding=with_fix(replace(judgement.finding, message=message), fix),
                has_working_fix=True,
                is_arbitrary=False,
            )
        return found

    def _counts(self, key: Key) -> tuple[int, int]:
        loaders = self.probes.loaders(key)
        return sum(len(flat(self._plan[i])) for i in loaders), sum(self._runner.samples[i].total for i in loaders)

    def _is_whole(self, key: Key) -> bool:
        has_more = any(self._runner.samples[index].has_more for index in self.probes.loaders(key))
        return len(set(self._counts(key))) == 1 and not has_more

    def subset_note(self, key: Key) -> str:
        """Return a sentence on how many samples were used, or "" if all were."""
        used, total = self._counts(key)
        of_all = f" of {total:,}" * (used < total)
        return "" if self._is_whole(key) else f"The values are of a subset: {used:,}{of_all} samples."
