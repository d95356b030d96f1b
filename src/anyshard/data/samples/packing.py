"""Best-fit-decreasing packing, a whole length at a time, so that its cost follows the lengths and not their number."""

import bisect

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items in row order, and where each row begins among them ([rows + 1]).

    Items of length 0 are left out. Rows are ordered by their first item, so any run of rows is a fair sample.
    """
    # Items of equal length are often neighbours in the file, such as one task's; shuffling keeps them apart.
    shuffled = np.random.RandomState(0).permutation(np.flatnonzero(lengths))
    small = lengths.astype(np.uint16 if capacity < 1 << 16 else np.int64)
    by_length = shuffled[np.argsort(small[shuffled], kind="stable")]
    counts = np.bincount(lengths, minlength=1)
    row_of = np.full(len(lengths), -1)
    rooms = _Rooms()
    rows, end = 0, len(by_length)
    for length in np.flatnonzero(counts[1:])[::-1] + 1:
        items, end = by_length[end - counts[length] : end], end - counts[length]
        while len(items):
            room = rooms.tightest(length) or capacity
            each = room // length
            wanted = -(-len(items) // each)
            if room == capacity:
                chosen, rows = np.arange(rows, rows + wanted), rows + wanted
            else:
                chosen = rooms.take(room, wanted)
            placed = min(len(items), len(chosen) * each)
            row_of[items[:placed]] = chosen.repeat(each)[:placed]
            items = items[placed:]
            full, rest = divmod(placed, each)
            rooms.put(room - each * length, chosen[:full])
            rooms.put(room - rest * length, chosen[full:])
    kept = np.flatnonzero(lengths)
    first = np.full(rows, len(lengths))
    np.minimum.at(first, row_of[kept], kept)
    keys = first[row_of[kept]]
    order = np.argsort(keys, kind="stable")
    return kept[order], np.append(np.flatnonzero(np.diff(keys[order], prepend=-1)), len(kept))


class _Rooms:
    """The open rows, by the room left in them."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._rows: dict[int, list[np.ndarray]] = {}

    def tightest(self, length: int) -> int | None:
        place = bisect.bisect_left(self._sizes, length)
        return self._sizes[place] if place < len(self._sizes) else None

    def put(self, room: int, rows: np.ndarray) -> None:
        if room and len(rows):
            if room not in self._rows:
                bisect.insort(self._sizes, room)
            self._rows.setdefault(room, []).append(rows)

    def take(self, room: int, most: int) -> np.ndarray:
        groups = self._rows[room]
        rows = groups.pop()
        if len(rows) > most:
            groups.append(rows[most:])
        if not groups:
            del self._rows[room]
            self._sizes.remove(room)
        return rows[:most]
