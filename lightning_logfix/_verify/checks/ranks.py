"""Compares what several ranks log with what one process does."""

import gc
import glob
import math
import multiprocessing
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from lightning_logfix._audit.rule import certain_finding
from lightning_logfix._audit.rules.ranks import PaddedSamples
from lightning_logfix._audit.rules.verify_rule_docs import RankDependentValue, RankHang
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.errors_and_warnings import is_users
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._verify.checks import cause_messages
from lightning_logfix._verify.checks.argument_search import reduced, reductions_for
from lightning_logfix._verify.checks.batches import BatchCheck
from lightning_logfix._verify.checks.cause_messages import Cause
from lightning_logfix._verify.data.batching import flat
from lightning_logfix._verify.isolation.rank_processes import Cluster, Failure, run_on_ranks
from lightning_logfix._verify.result import Judgement, Outcome, shown
from lightning_logfix._verify.trials.largest_batch import LargestBatch, describe
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import Overrides, TrialRunner

PATIENCE = 20.0  # seconds in one collective, on top of what a slow model needs


class _Stopped(NamedTuple):
    """The error that a rank's hooks raised, as text. The exception itself may not pickle."""

    error: str
    location: Location | None
    has_started: bool


class RankCheck:
    """Evaluates on several forked ranks, to find the values that change there, and hangs.

    It takes the keys that are stable in one process, by themselves or through an override.
    """

    def __init__(
        self, runner: TrialRunner, largest: LargestBatch, batches: BatchCheck, outcome: Outcome, ranks: int
    ) -> None:
        self._runner, self._batches, self._outcome, self._ranks = runner, batches, outcome, ranks
        self._patience = PATIENCE + 10 * runner.seconds
        self._open = [
            j.key for j in outcome.judged.values() if j.verdict == "stable" or (j.override and not j.is_noisy)
        ]
        self._shares: dict[int, list[object]] = {}
        for index, drawn in largest.plan.items():
            indices, total = flat(drawn), runner.samples[index].total
            # In a subset, padding would weigh more than it does in the set.
            self._shares[index] = indices[: len(indices) - len(indices) % ranks * (ranks < len(indices) < total)]
            if len(indices) < total and total % ranks:
                outcome.notes.append(f"Not measured: the whole set is padded with {-total % ranks} repeated sample(s).")
            elif total % ranks and not runner.subject.is_mended:
                outcome.notes.append(f"Without LogFix, {-total % ranks} repeated sample(s) count twice in every key.")
        padded = {i: (indices * ranks)[: len(indices) + -len(indices) % ranks] for i, indices in self._shares.items()}
        is_all = all(len(self._shares[i]) == len(flat(drawn)) for i, drawn in largest.plan.items())
        self._right = largest.one if is_all else self._as_one(self._shares)
        self._with_padding = self._right if padded == self._shares else self._as_one(padded)

    def _as_one(self, samples: dict[int, list[object]]) -> Measurement:
        return self._runner.run("the ranks' samples as one batch", {i: [indices] for i, indices in samples.items()})

    def judge(self) -> None:
        """Run the ranks, and put what they show into the outcome."""
        overrides = self._outcome.overrides()
        results = self._run(overrides)
        runs = [result for result in results if isinstance(result, Measurement)]
        if len(runs) < self._ranks and not isinstance(self._run(overrides, ranks=1)[0], Measurement):
            self._leave_unchecked(self._open, "the evaluation does not run in a forked process")
            return
        if len(runs) < self._ranks:
            self._report_stop(results)
            return
        self._leave_unchecked([key for key in self._open if key.id not in self._right.values], "fewer samples fail")
        self._leave_unchecked([key for key in self._open if key.id not in runs[0].values], "rank 0 does not log it")
        wrong = [key for key in self._open if not self._agree(key, runs, self._right)]
        settings = [key for key in wrong if self._is_a_setting(key, runs[0])]
        self._leave_unchecked(settings, "it changes with the ranks, but does not come from the samples")
        wrong = [key for key in wrong if key not in settings]
        padded = [key for key in wrong if self._agree(key, runs, self._with_padding)]
        wrong = [key for key in wrong if key not in padded]
        working = self._try_arguments(wrong, runs[0], overrides)
        for key in wrong:
            self._report_value(key, runs, working.get(key.name))
        self._report_padding(padded, runs[0])
        for key in self._open:
            judgement = self._outcome.judged[key.id]
            if judgement.verdict == "stable" and (known := runs[0].keys[key.id]).pools and not known.sync_dist:
                self._outcome.judged[key.id] = judgement._replace(reason="without LogFix it needs sync_dist=True")

    def _is_a_setting(self, key: Key, run: Measurement) -> bool:
        """Tell whether the value does not come from the samples, like a learning rate scaled by the world size.

        A sum over the ranks is the user's own doing.
        """
        is_summed = key.reduction == "sum" and run.keys[key.id].sync_dist
        return not (key.metric or is_summed) and self._batches.probes.ignores_the_shares(key, self._ranks)

    def _run(self, overrides: Overrides, ranks: int | None = None) -> list[object]:
        ranks = ranks or self._ranks
        self._runner.show(f"{ranks} ranks")
        timeout = self._patience * (3 if ranks > 1 else 1)
        cluster = Cluster(ranks, Path(mkdtemp(dir=self._runner.folder)), self._patience, timeout)
        # A fork needs neither a module that pickles nor a script with a `__main__` guard.
        return run_on_ranks(partial(self._work, overrides, ranks), cluster, multiprocessing.get_context("fork"))

    def _work(self, overrides: Overrides, ranks: int, rank: int) -> Measurement | _Stopped:
        for pool in (thing for thing in gc.get_objects() if type(thing) is ThreadPoolExecutor):
            vars(pool).update(_threads=set(), _idle_semaphore=threading.Semaphore(0))  # a fork has none of its threads
        run = self._runner.run_as_rank(self._shares, overrides, ranks, rank)
        if run.error is None:
            return replace(run, calls={}, sizes=[])
        frames = [(frame, line) for frame, line in traceback.walk_tb(run.error.__traceback__) if is_users(frame)]
        place = Location(f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}") if frames else None
        return _Stopped(describe(run.error), place, bool(frames or run.sizes))

    def _agree(self, key: Key, runs: list[Measurement], reference: Measurement) -> bool:
        """Tell whether each rank that has the value agrees with the reference. A monitor runs on all of them."""
        values = [run.values[key.id] for run in runs[: 1 if key.rank_zero_only else None] if key.id in run.values]
        right = reference.values.get(key.id, math.nan)
        return bool(values) and not any(self._batches.rounding.differ(key.id, value, right) for value in values)

    def _try_arguments(self, wrong: list[Key], run: Measurement, known: Overrides) -> dict[str, dict[str, object]]:
        """Run the ranks again with `sync_dist` and a fitting `reduce_fx`. Return the arguments that worked, by name."""
        tried: dict[str, dict[str, object]] = {}
        for key in wrong:
            if (name := self._merging_reduction(run.keys[key.id], run)) is not None:
                tried[key.name] = {"sync_dist": True, **({} if name == key.reduction else {"reduce_fx": name})}
        if not tried:
            return {}
        results = self._run({**known, **{glob.escape(name): arguments for name, arguments in tried.items()}})
        runs = [result for result in results if isinstance(result, Measurement)]
        for key in self._open:
            if len(runs) < self._ranks or not any(self._agree(key, runs, r) for r in (self._right, self._with_padding)):
                tried.pop(key.name, None)
        return tried

    def _merging_reduction(self, key: Key, run: Measurement) -> str | None:
        """Return the reduction that merges the ranks' own values into the right one, or None."""
        right, shares = self._with_padding.values.get(key.id, math.nan), run.by_rank.get(key.id, [])
        if len(shares) < self._ranks or key.rank_zero_only:
            return None
        # A batch-level key's reduction is right for its batches, and must stay.
        others = [] if key.per_batch else [name for name in reductions_for(right) if name != "last"]
        merged = {name: reduced(name, shares, [1] * len(shares)) for name in (key.reduction, *others)}
        return next((name for name in merged if not self._batches.rounding.differ(key.id, merged[name], right)), None)

    def _report_value(self, key: Key, runs: list[Measurement], arguments: dict[str, object] | None) -> None:
        fixes, audits = self._batches.fixes, cause_messages.matching_finding(key, runs[0].findings, "ranks")
        audits = None if audits is None or audits.rule == PaddedSamples.name else audits
        own, logged, correct = runs[0].keys[key.id], runs[0].values[key.id], self._right.values[key.id]
        if own.metric is not None:
            account = "The Metric does not merge its state over the ranks."
            fix = fixes.in_words(key, "give each of the Metric's states a dist_reduce_fx, and leave sync_on_compute on")
        else:
            account = "It is a merge of the ranks' own results." if own.pools else "It is one rank's share."
            fix = fixes.in_words(key, "compute it from all ranks' samples, with `over_epoch` or a Metric object")
        cause = Cause(account.lower().removeprefix("it is ").rstrip("."), account, fix)
        if arguments is not None:
            mended = cause_messages.of_arguments(key, arguments, fixes)
            cause = Cause(f"{cause.reason}; {mended.reason}", f"{account} {mended.account}", mended.fix)
        values = [shown(run.values[key.id]) for run in runs if key.id in run.values]
        seen = values[0] if len(set(values)) == 1 else " and ".join(values)
        message = f"{key.tag!r} is {seen} on {self._ranks} ranks, and {shown(correct)} in one process. {cause.account}"
        rule = RankDependentValue.name if audits is None else audits.rule
        finding = certain_finding(rule, key.tag, self._scoped(message, key), cause.fix, key.location, logged, correct)
        self._enter(Judgement(key, "unstable", cause.reason, logged, correct, finding, arguments))

    def _report_padding(self, keys: list[Key], run: Measurement) -> None:
        """Mark the keys that count repeated samples as unstable, with one finding for each dataloader."""
        told: set[int | None] = set()
        for key in sorted(keys, key=lambda key: not (key.per_batch or key.metric)):
            logged, correct, finding = run.values[key.id], self._right.values[key.id], None
            if self._outcome.judged[key.id].verdict == "unstable":
                continue
            if key.loader not in told and (key.loader is not None or not told):
                told.add(key.loader)
                message = (
                    f"{key.tag!r} is {shown(logged)} on {self._ranks} ranks, and {shown(correct)} in one process,"
                    " because DistributedSampler pads the data with repeats, which LogFix cannot leave out of this key."
                )
                fix = Fix(advice="Evaluate on one device, or update a Metric object in the step.")
                finding = certain_finding(PaddedSamples.name, key.tag, message, fix, key.location, logged, correct)
            self._enter(Judgement(key, "unstable", "padded samples count twice", logged, correct, finding))

    def _report_stop(self, results: list[object]) -> None:
        stops = {rank: result for rank, result in enumerate(results) if isinstance(result, _Stopped)}
        ends = {rank: result for rank, result in enumerate(results) if isinstance(result, Failure)}
        unready = [stop.error for stop in stops.values() if not stop.has_started]
        unready += [f"{end.kind}: {end.message}" for end in ends.values() if end.kind not in ("hangs", "crashes")]
        if unready and not any(stop.has_started for stop in stops.values()):
            self._leave_unchecked(self._open, f"the ranks could not start: {unready[0]}")
            return
        # The rank in the user's code is the one that left the others' path.
        rank, stop = min(stops.items(), key=lambda entry: entry[1].location is None, default=(None, None))
        if any("timed out" in s.error.lower() for s in stops.values()) or Failure("hangs") in ends.values():
            what = f"hangs on {self._ranks} ranks: they were still waiting for each other after {self._patience:.0f} s."
        elif stop is None or (ends and stop.location is None):
            what = f"would hang or crash on {self._ranks} ranks: one died, as when they start different collectives."
        else:
            what = f"fails on {self._ranks} ranks, where the others may hang. Rank {rank} raised {stop.error}"
        fix = Fix(advice="Start the same collectives on all ranks, in the same order, with tensors of one shape.")
        message = f"The evaluation ends in one process, but {what}"
        self._outcome.other_findings.append(certain_finding(RankHang.name, "", message, fix, stop and stop.location))
        self._leave_unchecked(self._open, f"the evaluation does not end on {self._ranks} ranks")

    def _leave_unchecked(self, keys: list[Key], reason: str) -> None:
        self._open = [key for key in self._open if key not in keys]
        for key in keys:
            if (judgement := self._outcome.judged[key.id]).verdict == "stable":
                self._outcome.judged[key.id] = judgement._replace(verdict="unchecked", reason=reason)

    def _scoped(self, message: str, key: Key) -> str:
        return f"{message} {self._batches.subset_note(key)}".rstrip()

    def _enter(self, judgement: Judgement) -> None:
        """Record a judgement, and keep any earlier finding: a key that batching has shown wrong has two mistakes."""
        if (earlier := self._outcome.judged[judgement.key.id].finding) is not None:
            self._outcome.other_findings.append(earlier)
        is_whole = self._outcome.judged[judgement.key.id].is_whole
        self._outcome.judged[judgement.key.id] = judgement._replace(is_whole=is_whole)
