"""The keys that this rank knows, and those that all ranks have agreed on. Keys match by name, never by position."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy

from lightning_logfix._types.keys import SUMS, Key
from lightning_logfix._types.mesh import Mesh


class _NameIndex:
    """Finds the keys that share a name with a given one, at a cost that does not grow with the other keys."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._by_name: dict[str, dict[str, Key]] = {}  # also under "a/" and "a/b/" for "a/b/c"
        for key in keys:
            self.add(key)

    def add(self, key: Key) -> None:
        for name in (*_names(key), *(f"{start}/" for start in _starts(key))):
            self._by_name.setdefault(name, {})[key.id] = key

    def sharing_with(self, key: Key) -> list[Key]:
        """Return the keys that share a name with this one."""
        names = (*_names(key), *_starts(key), *[f"{key.name}/"] * (key.metric is not None))
        found = {other.id: other for name in names for other in self._by_name.get(name, {}).values()}
        return [other for other in found.values() if other.shares_a_name_with(key)]


def _names(key: Key) -> tuple[str, ...]:
    return key.name, key.tag, key.step_tag, key.epoch_tag


def _starts(key: Key) -> list[str]:
    return [key.name[:at] for at, letter in enumerate(key.name) if letter == "/"]


class KeyTable:
    """Keys by id: this rank's own, those from other ranks, and those from a checkpoint."""

    def __init__(self, rank: int = 0, mesh: Mesh | None = None) -> None:
        self.rank, self.mesh = rank, mesh or Mesh()
        self.local: dict[str, Key] = {}
        self.agreed: dict[str, Key] = {}  # the same keys in the same order on all ranks
        self.conflicts: dict[str, str] = {}  # keys that the ranks reduce in different ways, with an account
        self.orders: dict[int, list[str]] = {}  # for each rank, its keys in the order it first logged them
        self.agreements = 0  # rises whenever `agreed`, `orders` or `members` may have changed
        self._all: dict[str, Key] = {}
        self._expired: dict[str, Key] = {}  # no longer listed, but old values may still refer to them
        self._unshared: list[Key] = []
        self._groups: dict[str, list[int] | None] = {}
        self._nested: dict[str, Key] = {}  # by root
        self._names = _NameIndex()
        self.shadowed: set[str] = set()  # the roots of nested modules' keys that have lost their name
        # Hears of such a key, of the one that keeps the name, and of whether the first had been entered.
        self.on_shadowed: Callable[[Key, Key, bool], None] = lambda *_: None
        self.on_added: Callable[[Key], None] = lambda _: None

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._all.values()))  # a copy, as another thread may log a new key

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, Key) and self._all.get(key.id) is key

    def __getitem__(self, key_id: str) -> Key:
        return self._all.get(key_id) or self._expired[key_id]

    def add(self, key: Key) -> None:
        """Enter a key that this rank has logged, and queue it to be sent to the other ranks."""
        self.local[key.id] = self._all[key.id] = key
        self._unshared.append(key)
        self.on_added(key)
        self._claim_name(key)

    def remember(self, key: Key) -> None:
        """Enter a key that this rank has not logged itself."""
        if key.root in self.shadowed:
            key.mute()
            self._expired.setdefault(key.id, key)
        elif self._all.setdefault(key.id, key) is key:
            self._claim_name(key)

    def _claim_name(self, key: Key) -> None:
        self._names.add(key)
        if key.owner:
            self._nested.setdefault(key.root, key)
        elif self._nested:
            for nested in [other for other in self._names.sharing_with(key) if other.root in self._nested]:
                self.shadow(nested, key)

    def rival_of(self, key: Key, among: Iterable[Key] | None = None) -> Key | None:
        """Return the key of another module that has this nested one's name, or None. The outer module's is first."""
        among = (other for other in self._names.sharing_with(key) if other.id in self._all) if among is None else among
        rivals = (k for k in among if k.owner != key.owner and not k.is_muted and k.shares_a_name_with(key))
        return min(rivals, key=lambda rival: bool(rival.owner), default=None)

    def shadow(self, key: Key, winner: Key) -> None:
        """Leave a nested module's key out for the rest of the run, because `winner` has its name."""
        is_news, was_entered = key.root not in self.shadowed, self._nested.pop(key.root, None) is not None
        self.shadowed.add(key.root)
        for known in (key, *self):
            if known.root == key.root:
                known.mute()
                self.local.pop(known.id, None)
                self._expired[known.id] = self._all.pop(known.id, known)
        if is_news:
            self.on_shadowed(key, winner, was_entered)

    def is_logged(self, key_id: str) -> bool:
        """Tell whether any rank has logged the key in this run, as far as the ranks have told each other."""
        return key_id in self.local or key_id in self.agreed

    def expire(self, key: Key) -> None:
        """Stop listing a key from a checkpoint, unless this run has logged it."""
        if not self.is_logged(key.id):
            self._expired[key.id] = key
            self._all.pop(key.id, None)
            self._nested.pop(key.id, None)

    def listed_and(self, ids: Iterable[str]) -> list[Key]:
        """Return the listed keys, and the expired ones among these ids."""
        return [*self, *(self._expired[i] for i in dict.fromkeys(ids) if i in self._expired and i not in self._all)]

    def take_unshared(self) -> list[Key]:
        """Return the keys added since the last call, which the other ranks have yet to get."""
        keys, self._unshared = self._unshared, []
        return keys

    def agree(self, by_rank: list[list[Key]]) -> None:
        """Enter each rank's new keys, and note those that the ranks reduce in different ways.

        All ranks see the same new keys, so they reach the same table and the same conflicts.
        """
        for rank, keys in enumerate(by_rank):
            for key in keys:
                # Copied, because `remember` may mute it, and an agreed key must be the same on all ranks.
                self.remember(copy(key) if key.owner else key)
                self.orders.setdefault(rank, []).append(key.id)
                if key.group is None or self.rank in key.group:
                    self._groups.setdefault(key.id, key.group)
                first = self.agreed.setdefault(key.id, key)
                differs = _meaning(first) != _meaning(key) and not (first.rank_zero_only and key.rank_zero_only)
                if key.owner and (differs or key.is_muted):  # a nested module's call never ends a run
                    self.shadow(first, self.rival_of(key, [*self, *keys]) or first)
                elif differs:
                    self.conflicts.setdefault(key.id, self._account(first, key, rank))
        if any(by_rank):
            self._agree_on_shadows()
            self.agreements += 1

    def _agree_on_shadows(self) -> None:
        """Leave out the nested modules' keys whose name is taken. Of two nested ones, the later gives way.

        Only agreed keys count here, so all ranks decide alike.
        """
        nested = [key for key in self.agreed.values() if key.owner and not key.is_muted]
        names = _NameIndex(self.agreed.values() if nested else ())
        for key in reversed(nested):
            if (winner := self.rival_of(key, names.sharing_with(key))) is not None:
                self.shadow(key, winner)

    def members(self, key: Key, world_size: int) -> Sequence[int]:
        """Return the ranks whose values merge with this rank's, if the key crosses ranks."""
        group = self._groups.get(key.id, key.group)
        if group is None:
            return range(world_size)
        return group if self.rank in group else [self.rank]

    def leaves_copies_out(self, key: Key) -> bool:
        """Tell whether the key is a sum over ranks that share batches, so that equal values must count once.

        No other reduction is changed by a copy.
        """
        return self.mesh.shares_batches and key.reduction in SUMS and self._groups.get(key.id, key.group) is None

    def _account(self, first: Key, other: Key, rank: int) -> str:
        first_rank = min(r for r, ids in self.orders.items() if first.id in ids and r != rank)
        return (
            f"The ranks disagree on how to reduce {first.tag!r} in `{first.hook}`: rank {first_rank} logs it"
            f" {_meaning(first)} ({first.location}), rank {rank} {_meaning(other)} ({other.location})."
            " Pass the same arguments to `self.log` on all ranks, or use two names."
        )


def _meaning(key: Key) -> str:
    if key.metric is not None:
        return "as a Metric object"
    crossing = [level for level, crosses in (("step", key.shares_steps), ("epoch", key.pools)) if crosses]
    return f"with reduce_fx={key.reduction!r} and {' and '.join(crossing) or 'no'} values synced"
