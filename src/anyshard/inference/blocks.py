"""Who holds which block of the key-value cache, and which tokens it has. There is no tensor here."""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from anyshard.kernels.paging import BLOCK

_Entry = tuple[tuple[int, ...], int]
"""A block's tokens, and its number."""


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK)


@dataclass(eq=False, slots=True)
class _Block:
    holders: int = 0
    tokens: tuple[int, ...] = ()
    """Those that it has been published with."""
    parent: int = 0
    children: list[_Entry] = field(default_factory=list)
    """The published blocks that go on from this one. Sorted, so that the best match for some tokens is a neighbour."""


class BlockPool:
    """Blocks count from 1; block 0 takes what padding writes. The published ones form a tree of prefixes.

    Whoever holds a block holds all before it, and only its first holder writes to it. A published block that nobody
    holds stays until its place is needed, and the one that has been idle longest goes first: that is always a leaf.
    """

    def __init__(self, first_size: int, keeps: bool) -> None:
        """keeps: grow up to the limit before evicting anything, since later requests will go on from earlier ones."""
        self.size = self.limit = 0
        self._first_size, self._keeps = first_size, keeps
        self._blocks = {_root(long): _Block() for long in (False, True)}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        """How many blocks can still be taken."""
        return len(self._free) + len(self._idle) + max(self.limit - self.size, 0)

    def take(self) -> int:
        """Return an empty block, held once. One must be `available`."""
        if not self._free:
            if self.size < self.limit and (self._keeps or not self._idle):
                self._grow()
            else:
                self._evict()
        number = self._free.pop()
        self._blocks[number] = _Block(holders=1)
        return number

    def hold(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._blocks[number].holders += 1
            self._idle.pop(number, None)

    def release(self, numbers: Sequence[int]) -> None:
        """numbers: in the order of their positions."""
        for number in reversed(numbers):
            block = self._blocks[number]
            block.holders -= 1
            if block.holders:
                continue
            if block.tokens:
                self._idle[number] = None
            else:
                self._free.append(number)

    def publish(self, numbers: Sequence[int], tokens: Sequence[int], length: int, long: bool) -> None:
        """Let others find the first `length` tokens in these blocks. Long and short sequences share nothing."""
        for index in reversed(range(blocks_for(length))):
            number = numbers[index]
            block, own = self._blocks[number], tuple(tokens[index * BLOCK : min((index + 1) * BLOCK, length)])
            if len(own) <= len(block.tokens):
                return
            if block.tokens:
                self._unlist(number)
            block.tokens, block.parent = own, numbers[index - 1] if index else _root(long)
            bisect.insort(self._blocks[block.parent].children, (own, number))

    def match(self, tokens: Sequence[int], long: bool) -> tuple[list[int], int]:
        """Return the blocks that have the longest start of `tokens`, and its length. The last may have more."""
        last, length, frontier = _root(long), 0, [_root(long)]
        for start in range(0, len(tokens), BLOCK):
            wanted = tuple(tokens[start : start + BLOCK])
            # Rows that drew the same tokens have equal blocks, and any of them may lead further.
            found = [pair for number in frontier for pair in _closest(self._blocks[number].children, wanted)]
            common, number = max(found, default=(0, 0))
            if common:
                last, length = number, start + common
            if common < BLOCK:
                break
            frontier = [number for common, number in found if common == BLOCK]
        path = []
        while last > 0:
            path.append(last)
            last = self._blocks[last].parent
        return path[::-1], length

    def _grow(self) -> None:
        size = min(self.limit, max(self._first_size, self.size + self.size // 2, self.size + 1))
        self._free.extend(range(size, self.size, -1))
        self.size = size

    def _evict(self) -> None:
        number, _ = self._idle.popitem(last=False)
        self._unlist(number)
        self._free.append(number)

    def _unlist(self, number: int) -> None:
        block = self._blocks[number]
        siblings = self._blocks[block.parent].children
        del siblings[bisect.bisect_left(siblings, (block.tokens, number))]


def _root(long: bool) -> int:
    return -2 if long else -1


def _closest(children: Sequence[_Entry], wanted: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Yield (leading tokens in common, number) for the blocks equal to `wanted`, and for the one on either side."""
    first = stop = bisect.bisect_left(children, (wanted, 0))
    while stop < len(children) and children[stop][0] == wanted:
        stop += 1
    for tokens, number in children[max(first - 1, 0) : stop + 1]:
        most = min(len(tokens), len(wanted))
        yield next((at for at in range(most) if tokens[at] != wanted[at]), most), number
