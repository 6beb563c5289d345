"""Collects one run's findings and changes, shows and saves them, and raises at the end if `strict` asks for it."""

from lightning_logfix._audit.report import ignore_comments
from lightning_logfix._audit.report.finding_log import FindingLog
from lightning_logfix._audit.report.output import Report, Summary
from lightning_logfix._audit.rule import asks_for_verify
from lightning_logfix._audit.rules import RULES
from lightning_logfix._lightning.loggers.sinks import Loggers
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.changes import ChangeLog
from lightning_logfix._types.errors_and_warnings import LogFixError, contained, warn
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options


class Reporting:
    """One run's findings and changes. Only rank 0 shows and saves them, and a fault in that does not end the run."""

    def __init__(
        self, view: TrainerView, options: Options, state: CallbackState, keys: KeyTable, loggers: Loggers
    ) -> None:
        self._view, self._options, self._keys = view, options, keys
        # An evaluation by another Trainer must not overwrite the fit's report.
        suffix = "" if state.has_fitted else f"-{view.run}"
        self._report = Report(loggers, view.trainer.default_root_dir, suffix, options, state.findings, state.changes)
        self.findings = FindingLog(state.findings, view.rank, options.ignore, self._announce, keys, self._is_silenced)
        self.changes = ChangeLog(state.changes)
        self.unchecked: list[str] = []  # the checks that have failed, on any rank
        self.always_prints = False  # also with nothing to report
        self.is_quiet = False  # someone else tells the user of the findings
        self.reads_comments = True  # `verify`'s own runs need even the findings that a comment ignores

    def _is_silenced(self, finding: Finding) -> bool:
        return self.reads_comments and ignore_comments.is_silenced(finding)

    def _announce(self, finding: Finding) -> None:
        is_about_to_be_measured = self._options.verify and asks_for_verify(finding)
        if not (self.is_quiet or is_about_to_be_measured):
            self._report.announce(finding)

    def warn_of_comments(self) -> None:
        """Warn of each `# logfix:` comment that ignores less than it is meant to."""
        if self._view.rank == 0 and self.reads_comments:
            with contained("read the `# logfix:` comments"):
                calls = {key.location for key in self._keys if key.location}
                for place, message in ignore_comments.mistakes(calls, RULES):
                    warn(message, never_raise=True, at=place)

    def save(self) -> None:
        is_idle = not (self._keys.local or self.findings.of_run())  # it keeps the old report
        if self._view.rank == 0 and not (self.is_quiet or is_idle):
            with contained("save its report"):
                self._report.save(self._summary())

    def print(self) -> None:
        if self._view.rank == 0 and not self.is_quiet:
            with contained("print its report"):
                self._report.print(self._summary(), self.always_prints)

    def _summary(self) -> Summary:
        tags = {key.tag for key in self._keys if key.id == key.root and self._keys.is_logged(key.id)}
        return Summary(len(tags), list(self.changes.of_run.values()), self.findings.of_run())

    def raise_unless_clean(self) -> None:
        """Raise on all ranks if the run has a certain finding, or was not fully checked."""
        problems = []
        if self.unchecked:
            problems.append(f"the run was not fully checked, as {', '.join(map(repr, self.unchecked))} failed.")
        if findings := [finding for finding in self.findings.of_run() if finding.certain]:
            problems.append(f"the run ended with {Report.listing(findings)}")
        if problems:
            self._view.trainer.strategy.barrier()  # a launcher ends all ranks at the first error, and rank 0 is saving
            raise LogFixError(f"LogFix(strict=True): {' Also, '.join(problems)}")
