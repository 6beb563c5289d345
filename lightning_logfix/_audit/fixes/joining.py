"""Merges the fixes that edit the same call, since applying a second as printed would undo the first."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_logfix._types.edits import Edit, Fix, contradict
from lightning_logfix._types.findings import Finding
from lightning_logfix._user_code.editing import fix_text, with_fix


def joined(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings, each with the edits of all.

    One whose edits contradict an earlier one's gets no edits, and says to apply that fix first.
    """
    if len(findings) < 2:
        return list(findings)
    owners: dict[Edit, Finding] = {}
    waiting: dict[int, Finding] = {}
    for at, finding in enumerate(findings):
        if rival := next(
            (owners[other] for edit in finding.edits for other in owners if contradict(edit, other)), None
        ):
            first = f"First apply the fix of {rival.rule} for {rival.key!r}, which edits the same argument."
            waiting[at] = with_fix(finding, Fix(advice=first))
        else:
            owners |= {edit: finding for edit in finding.edits if edit not in owners}
    edits, text = tuple(owners), fix_text(Fix(tuple(owners)))
    return [waiting.get(at) or replace(finding, fix=text, edits=edits) for at, finding in enumerate(findings)]
