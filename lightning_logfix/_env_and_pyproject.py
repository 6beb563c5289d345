"""Reads options from outside the code: the `LOGFIX` variable, and `[tool.logfix]` in pyproject.toml."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_logfix._audit.rules import RULES, checked_ignores
from lightning_logfix._capture.key_overrides import checked_overrides
from lightning_logfix._types.errors_and_warnings import nearest
from lightning_logfix._types.options import CHOICES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OPTIONS = (*CHOICES, "x_axis", "ignore", "keys")
_WORDS = (*map(str, CHOICES["mode"]), *_OPTIONS)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def from_variable() -> dict[str, Any] | None:
    """Parse the `LOGFIX` variable into arguments of `LogFix`. Return None if it is not set, or is off."""
    text = os.environ.get("LOGFIX", "").strip().strip("'\"")  # cmd and Docker's env files keep the quotes
    if text.lower() in _FLAGS:
        if _FLAGS[text.lower()]:
            raise ValueError(f"LOGFIX={text!r}: set the variable to 'audit' or 'fix'.")
        return None
    options: dict[str, Any] = {}
    try:
        for name, value in _words(text):
            if name == "keys":
                raise ValueError("'keys' does not fit in a variable. Put it under [tool.logfix] in pyproject.toml.")
            checked = _checked(name, value)
            if name == "ignore":
                options[name] = options.get(name, ()) + checked
            elif options.setdefault(name, checked) != checked:
                raise ValueError(f"{name} is both {options[name]!r} and {checked!r}. Keep one.")
    except ValueError as error:
        raise ValueError(f"LOGFIX={os.environ['LOGFIX']!r}: {error}") from None
    return options or None


def _words(text: str) -> Iterator[tuple[str, object]]:
    """Split the variable's text into (option, value) pairs."""
    for item in re.split(r",(?![^\[]*\])", text):  # a glob's brackets may hold a comma
        # An entry of `ignore` runs to the comma, since a key's name may have spaces.
        words, *entry = re.split(r"\bignore\s*=", item, maxsplit=1, flags=re.IGNORECASE)
        for word in re.sub(r"\s*=\s*", "=", words).split():
            name, is_pair, value = word.partition("=")
            yield (_name(name), value) if is_pair else _bare(word)
        for value in entry:
            if (
                len(parts := value.split()) > 1
                and _name(parts[-1].partition("=")[0]) in _WORDS
                and parts[-2][-1] != ":"
            ):
                raise ValueError(f"{parts[-1]!r} would be part of the key's name in `ignore`. Put a comma before it.")
            yield "ignore", value


def _bare(word: str) -> tuple[str, object]:
    """Return the (option, value) pair for a word without "=", such as "fix" or "strict"."""
    if (name := _name(word)) in CHOICES["mode"]:
        return "mode", name
    if name in _OPTIONS:
        return name, True if _is_flag(name) else ""
    if _ignore_entry(word).partition(":")[0] in RULES:
        raise ValueError(f"{word!r} is a rule. Write ignore={word} for each entry.")
    raise ValueError(_unknown(name, _WORDS))


def from_file() -> dict[str, Any]:
    """Read `[tool.logfix]` from the nearest pyproject.toml, searching from the working directory upwards."""
    try:
        files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    except FileNotFoundError:  # the working directory has been deleted
        return {}
    if (file := next(filter(Path.is_file, files), None)) is None:
        return {}
    try:
        tools = {_name(n): t for n, t in tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).items()}
        if "lightning_logfix" in tools:
            raise ValueError("the table for lightning-logfix is called [tool.logfix].")
        if not isinstance(table := tools.get("logfix", {}), dict):
            raise ValueError("expected one table, [tool.logfix].")
        return {_name(name): _checked(_name(name), value) for name, value in table.items()}
    except ValueError as error:  # also bad TOML, and bytes that are not UTF-8
        raise ValueError(f"{file}: {error}") from None


def joined(table: Mapping[str, Any], words: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's options under the variable's. No number changes unless one of them asks for fix mode."""
    return {"mode": "audit", **table, **words, "ignore": (*table.get("ignore", ()), *words.get("ignore", ()))}


def _name(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _is_flag(name: str) -> bool:
    return CHOICES.get(name) == (False, True)


def _unknown(word: str, known: tuple[str, ...]) -> str:
    choices = ", ".join(map(repr, known))
    return f"LogFix has no option {word!r}. Did you mean {nearest(word, known)}? The choices are {choices}."


def _checked(name: str, value: Any) -> Any:
    if name not in _OPTIONS:
        raise ValueError(f'Write mode = "{name}".' if name in CHOICES["mode"] else _unknown(name, _OPTIONS))
    if name == "ignore":
        return checked_ignores(list(map(_ignore_entry, value if isinstance(value, list) else [value])))
    if name == "keys":
        if isinstance(value, Mapping) and all(isinstance(given, Mapping) for given in value.values()):
            value = {pattern: {_name(n): v for n, v in given.items()} for pattern, given in value.items()}
        return checked_overrides(value)
    text = str(value).strip().strip("'\"")
    word = text.lower()
    if name == "x_axis":
        if not (isinstance(value, str) and text):
            raise ValueError(f"x_axis cannot be {value!r}. Choose 'step', 'samples' or the name of a logged key.")
        return word if word in ("step", "samples") else text
    if _is_flag(name) and word in _FLAGS:
        return _FLAGS[word]
    choices = [str(choice).lower() for choice in CHOICES[name]]
    if word not in choices:
        hint = f"Did you mean {nearest(word, choices)}? " if word else ""
        raise ValueError(f"{name} cannot be {value!r}. {hint}The choices are {', '.join(map(repr, choices))}.")
    return word


def _ignore_entry(entry: object) -> str:
    """Normalize a "rule:key" entry of `ignore`. Letter case matters in the key's name only."""
    rule, colon, key = str(entry).strip().strip("'\"").partition(":")
    return rule.strip().lower().replace("_", "-") + colon + key.strip()
