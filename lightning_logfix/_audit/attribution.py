"""Tells which key came out of a Metric, when the logged value is not the very tensor that `compute()` returned."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._audit.advice_values import UNSEEN, sources
from lightning_logfix._audit.source import call_site
from lightning_logfix._model.keys import Key, Location

_MOST_ENTRIES = 200  # among more, one matches by chance


class Evidence(NamedTuple):
    """That one key's value came out of one Metric. The fields are in the order of their weight."""

    possible: bool = False  # the numbers show it, or the source does not rule it out
    in_source: bool = False  # the value is made from the Metric's attribute
    in_numbers: bool = False  # it is an entry of the result, their mean, its root, that in percent, or the like


def may_be_computed(key: Key) -> bool:
    """False if the source shows that no `compute()` has a part in the value."""
    used = _sources(key.location, key.name)
    return used is None or "compute" in used or UNSEEN in used


def evidence(key: Key, value: object, path: str, result: object) -> Evidence:
    used = _sources(key.location, key.name)
    attribute = re.findall(r"\w+", path)
    possible = may_be_computed(key)
    in_source = used is not None and possible and attribute[0] in used
    results = result.values() if isinstance(result, Mapping) else [result]
    in_numbers = any(_is_simply_derived(value, entry) for entry in results)
    return Evidence(possible or in_numbers, in_source, in_numbers)


@lru_cache(maxsize=1024)
def _sources(location: Location | None, name: str) -> frozenset[str] | None:
    site = call_site(location, name)
    return frozenset(sources(site, name)) if site else None


def _is_simply_derived(value: object, result: object) -> bool:
    # No subclass, because reading a DTensor is a collective.
    if type(result) is not Tensor or not result.numel() or not (type(value) is Tensor or isinstance(value, float)):
        return False
    logged = value.item() if isinstance(value, Tensor) else value
    entries = result.flatten().tolist() if result.numel() <= _MOST_ENTRIES else [result.float().mean().item()]
    entries = [entry for entry in entries if math.isfinite(entry)]
    if not entries or logged in (0, 1, 100):  # too many other values are that
        return False
    roots = [math.sqrt(abs(entry)) for entry in entries]
    parts = (entries, roots, entries[1:] or entries)  # the first class is often the background
    numbers = [*entries, *(sum(part) / count for part in parts for count in (1, len(part)))]
    forms = ((n, -n, 1 - n, math.sqrt(abs(n)), math.exp(min(n, 80))) for n in numbers if n not in (0, 1))
    return any(math.isclose(logged, scale * n, rel_tol=1e-5) for form in forms for n in form for scale in (1, 100))


def likeliest_key(metric: int, keys: Iterable[Key], found: Mapping[tuple[Key, int], Evidence]) -> Key | None:
    """Of the keys that were logged after a Metric's `compute()`. None where it could as well be another."""
    own = {key: found.get((key, metric), Evidence()) for key in keys}
    elsewhere = {key for (key, other), weight in found.items() if key in own and other != metric and weight > own[key]}
    possible = [key for key, weight in own.items() if weight.possible and key not in elsewhere]
    best = max(possible, key=own.__getitem__, default=None)
    return best if best and (own[best].in_source or own[best].in_numbers or len(possible) == 1) else None
