"""Dealing layers out to pipeline stages, so that the slowest is as fast as it can be."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Sequence

Split = tuple[int, ...]


def balanced_split(costs: Sequence[float], first: float, last: float, pp: int, virtual: int) -> Split:
    """costs: of each layer. first, last: what the two end stages cost besides."""
    if min(costs) == max(costs):
        unit = costs[0] or 1.0
        return split_layers(len(costs), pp * virtual, first / unit, last / unit, pp)
    loads = list(costs)
    loads[0] += first
    loads[-1] += last
    return partition(loads, pp * virtual)


def split_at(costs: Sequence[float], first: float, last: float, stages: int, cuts: Iterable[int]) -> Split | None:
    """As `balanced_split`, for a model that can be cut only after these numbers of layers. None if they are too few."""
    bounds = sorted({0, *cuts, len(costs)})
    loads = [sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds)]
    if len(loads) < stages:
        return None
    loads[0] += first
    loads[-1] += last
    ends = [bounds[count] for count in itertools.accumulate(partition(loads, stages))]
    return tuple(stop - start for start, stop in itertools.pairwise([0, *ends]))


def cuts_only_at(split: Split, cuts: Iterable[int] | None) -> bool:
    return cuts is None or set(itertools.accumulate(split[:-1])) <= set(cuts)


def split_layers(layers: int, stages: int, first_extra: float, last_extra: float, ranks: int | None = None) -> Split:
    """Deal out equal layers, given what the two end stages cost besides, in layers. The last may get none."""
    ranks = ranks or stages
    split = [1] * (stages - 1) + [int(last_extra < 1)]
    loads = [float(count) for count in split]
    loads[0] += first_extra
    loads[-1] += last_extra
    # Ties go to later ranks and stages, which hold fewer micro-batches at once.
    lightest = [(sum(loads[rank::ranks]), -rank) for rank in range(ranks)]
    heapq.heapify(lightest)
    for _ in range(layers - sum(split)):
        load, rank = lightest[0]
        heapq.heapreplace(lightest, (load + 1, rank))
        stage = min(reversed(range(-rank, stages, ranks)), key=loads.__getitem__)
        split[stage] += 1
        loads[stage] += 1
    return tuple(split)


def partition(costs: Sequence[float], parts: int) -> Split:
    """Cut the costs into that many runs, none empty, with the largest sum as small as can be."""

    def greedy(limit: float) -> list[int]:
        counts, start = list[int](), 0
        while start < len(costs):
            # Each later run needs a cost of its own.
            stop = min(bisect.bisect_right(sums, sums[start] + limit) - 1, len(costs) - parts + len(counts) + 1)
            counts.append(max(min(stop, len(costs)) - start, 1))
            start += counts[-1]
        return counts

    sums = [0.0, *itertools.accumulate(costs)]
    # No run of a greedy cut ends further than one cost above the mean.
    low, high = max(*costs, sums[-1] / parts), (sums[-1] / parts + max(costs)) * (1 + 1e-9)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if len(greedy(middle)) <= parts else (middle, high)
    return tuple(greedy(high))
