"""The findings of one run, one per rule and key."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from lightning_logfix._audit.fixes.joining import joined
from lightning_logfix._types.edits import target_of
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.findings import Finding, Revision
from lightning_logfix._types.keys import Key


class FindingLog:
    """Records findings in `store`, which outlives the run. On rank 0, `announce` is called with each new one."""

    def __init__(
        self,
        store: dict[tuple[str, str], Finding],
        rank: int,
        ignore: tuple[str, ...],
        announce: Callable[[Finding], None],
        keys: Iterable[Key] = (),
        is_silenced: Callable[[Finding], bool] = lambda finding: False,
    ) -> None:
        self._store, self._rank, self._announce, self._keys = store, rank, announce, keys
        self._is_silenced = is_silenced
        self._ignore = [entry.partition(":") for entry in ignore]
        self._found_by: dict[tuple[str, str], int] = {}
        self._unshared: dict[tuple[str, str], Finding] = {}
        self._by_call: dict[object, dict[tuple[str, str], None]] = {}  # the findings whose fixes edit each call
        self._own: dict[tuple[str, str], Finding] = {}  # as the rules made them. `store` has their fixes joined.

    def of_run(self) -> list[Finding]:
        """Return this run's findings, without those that earlier runs have left in the store."""
        return [self._store[slot] for slot in self._found_by]

    def get(self, rule: str, tag: str) -> Finding | None:
        """Return a finding as its rule made it, before its fix was joined with others."""
        return self._own.get((rule, tag))

    def is_open(self, rule: str, tag: str) -> bool:
        """Tell whether this rule has not reported the key yet, and is not ignored for it."""
        return (rule, tag) not in self._found_by and not self._is_ignored(rule, tag)

    def _is_ignored(self, rule: str, tag: str) -> bool:
        """Tell whether `ignore` covers the key by any name: with or without `_step`, `_epoch` and the dataloader."""
        if not (globs := [glob or "*" for name, _, glob in self._ignore if name == rule]):
            return False
        names = {tag, *(name for key in self._keys if key.tag == tag for name in (key.step_tag, key.epoch_tag))}
        names |= {re.sub(r"/dataloader_idx_\d+$", "", name) for name in names}
        names |= {name.removesuffix(key.suffix) for key in self._keys if key.tag == tag for name in names}
        return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)

    def add(self, finding: Finding, revise: bool) -> None:
        """Record a finding unless it is ignored. With `revise` it replaces an earlier one for that rule and key."""
        slot = finding.rule, finding.key
        if (revise or slot not in self._found_by) and not (self._is_ignored(*slot) or self._is_silenced(finding)):
            self._unshared[slot] = finding
            self._enter(finding, self._rank)

    def revise(self, revision: Revision) -> None:
        """Withdraw and add findings. Each rank applies the same revision, after their last exchange."""
        withdrawn = [own for old in revision.withdrawn if (own := self.get(old.rule, old.key))]
        for finding in withdrawn:
            if self._found_by.pop((finding.rule, finding.key), None) is not None:
                del self._store[finding.rule, finding.key], self._own[finding.rule, finding.key]
        self._join_fixes(withdrawn)
        for finding in revision.added:
            if not (self._is_ignored(finding.rule, finding.key) or self._is_silenced(finding)):
                self._enter(finding, 0)

    def _join_fixes(self, changed: Iterable[Finding]) -> None:
        """Give the findings that edit one call a fix that does what all of theirs do."""
        calls = {}
        for finding in changed:
            for edit in finding.edits:
                if (target := target_of(edit)) is not None:
                    calls[target] = slots = self._by_call.setdefault(target, {})
                    slots[finding.rule, finding.key] = None
        with contained("join the fixes of one call"):
            for slots in calls.values():
                for finding in joined([self._own[slot] for slot in slots if slot in self._own]):
                    self._store[finding.rule, finding.key] = finding

    def take_unshared(self) -> list[Finding]:
        """Return the findings added since the last call, to send to the other ranks."""
        findings, self._unshared = self._unshared, {}
        return list(findings.values())

    def merge(self, by_rank: list[list[Finding]]) -> None:
        """Take in the findings of all ranks. Each ends up with the lowest rank's version of each finding."""
        for rank, findings in enumerate(by_rank):
            for finding in findings:
                self._enter(finding, rank)

    def _enter(self, finding: Finding, rank: int) -> None:
        slot = finding.rule, finding.key
        is_new = slot not in self._found_by
        if rank <= self._found_by.get(slot, rank):
            earlier = self._own.get(slot)
            self._found_by[slot], self._own[slot] = rank, finding
            self._store[slot] = finding
            self._join_fixes(filter(None, (finding, earlier)))
        if is_new and self._rank == 0:
            with contained("announce a finding"):
                self._announce(finding)
