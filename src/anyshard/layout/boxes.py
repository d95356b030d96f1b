"""Boxes: rectangular parts of a logical tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def along(self, axis: int) -> range:
        return range(self.offset[axis], self.offset[axis] + self.size[axis])

    def narrow(self, axis: int, span: range) -> "Box":
        """Return this box with one axis set to `span`, in the logical tensor's coordinates."""
        return Box(
            (*self.offset[:axis], span.start, *self.offset[axis + 1 :]),
            (*self.size[:axis], len(span), *self.size[axis + 1 :]),
        )

    def intersect(self, other: "Box") -> "Box | None":
        offset = tuple(map(max, self.offset, other.offset))
        size = tuple(
            min(a + m, b + n) - start
            for a, m, b, n, start in zip(self.offset, self.size, other.offset, other.size, offset)
        )
        return Box(offset, size) if all(length > 0 for length in size) else None

    def subtract(self, other: "Box") -> list["Box"]:
        """Return disjoint boxes that cover what this box has and `other` lacks."""
        common = self.intersect(other)
        if common is None:
            return [self] if self.numel else []
        parts, rest = [], self
        for axis in range(len(self.size)):
            outer, inner = rest.along(axis), common.along(axis)
            sides = range(outer.start, inner.start), range(inner.stop, outer.stop)
            parts += [rest.narrow(axis, side) for side in sides if side]
            rest = rest.narrow(axis, inner)
        return parts

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index that picks this box out of an array that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, b, n in zip(self.offset, outer.offset, self.size))

    def cut_flat(self, start: int, stop: int) -> Iterator["Box"]:
        """Yield boxes that cover this box's elements `start` to `stop` in row-major order, each one contiguous."""
        if start >= stop:
            return
        if not self.size:
            yield self
            return
        row = Box(self.offset[1:], self.size[1:])
        while start < stop:
            index, skip = divmod(start, row.numel)
            if rows := 0 if skip else (stop - start) // row.numel:
                yield Box((self.offset[0] + index, *row.offset), (rows, *row.size))
                start += rows * row.numel
            else:
                end = min(row.numel, skip + stop - start)
                for part in row.cut_flat(skip, end):
                    yield Box((self.offset[0] + index, *part.offset), (1, *part.size))
                start += end - skip


def share(total: int, parts: int, index: int) -> range:
    """Return part `index` of `total` items dealt as evenly as possible; earlier parts take the remainder."""
    each, extra = divmod(total, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))
