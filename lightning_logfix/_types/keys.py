"""Defines `Key`, which holds what a `self.log` call site means: its names, its reduction and where its values go."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

AXIS = "step"  # Lightning plots a row against the value logged under this name
OVER_EPOCH = "over_epoch()"  # as `Key.metric`, where the Metric is the run's and not the module's
STEP_HOOKS = ("training_step", "validation_step", "test_step")
SUMS = ("sum", "cumsum")
# Stock refuses `self.log` in the hooks that end a run. By what the Trainer runs:
_LAST_HOOKS = {"fit": ("on_train_end", "on_fit_end"), "validate": ("on_validation_end",), "test": ("on_test_end",)}


class Location(str):
    """A line of the user's code, as "file:line"."""

    @property
    def file(self) -> str:
        return self.rpartition(":")[0]

    @property
    def line(self) -> int:
        return int(self.rpartition(":")[2])


@dataclass(eq=False)
class Key:
    """One name, logged from one hook and, if it carries the suffix, for one dataloader."""

    name: str
    hook: str
    training: bool
    loader: int | None
    reduction: str
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    sync_dist: bool
    rank_zero_only: bool
    pools: bool  # the epoch value crosses ranks
    group: list[int] | None  # the ranks of `sync_dist_group`
    metric: str | None  # where the module keeps the Metric object, if one was logged
    location: Location | None
    step_dtype: str = "float32"
    epoch_dtype: str = "float32"
    loader_name: str | None = None  # stands for `dataloader_idx_N` in the suffix
    owner: str = ""  # the path of the nested LightningModule that logs it
    asks_for_sync: bool = field(default=False, init=False, repr=False)  # `sync_dist` as passed, even on one rank
    # Its reduction or a `keys=` override asks for a value that stock does not compute.
    needs_fix_mode: bool = field(default=False, init=False, repr=False)
    is_muted: bool = field(default=False, init=False, repr=False)
    _children: dict[str, Key] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        loader = self.loader if self.loader_name is None else repr(self.loader_name)  # a reload may move a name
        hook = f"{self.hook}@{self.owner}" if self.owner else self.hook
        self.id = f"{'train' if self.training else 'eval'}:{hook}:{loader}:{self.name}"
        self.root = self.id  # of an expanded entry: the id of the Metric's own key
        suffix, forked = self.suffix, self.on_step and self.on_epoch
        self.tag = self.name + suffix
        self.step_tag = f"{self.name}_step{suffix}" if forked else self.tag
        self.epoch_tag = f"{self.name}_epoch{suffix}" if forked else self.tag
        self.per_batch = is_batch_hook(self.hook)
        self.shares_steps = self.on_step and self.sync_dist and not self.rank_zero_only and self.metric is None
        self.is_axis = self.on_step and self.logger and self.step_tag == AXIS

    @property
    def suffix(self) -> str:
        return "" if self.loader is None else f"/{self.loader_name or f'dataloader_idx_{self.loader}'}"

    @property
    def tags(self) -> set[str]:
        """The names under which `callback_metrics` holds this key."""
        if self.training and not self.is_muted:
            return {self.tag, self.step_tag, self.epoch_tag}
        return {self.tag, self.epoch_tag} if self.on_epoch else set()

    def shares_a_name_with(self, other: Key) -> bool:
        """Tell whether two keys have a name in common, with or without suffixes.

        A Metric's result may yet be split into names below its own, so those count too.
        """
        ours, theirs = ({key.name, key.tag, key.step_tag, key.epoch_tag} for key in (self, other))
        pairs = (self, other), (other, self)
        return bool(ours & theirs) or any(a.metric is not None and b.name.startswith(f"{a.name}/") for a, b in pairs)

    def mute(self) -> None:
        """Stop the key's values from going anywhere, even those that are already captured."""
        self.is_muted = True
        self.on_step = self.on_epoch = self.logger = self.prog_bar = self.shares_steps = self.is_axis = False

    def move_to(self, loader: int | None) -> None:
        """Update the dataloader's index, which can change for a named dataloader."""
        self.loader = loader
        for child in self._children.values():
            child.move_to(loader)

    def child(self, part: str) -> Key:
        """Return the key for one entry of a Metric's vector or dict result."""
        if not part:
            return self
        if part not in self._children:
            self._children[part] = replace(self, name=f"{self.name}/{part}")
            self._children[part].root = self.root
        return self._children[part]


def ends_run(hook: str, run: str | None = None) -> bool:
    """Tell whether the hook is one that ends a `run` of this kind, such as `on_train_end` for "fit".

    Without `run` any kind counts, which suits a hook in which a key has already been accepted.
    """
    return any(hook in hooks for name, hooks in _LAST_HOOKS.items() if run in (name, None))


def is_batch_hook(hook: str) -> bool:
    """Tell whether a hook runs within a batch, and not at the start or end of an epoch or a run."""
    return "batch" in hook or not hook.endswith(("_start", "_end"))
