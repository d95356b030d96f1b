"""Recurrent states that were set aside. A state cannot be taken back to an earlier token, so only these are shared."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Snapshot:
    length: int
    """The tokens that the states have read."""
    layers: dict[int, Any] = field(default_factory=dict)
    """Filled by the pass that saves it."""


class Snapshots:
    """Beyond `limit`, the one that has not been used for longest goes."""

    def __init__(self) -> None:
        self.limit = 1
        self._kept: OrderedDict[tuple[bool, tuple[int, ...]], Snapshot] = OrderedDict()

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, tokens: Sequence[int], long: bool) -> Snapshot | None:
        """Return an empty snapshot to fill, or None if these tokens have one."""
        key = long, tuple(tokens)
        if key in self._kept:
            return None
        while len(self._kept) >= self.limit:
            self._kept.popitem(last=False)
        self._kept[key] = Snapshot(len(tokens))
        return self._kept[key]

    def longest(self, tokens: Sequence[int], long: bool, excluded: Collection[Snapshot]) -> Snapshot | None:
        """Return the one that has read the longest start of `tokens`."""
        wanted = tuple(tokens)
        for key, snapshot in sorted(self._kept.items(), key=lambda item: -item[1].length):
            if snapshot not in excluded and key == (long, wanted[: snapshot.length]):
                self._kept.move_to_end(key)
                return snapshot
        return None
