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


class Evidence(NamedTuple):
    """That one key's value came out of one Metric. The fields are in the order of their weight."""

    possible: bool = False  # the source does not rule it out
    in_source: bool = False  # the value is made from the Metric's attribute
    in_numbers: bool = False  # it is the result in percent, its complement, or the like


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
    return Evidence(possible, in_source, in_numbers)


@lru_cache(maxsize=1024)
def _sources(location: Location | None, name: str) -> frozenset[str] | None:
    site = call_site(location, name)
    return frozenset(sources(site, name)) if site else None


def _is_simply_derived(value: object, result: object) -> bool:
    # No subclass, because reading a DTensor is a collective.
    if type(result) is not Tensor or not result.numel() or not (type(value) is Tensor or isinstance(value, float)):
        return False
    logged = value.item() if isinstance(value, Tensor) else value
    number = result.float().mean().item()
    if number in (0, 1) or not math.isfinite(number):  # too many other values are that
        return False
    forms = (number, -number, 1 - number, math.sqrt(abs(number)), math.exp(min(number, 80)))
    return any(math.isclose(logged, scale * form, rel_tol=1e-5) for form in forms for scale in (1, 100))


def likeliest_key(metric: int, keys: Iterable[Key], found: Mapping[tuple[Key, int], Evidence]) -> Key | None:
    """Of the keys that were logged after a Metric's `compute()`. None where it could as well be another."""
    own = {key: found.get((key, metric), Evidence()) for key in keys}
    elsewhere = {key for (key, other), weight in found.items() if key in own and other != metric and weight > own[key]}
    possible = [key for key, weight in own.items() if weight.possible and key not in elsewhere]
    best = max(possible, key=own.__getitem__, default=None)
    return best if best and (own[best].in_source or own[best].in_numbers or len(possible) == 1) else None
