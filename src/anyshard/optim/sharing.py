"""Which rank orthogonalizes which of Muon's matrices, and in which round. Every rank works out the same answer."""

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

    A matrix goes to a rank that holds part of it, so an expert that lies whole on a rank never travels. Experts have
    the least choice and are dealt first. The dense matrices, largest first, then fill the gaps.
    """
    loads = [0] * layout.world_size
    jobs: list[list[Job]] = [[] for _ in loads]
    holders = _Holders(layout)
    for stack in sorted(stacks, key=lambda stack: (not stack.of_experts, -stack.flops)):
        for experts, ranks in holders.of(stack).items():
            each, extra = divmod(len(experts), len(ranks))
            idlest = set(sorted(ranks, key=loads.__getitem__)[:extra])
            start = experts.start
            # Consecutive experts go to consecutive ranks, which is how ZeRO shards them.
            for rank in ranks if each else sorted(idlest):
                count = each + (rank in idlest)
                jobs[rank].append(Job(stack, range(start, start + count)))
                loads[rank] += count * stack.flops
                start += count
    return [list(_rounds(own)) for own in jobs]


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
