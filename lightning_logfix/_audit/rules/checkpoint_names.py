"""A rule about the names of checkpoint files."""

import difflib
import re

from lightning_logfix._audit.names import words
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule, certain_finding
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix, SetOption
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.trainer_records import FileNaming

_FIELD = re.compile(r"\{([^:{}]+)(?::([^{}]*))?\}")
_COUNTERS = {"epoch", "step"}


class MisnamedCheckpoint(Rule):
    """A checkpoint's `filename` has a key that is missing, or a key with a slash.

    Lightning writes 0 for a key that `callback_metrics` lacks when the file is saved, so the name shows a
    score that was never measured. It also puts each key's name in front of its value, where a slash
    makes a folder.
    """

    name = "misnamed-checkpoint"
    bad = 'ModelCheckpoint(filename="{val/loss:.2f}")'
    good = 'ModelCheckpoint(filename="val_loss={val/loss:.2f}", auto_insert_metric_name=False)'

    def on_save(self, event: events.CheckpointSaved) -> Findings:
        for naming in event.namings:
            fields = list(dict.fromkeys(name for name, _ in _FIELD.findall(naming.template)))
            missing = [name for name in fields if name not in event.names and name not in _COUNTERS]
            slashed = [name for name in fields if "/" in name and naming.inserts_names]
            if not (missing or slashed) or not (file := _file_of(naming, missing, event.path)):
                continue
            fix = _arguments(naming, {name: self._meant_by(name, naming, event.names) for name in missing})
            for name in missing:
                if naming.reads_callback_metrics and not self._is_explained(name):
                    known = any(name in key.tags for key in self.keys)
                    listed = ", ".join(map(repr, difflib.get_close_matches(name, event.names, 5, 0))) or "nothing"
                    reason = "has no value yet" if known else f"is not in `callback_metrics`, which has {listed}"
                    message = f"{naming.label} saved {file!r} with a 0 for {name!r}, which {reason}."
                    yield self._finding(name, message, fix, 0.0)
            if slashed and not set(slashed) & set(missing):
                message = f"{naming.label} saved {file!r}: the slash in {slashed[0]!r} has made a folder."
                yield self._finding(slashed[0], message, fix, None)

    def _finding(self, name: str, message: str, fix: Fix, logged: float | None) -> Finding:
        location = next((key.location for key in self.keys if name in key.tags), None)
        return certain_finding(self.name, name, message, fix, location, logged)

    def _is_explained(self, name: str) -> bool:
        return any(self.findings.get("stale-training-value", key.tag) for key in self.keys if name in key.tags)

    def _meant_by(self, name: str, naming: FileNaming, present: frozenset[str]) -> str | None:
        """Return the one logged name that this is a misspelling or a part of, or None."""
        if any(name in key.tags for key in self.keys):
            return None  # it is only late
        same = [other for other in present if words(other) == words(name)]
        longer = [other for other in present if all(_has_word(other, word) for word in words(name))]
        for found in (same, longer, difflib.get_close_matches(name, present, cutoff=0.87)):
            if naming.monitor in found or len(found) == 1:
                return naming.monitor if naming.monitor in found else found[0]
        return None


def _has_word(name: str, word: str) -> bool:
    """Tell whether the name has this word, in full or cut short: "acc" is "accuracy"."""
    return any(a == b or (len(a) > 2 and b.startswith(a)) for own in words(name) for a, b in ((own, word), (word, own)))


def _file_of(naming: FileNaming, missing: list[str], path: str) -> str | None:
    """Return the path below the checkpoint's folder, if its template has made it. It has not made `last.ckpt`."""
    parts = _FIELD.split(naming.template)
    pattern = re.escape(parts[0])
    for name, spec, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        try:
            value = re.escape(format(0, spec or "")) if name in missing else "[^/]+?"
        except ValueError:
            return None
        pattern += re.escape(f"{name}{naming.equals}") * naming.inserts_names + value + re.escape(text)
    file = path.removeprefix(naming.folder).lstrip("/\\")
    whole = rf"{pattern}(.v\d+)?{re.escape(naming.extension)}"
    return file if path.startswith(naming.folder) and re.fullmatch(whole, file) else None


def _arguments(naming: FileNaming, replacements: dict[str, str | None]) -> Fix:
    """Return the fix with a corrected `filename`.

    A field whose replacement is None is left out, with its label and its separator.
    """
    template = naming.template
    for name, other in replacements.items():
        field = rf"\{{{re.escape(name)}(?=[:}}])"
        if other is None:
            template = re.sub(rf"[-_,/ ]*(?:[A-Za-z][\w.@]*[=:]?)?{field}[^}}]*\}}", "", template)
        else:
            template = re.sub(field, "{" + other.replace("\\", r"\\"), template)
    if None in replacements.values():
        template = template.lstrip("-_,/ ")
        if not _FIELD.search(template):
            template = "-".join(filter(None, (template, "{epoch}-{step}")))
    if not (naming.inserts_names and any("/" in name for name, _ in _FIELD.findall(template))):
        return Fix((SetOption("ModelCheckpoint", "filename", repr(template)),))
    template = _FIELD.sub(lambda field: field[1].replace("/", "_") + naming.equals + field[0], template)
    arguments = {"filename": repr(template), "auto_insert_metric_name": "False"}
    return Fix(tuple(SetOption("ModelCheckpoint", *argument) for argument in arguments.items()))
