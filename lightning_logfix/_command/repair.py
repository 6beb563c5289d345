"""`verify --fix`: writes the fixes, runs the script again, and keeps those that it shows to be right."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from lightning_logfix._audit import names
from lightning_logfix._command.edit_calls_and_add_logfix import Editor
from lightning_logfix._command.read_diff_write import CannotEdit, UserFile
from lightning_logfix._command.subprocess_protocol import Measured, Result
from lightning_logfix._types.findings import Finding
from lightning_logfix._utils.compare_numbers import is_close

_MOST_ROUNDS = 4  # one fix may have to wait for another, or show the next mistake
_TOLERANCE = 1e-3

Group = list[Finding]  # with one joint fix


@dataclass
class Repair:
    """What was fixed, and what was left out and why. `result` is that of the files as they now are."""

    result: Result
    fixed: list[Finding] = field(default_factory=list)
    left_out: dict[tuple[str, str], str] = field(default_factory=dict)  # by rule and key
    files: set[str] = field(default_factory=set)


def repair(first: Result, run_again: Callable[[], Result]) -> Repair:
    done, failed = Repair(first), {}  # type: ignore[var-annotated]
    for _ in range(_MOST_ROUNDS):
        editor = Editor(done.result)
        possible, _ = editor.sort([f for f in done.result.findings if (f.rule, f.key) not in failed])
        groups: dict[object, Group] = {}
        for finding in possible:
            groups.setdefault(finding.edits, []).append(finding)
        if not (groups and _Round(editor, done, failed, run_again).keep_what_works(list(groups.values()))):
            break
    named = {(finding.rule, finding.key) for finding in (*done.fixed, *done.result.findings)}
    done.fixed += [f for f in first.findings if f.certain and (f.rule, f.key) not in named]  # by another one's fix
    impossible = Editor(done.result).sort(done.result.findings)[1]
    done.left_out = {**{(f.rule, f.key): reason for f, reason in impossible.items()}, **failed}
    return done


class _Round:
    """Tries the fixes that one run has printed, all at once if that works."""

    def __init__(
        self, editor: Editor, done: Repair, failed: dict[tuple[str, str], str], run_again: Callable[[], Result]
    ) -> None:
        self._editor, self._done, self._failed, self._run_again = editor, done, failed, run_again
        self._before, self._kept = done.result, list[Finding]()

    def keep_what_works(self, groups: list[Group]) -> bool:
        """Tell whether any fix was kept. However this ends, the files have no other edit."""
        try:
            self._try(groups)
        finally:
            for file, content in self._contents(self._kept):
                with suppress(CannotEdit):  # someone else's change stays
                    file.write(content)
        self._done.fixed += self._kept
        self._done.files |= {file.name for file in self._editor.contents(self._kept)}
        return bool(self._kept)

    def _contents(self, findings: Sequence[Finding]) -> Iterator[tuple[UserFile, bytes]]:
        new = self._editor.contents(findings)
        return ((file, new.get(file, file.original)) for file in list(self._editor.files.values()))

    def _try(self, groups: list[Group]) -> None:
        findings = [finding for group in groups for finding in group]
        print(f"Trying the fixes for {', '.join(dict.fromkeys(repr(f.key) for f in findings))}.", file=sys.stderr)
        try:
            for file, content in self._contents([*self._kept, *findings]):
                file.write(content)
            after = self._run_again()
        except CannotEdit as reason:
            after = Result(error=str(reason))
        else:
            after.error = after.error and f"with it, {after.error}"
        wrong = [] if after.error else [g for g in groups if not all(self._is_right(f, after) for f in g)]
        harm = after.error or self._harm(after, {finding.key for finding in (*self._kept, *findings)})
        if wrong:
            self._give_up(wrong, "the key was not right with it")
            if rest := [group for group in groups if group not in wrong]:
                self._try(rest)
        elif harm and len(groups) > 1:
            self._try(groups[: len(groups) // 2])
            self._try(groups[len(groups) // 2 :])
        elif harm:
            self._give_up(groups, harm)
        else:
            self._kept += findings
            self._done.result = after

    def _give_up(self, groups: list[Group], reason: str) -> None:
        self._failed |= {(finding.rule, finding.key): reason for group in groups for finding in group}

    def _is_right(self, finding: Finding, after: Result) -> bool:
        """Tell whether the finding is gone, and its key has the value of one batch."""
        if any(other.certain and (other.rule, other.key) == (finding.rule, finding.key) for other in after.findings):
            return False
        for slot, old in self._before.keys.items():
            if slot[1] == finding.key and old.verdict == "unstable" and (new := after.keys.get(slot)) is not None:
                has_other_mistake = any(
                    f.certain and f.key == finding.key and f != finding for f in self._before.findings
                )
                is_stable = new.verdict in ("stable", "random") and (
                    old.right is None or _is_close(new.value, old.right)
                )
                if not (is_stable or has_other_mistake):
                    return False
        return True

    def _harm(self, after: Result, edited: set[str]) -> str | None:
        """Say what else the edits have changed, if anything. Another key may only become right."""
        if after.callbacks != self._before.callbacks:
            return "it changed the Trainer's other callbacks"
        for slot, old in self._before.keys.items():
            if slot[1] not in edited and _has_moved(slot[1], old, after.keys.get(slot)):
                return f"it moved {slot[1]!r}"
        return None


def _has_moved(name: str, old: Measured, new: Measured | None) -> bool:
    if new is None:
        return True
    if old.value is None or "random" in (old.verdict, new.verdict) or names.has(name, names.BEST):
        return False  # a best-so-far follows the short epochs, whose values the fixes change
    return not (_is_close(new.value, old.value) or (old.right is not None and _is_close(new.value, old.right)))


def _is_close(value: float | None, other: float) -> bool:
    return value is not None and is_close(value, other, _TOLERANCE, 1e-7)
