"""Writes the path from a module to one of its Metrics as Python: `metrics[1]`, not `metrics.1`."""

import keyword
import re
from collections.abc import Mapping
from typing import NamedTuple

from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torchmetrics import Metric, MetricCollection

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module")


class Step(NamedTuple):
    """A submodule on the path to a Metric, and the code that reaches it after `self.`."""

    path: str
    module: Module


def route(root: object, dotted: str, metric: Metric) -> list[Step]:
    """Return the submodules down to the Metric that `named_modules` calls `dotted`. Empty if it is no submodule."""
    steps, path = [], ""
    for name in dotted.split("."):
        while wrapped := next((inner for inner in _WRAPPED if inner in _children(root)), None):
            root = _children(root)[wrapped]
        if (child := _children(root).get(name)) is None:
            return []
        if isinstance(root, ModuleDict):
            path += f"[{name!r}]"
        elif isinstance(root, ModuleList | Sequential) and name.isdigit():
            path += f"[{list(_children(root)).index(name)}]"
        else:
            path += f".{name}" if _is_attribute(name) else f".get_submodule({name!r})"
        steps.append(Step(path[1:], root := child))
    return steps if root is metric else []


def python_path(root: object, dotted: str, metric: Metric) -> str:
    """Return the code after `self.` for a Metric, also for one that a callback or a plain dict holds."""
    if steps := route(root, dotted, metric):
        return steps[-1].path
    held, *names = re.findall(r"(?:[^.\[]|\[.*\])+", dotted.rstrip("'")) or ["metric"]
    # The containers are not known here, and any module can look a child up by its name.
    return held + "".join(f".{name}" if _is_attribute(name) else f".get_submodule({name!r})" for name in names)


def unit(steps: list[Step]) -> Step:
    """Return the Metric, or the collection or wrapper that it is in. A collection's members may share their states."""
    own = (s for s in steps if isinstance(s.module, Metric) and type(s.module).__module__.startswith("torchmetrics."))
    return next((step for step in steps if isinstance(step.module, MetricCollection)), next(own, steps[-1]))


def _children(module: object) -> Mapping[str, Module]:
    children: Mapping[str, Module] = getattr(module, "_modules", {})
    return children


def _is_attribute(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
