"""Bringing Muon's matrices together on the ranks that orthogonalize them, and taking the results back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.routing import Route, find_routes
from anyshard.comm.transfer import RoutedTransfer, offers_of
from anyshard.layout.boxes import Box
from anyshard.optim.matrices import Stack
from anyshard.optim.sharing import Job, share_out
from anyshard.state.param import Held

# A GPU's sums take their order from the address too, so every batch starts on such a bound.
_ALIGNMENT = 256
_PEERS_AT_ONCE = 16


class _Round(NamedTuple):
    gather: RoutedTransfer
    batches: list[Tensor]
    """[matrices, rows, columns] each."""
    scatter: RoutedTransfer


class WholeMatrices:
    """All ranks of the mesh make it and use it together. Its memory exists only during `apply`."""

    def __init__(self, mesh: Mesh, stacks: Sequence[Stack], parts: Sequence[Held], dtype: torch.dtype) -> None:
        """parts: this rank's boxes of the matrices, copies included. dtype: that of the whole ones."""
        shared = share_out(stacks, mesh.layout)
        count = max(map(len, shared))
        # A product's bits may depend on the size of its batch, which under --bitwise must not follow the layout.
        own = [_batched(jobs, alone=mesh.bitwise) for jobs in shared[mesh.rank]]
        size = max((sum(map(_room, batches)) for batches in own), default=0)
        self._memory = torch.empty(size, dtype=dtype, device=mesh.device)
        wholes: list[Held] = []
        views: list[list[Tensor]] = [[] for _ in range(count)]
        for number, batches in enumerate(own):
            start = 0
            for batch in batches:
                memory = self._memory[start : start + sum(job.elements for job in batch)]
                views[number].append(memory.view(-1, batch[0].stack.rows, batch[0].stack.columns))
                for job, place in zip(batch, memory.split([job.elements for job in batch])):
                    wholes += _boxes(job, place)
                start += _room(batch)
        round_of = _round_finder(shared, {part.name for part in parts} | {whole.name for whole in wholes})
        gathers = _transfers(mesh, parts, wholes, count, round_of)
        scatters = _transfers(mesh, wholes, parts, count, round_of)
        self._rounds = list(map(_Round, gathers, views, scatters))
        self._memory.untyped_storage().resize_(0)

    def apply(self, change: Callable[[Tensor], None]) -> None:
        """Have each matrix changed in place on one rank, in a batch of equal ones, and all its parts replaced."""
        self._memory.untyped_storage().resize_(self._memory.nbytes)
        for gather, batches, scatter in self._rounds:
            gather.run()
            for batch in batches:
                change(batch)
            scatter.run()
        self._memory.untyped_storage().resize_(0)


def _batched(jobs: Sequence[Job], alone: bool) -> list[list[Job]]:
    if alone:
        return [[Job(stack, range(expert, expert + 1))] for stack, experts in jobs for expert in experts]
    by_shape = defaultdict(list)
    for job in jobs:
        by_shape[job.stack.rows, job.stack.columns].append(job)
    return list(by_shape.values())


def _room(batch: Sequence[Job]) -> int:
    elements = sum(job.elements for job in batch)
    return elements + -elements % _ALIGNMENT


def _boxes(job: Job, memory: Tensor) -> Iterator[Held]:
    """memory: [job.elements]."""
    start = 0
    for spec in job.stack.specs:
        box = Box.whole(spec.shape)
        box = box.narrow(0, job.experts) if job.stack.of_experts else box
        yield Held(spec.name, box, memory[start : start + box.numel].view(box.size))
        start += box.numel


def _round_finder(shared: Sequence[Sequence[Sequence[Job]]], names: set[str]) -> Callable[[str, Box], int]:
    """Return the function from a box within one job, of one of the named tensors, to that job's round."""
    rounds: dict[tuple[str, int | None], int] = {}
    for own in shared:
        for number, jobs in enumerate(own):
            for stack, experts in jobs:
                for name in (spec.name for spec in stack.specs if spec.name in names):
                    rounds |= {(name, expert if stack.of_experts else None): number for expert in experts}
    return lambda name, box: rounds[name, None] if (name, None) in rounds else rounds[name, box.offset[0]]


def _transfers(
    mesh: Mesh, held: Sequence[Held], wanted: Sequence[Held], count: int, round_of: Callable[[str, Box], int]
) -> list[RoutedTransfer]:
    """Make one reshard plan for all rounds, and return the part of it that each carries out."""
    routes: list[list[Route]] = [[] for _ in range(count)]
    for route in find_routes(mesh.host, offers_of(held), offers_of(wanted)):
        end = held[route.source] if route.sender == mesh.rank else wanted[route.target]
        routes[round_of(end.name, route.box)].append(route)
    peers = min(_PEERS_AT_ONCE, mesh.layout.world_size // mesh.layout.pp)
    return [RoutedTransfer(mesh.world, mesh.host, mesh.device, own, held, wanted, peers=peers) for own in routes]
