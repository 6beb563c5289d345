"""All rules. A new one is a class in any module of this folder. One without modes is retired, and keeps its name."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module

from lightning_logfix._audit.rule import Rule
from lightning_logfix._types.errors_and_warnings import nearest

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_CLASSES = [found for module in _MODULES for found in vars(module).values() if isinstance(found, type)]
_NAMED = [found for found in _CLASSES if issubclass(found, Rule) and "name" in vars(found)]
RULES = {rule.name: rule for rule in sorted(_NAMED, key=lambda rule: (rule.order, rule.name))}
EXPLAINERS = [name for name, rule in RULES.items() if rule.order]


def unknown_rule(name: str) -> str:
    return f"there is no rule {name!r}. Did you mean {nearest(name, RULES)}? The rules are {', '.join(sorted(RULES))}."


def checked_ignores(ignore: Iterable[str] | None) -> tuple[str, ...]:
    """Return the entries of `LogFix(ignore=...)`. Raises `ValueError` if one names no rule."""
    if ignore is not None and not isinstance(ignore, Iterable):
        raise ValueError(f"LogFix(ignore={ignore!r}): expected a list of 'rule' or 'rule:key-glob'.")
    entries = (ignore,) if isinstance(ignore, str) else tuple(map(str, ignore or ()))
    for entry in entries:
        if (name := entry.partition(":")[0]) not in RULES:
            raise ValueError(f"LogFix(ignore=...): {unknown_rule(name)}")
    return entries
