"""Dealing a step's samples out to the ranks that share a batch, and into their micro-batches."""

from collections.abc import Callable
from typing import TypeVar

from anyshard.layout.boxes import share

T = TypeVar("T")


def deal(
    count: int, ranks: int, rank: int, cut: Callable[[range], list[T]], granule: int = 1, filler: T | None = None
) -> list[T]:
    """Return a rank's micro-batches, which `cut` makes of its share of `count` samples.

    granule: that many consecutive samples stay on one rank. filler: keeps the ranks in step, as collectives inside
    a layer need. It is repeated until this rank has as many micro-batches as any.
    """

    def micro_batches(of_rank: int) -> list[T]:
        granules = share(-(-count // granule), ranks, of_rank)
        samples = range(count)[granules.start * granule : granules.stop * granule]
        return cut(samples) if samples else []

    own = micro_batches(rank)
    if filler is not None:
        most = max(len(micro_batches(other)) for other in range(ranks))
        own.extend(filler for _ in range(most - len(own)))
    return own


def even_runs(samples: range, size: int, granule: int = 1) -> list[range]:
    """Cut into the fewest runs of at most `size`, as evenly as can be, at multiples of its divisor `granule`."""
    count = -(-len(samples) // size)
    spans = (share(-(-len(samples) // granule), count, part) for part in range(count))
    return [samples[span.start * granule : span.stop * granule] for span in spans]


def full_runs(samples: range, size: int) -> list[range]:
    """Cut into runs of `size`, and a shorter last one."""
    return [samples[start : start + size] for start in range(0, len(samples), size)]
