"""anyshard's own order. Any sample is found in constant time, and nothing depends on the length of the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Protocol

from anyshard.data.sample import Sample
from anyshard.data.samples.rows import Pool

_MASK = (1 << 64) - 1
_ROUNDS = 8


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def permuted(index: int, size: int, seed: int, epoch: int) -> int:
    """Return entry `index` of a random permutation of range(size): a Feistel network, with cycle walking."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    key, low = _mix(_mix(_mix(seed) + epoch) + size), (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(_ROUNDS):
            left, right = right, (left + _mix(key ^ (right << 8 | turn))) & low
        index = left << half | right
        if index < size:
            return index


@dataclass(frozen=True)
class Epochs:
    """A pool, pass after pass, each in a new order."""

    pool: Pool
    seed: int
    first_shuffled: int = 0
    """Earlier passes keep the pool's own order."""
    check: Callable[[], None] = lambda: None
    """Raises if the pool's files have changed."""

    def __getitem__(self, number: int) -> Sample:
        self.check()
        epoch, index = divmod(number, len(self.pool))
        shuffled = epoch >= self.first_shuffled
        return self.pool.sample(permuted(index, len(self.pool), self.seed, epoch) if shuffled else index, epoch)


class Mixture(Protocol):
    """Whose turn each sample of a blend is."""

    def locate(self, number: int) -> tuple[int, int]:
        """Return the source of a sample, and how many of that source's samples came before it."""

    def counts(self, number: int) -> list[int]:
        """Return each source's part of the first `number` samples."""


class EvenMixture:
    """Halves the sources again and again, and deals between the halves in exact proportion.

    With whole-number weights, each run of sum(weights) samples holds exactly `weight` samples of every source.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._sums = [Fraction(0)]
        for weight in weights:
            self._sums.append(self._sums[-1] + Fraction(str(weight)))

    def _left(self, number: int, low: int, middle: int, high: int) -> int:
        sums = self._sums
        return int(number * (sums[middle] - sums[low]) / (sums[high] - sums[low]) + Fraction(1, 2))

    def locate(self, number: int) -> tuple[int, int]:
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._left(number, low, middle, high)
            if self._left(number + 1, low, middle, high) > before:
                number, high = before, middle
            else:
                number, low = number - before, middle
        return low, number

    def counts(self, number: int) -> list[int]:
        def deal(number: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [number]
            middle = (low + high) // 2
            left = self._left(number, low, middle, high)
            return deal(left, low, middle) + deal(number - left, middle, high)

        return deal(number, 0, len(self._sums) - 1)


@dataclass(frozen=True)
class Blend:
    """From global sample `origin` on, the mixture draws on the streams, each from its own entry of `starts`."""

    streams: Sequence[Epochs]
    mixture: Mixture
    origin: int
    starts: Sequence[int]
    sources: Sequence[str] = ()
    """The streams' paths, which their samples are marked with."""

    def __getitem__(self, number: int) -> Sample:
        if number < self.origin:
            raise IndexError(f"sample {number} precedes the change of blend at sample {self.origin}")
        source, before = self.mixture.locate(int(number) - self.origin)
        sample = self.streams[source][self.starts[source] + before]
        return replace(sample, source=self.sources[source]) if self.sources else sample

    def consumed(self, number: int) -> list[int]:
        return [start + count for start, count in zip(self.starts, self.mixture.counts(max(number - self.origin, 0)))]


class BlendHead(Sequence[Sample]):
    """The first `size` samples of a blend."""

    def __init__(self, blend: Blend, size: int) -> None:
        self._blend, self._size, self.sources = blend, size, blend.sources

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:  # type: ignore[override]
        numbers = range(self._size)[index]
        return [self._blend[number] for number in numbers] if isinstance(numbers, range) else self._blend[numbers]
