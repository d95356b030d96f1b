"""Which rank orthogonalizes which of Muon's matrices, and in which round. Every rank works out the same answer."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyshard.layout.grid import Layout
from anyshard.optim.matrices import Stack

ROUND_ELEMENTS = 1 << 25
"""The most that a rank holds whole at once, unless a single matrix is larger."""


class Job(NamedTuple):
    stack: Stack
    experts: range

    @property
    def elements(self) -> int:
        return len(self.experts) * self.stack.elements


def share_out(stacks: Sequence[Stack], layout: Layout) -> list[list[list[Job]]]:
    """Return the jobs of each rank, by round.

    A matrix goes to a rank that holds part of it, so an expert that lies whole on a rank never travels. Dense matrices
    go where the experts leave the most time. They are large, so the experts are then dealt again around them.
    """
    holders, largest_first = _Holders(layout), sorted(stacks, key=lambda stack: -stack.flops)
    routed, dense = ([stack for stack in largest_first if stack.of_experts == wanted] for wanted in (True, False))
    expected = _deal(routed, holders, [0] * layout.world_size)
    fixed = _deal(dense, holders, list(map(_flops, expected)))
    around = _deal(routed, holders, list(map(_flops, fixed)))
    return [list(_rounds(first + second)) for first, second in zip(fixed, around)]


def _deal(stacks: Sequence[Stack], holders: "_Holders", loads: list[int]) -> list[list[Job]]:
    """Give each matrix to the holder with the least load, which then grows. Returns the jobs of each rank."""
    jobs: list[list[Job]] = [[] for _ in loads]
    for stack in stacks:
        for experts, ranks in holders.of(stack).items():
            counts, queue = Counter[int](), sorted((loads[rank], rank) for rank in ranks)
            for _ in experts:
                _, rank = queue[0]
                counts[rank] += 1
                loads[rank] += stack.flops
                heapq.heapreplace(queue, (loads[rank], rank))
            # Consecutive experts go to consecutive ranks, which is how ZeRO shards them.
            start = experts.start
            for rank in sorted(counts):
                jobs[rank].append(Job(stack, range(start, start + counts[rank])))
                start += counts[rank]
    return jobs


def _flops(jobs: Sequence[Job]) -> int:
    return sum(len(experts) * stack.flops for stack, experts in jobs)


class _Holders:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._known: dict[object, dict[range, list[int]]] = {}

    def of(self, stack: Stack) -> dict[range, list[int]]:
        """Return each run of a stack's experts with the ranks that hold parts of it."""
        spec = stack.specs[0]
        stages = spec.holders(self._layout) or (0,)
        key = stages, spec.dims[0] if stack.of_experts else None
        if key not in self._known:
            ranks: dict[range, list[int]] = {}
            for rank in range(self._layout.world_size):
                if (at := self._layout.coordinate(rank)).pp in stages:
                    experts = spec.box(self._layout, at).along(0) if stack.of_experts else range(1)
                    ranks.setdefault(experts, []).append(rank)
            self._known[key] = ranks
        return self._known[key]


def _rounds(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """All ranks go from large to small, so that none waits long for another, and equal shapes share a round."""
    filling: list[Job] = []
    room = ROUND_ELEMENTS
    for stack, experts in sorted(jobs, key=lambda job: (-job.stack.flops, job.stack.rows)):
        while experts:
            if filling and room < stack.elements:
                yield filling
                filling, room = [], ROUND_ELEMENTS
            count = max(1, room // stack.elements)
            filling.append(Job(stack, experts[:count]))
            experts, room = experts[count:], room - filling[-1].elements
    if filling:
        yield filling
