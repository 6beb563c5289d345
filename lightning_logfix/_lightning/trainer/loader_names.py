"""Names the dataloaders after their keys in a dict, for `loader_names=True`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.trainer_records import Monitor


def names_of(combined: Any) -> dict[int, str]:
    """Return the names of a `CombinedLoader`'s dataloaders, by `dataloader_idx`.

    A name is the path through nested dicts and lists, such as "ood/1".
    """
    names = list(_names(combined.iterables, set(map(id, combined.flattened)), (), in_dict=False))
    if len(names) != len(combined.flattened):  # a container that only torch's pytree can open
        return {}
    return {index: name for index, name in enumerate(names) if name and names.count(name) == 1}


def _names(node: object, loaders: set[int], path: tuple[str, ...], in_dict: bool) -> Iterator[str]:
    if id(node) in loaders:
        yield "/".join(path) if in_dict else ""
    elif isinstance(node, Mapping | list | tuple):
        for label, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            part = label if isinstance(label, str) else str(label)
            yield from _names(child, loaders, (*path, part), in_dict or isinstance(node, Mapping))


def refuse_numbered(monitors: Iterable[Monitor], keys: KeyTable) -> None:
    """Raise if a monitor waits for a `dataloader_idx_N` key that is now named after its dataloader.

    It would never get a value, and some monitors keep quiet about that.
    """
    for monitor in monitors:
        start, numbered, index = monitor.name.rpartition("/dataloader_idx_")
        if not numbered or any(monitor.name in key.tags for key in keys):
            continue
        for key in keys:
            if key.loader_name is not None and str(key.loader) == index and start + key.suffix in key.tags:
                raise LogFixError(
                    f"{monitor.label} monitors {monitor.name!r}, but LogFix(loader_names=True) names that key after"
                    f" its dataloader. Monitor {start + key.suffix!r}."
                )
