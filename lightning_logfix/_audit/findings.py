"""The findings of one run, one per rule and key."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from lightning_logfix._model.errors import contained
from lightning_logfix._model.findings import Finding


class FindingLog:
    """Enters findings into `store`, which outlives the run. On rank 0, `announce` hears of each new one."""

    def __init__(
        self,
        store: dict[tuple[str, str], Finding],
        rank: int,
        ignore: tuple[str, ...],
        announce: Callable[[Finding], None],
    ) -> None:
        self._store, self._rank, self._announce = store, rank, announce
        self._ignore = [entry.partition(":") for entry in ignore]
        self._found_by: dict[tuple[str, str], int] = {}
        self._unshared: dict[tuple[str, str], Finding] = {}

    def of_run(self) -> list[Finding]:
        return [self._store[slot] for slot in self._found_by]

    def get(self, rule: str, tag: str) -> Finding | None:
        return self._store[rule, tag] if (rule, tag) in self._found_by else None

    def is_open(self, rule: str, tag: str) -> bool:
        return (rule, tag) not in self._found_by and not self._is_ignored(rule, tag)

    def _is_ignored(self, rule: str, tag: str) -> bool:
        globs = (glob or "*" for name, _, glob in self._ignore if name == rule)
        return any(
            fnmatchcase(name, glob) for glob in globs for name in (tag, re.sub(r"/dataloader_idx_\d+$", "", tag))
        )

    def add(self, finding: Finding, revise: bool) -> None:
        slot = finding.rule, finding.key
        if (revise or slot not in self._found_by) and not self._is_ignored(*slot):
            self._unshared[slot] = finding
            self._enter(finding, self._rank)

    def take_unshared(self) -> list[Finding]:
        findings, self._unshared = self._unshared, {}
        return list(findings.values())

    def merge(self, by_rank: list[list[Finding]]) -> None:
        """All ranks end up with the lowest rank's version of each finding."""
        for rank, findings in enumerate(by_rank):
            for finding in findings:
                self._enter(finding, rank)

    def _enter(self, finding: Finding, rank: int) -> None:
        slot = finding.rule, finding.key
        is_new = slot not in self._found_by
        if rank <= self._found_by.get(slot, rank):
            self._found_by[slot], self._store[slot] = rank, finding
        if is_new and self._rank == 0:
            with contained("announce a finding"):
                self._announce(finding)
