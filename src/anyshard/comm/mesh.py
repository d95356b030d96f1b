"""The process groups of one layout."""

import dataclasses
from collections.abc import Collection, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from anyshard.comm.group import Group
from anyshard.comm.handles import can_destroy_handles, new_handle
from anyshard.config.parallel import ParallelConfig
from anyshard.layout.grid import BATCH_AXES, COPY_AXES, Layout


@dataclasses.dataclass(frozen=True)
class Sharing:
    """The ranks that compute with the same weights, and how they share out their state."""

    copies: Group
    """All of them. They add up their gradients."""
    shards: Group
    """Those that share one copy of the sharded state."""
    shard_copies: Group
    """Those that hold the same part of it."""
    gathers: Group
    """`shards` once more, so that NCCL does not queue a block's weights behind another's gradients."""
    zero: int
    """The ZeRO stage in effect."""

    @property
    def is_first(self) -> bool:
        """Whether no earlier rank keeps the same weights as this one."""
        return (self.shard_copies if self.zero == 3 else self.copies).rank == 0

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.copies, self.shards, self.shard_copies, self.gathers


class Mesh:
    """A layout laid over some ranks of the default process group. A process may hold several meshes.

    Every rank of the default group must construct it, in the same order, also those outside `ranks`: there
    `member` is False and nothing else may be used. A mesh of one rank involves no other.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        ranks: Sequence[int] | None = None,
        *,
        backend: str = "gloo",
        timeout: timedelta = timedelta(minutes=10),
        tied_ranks: Collection[tuple[int, ...]] = (),
        everyone: tuple[Group, Group] | None = None,
        sharding: ParallelConfig | None = None,
    ) -> None:
        """ranks: ascending; default: the first ones. tied_ranks: the sets of pipeline ranks that share a weight.

        everyone: groups of just these ranks that exist already, to serve as `world` and `host`. sharding: the flags
        that say how the state is sharded and summed.
        """
        self.layout, self.device, self._timeout = layout, device, timeout
        self._global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = tuple(ranks or ([self._global_rank] if layout.world_size == 1 else range(layout.world_size)))
        self.member = self._global_rank in self.ranks
        self.rank = self.ranks.index(self._global_rank) if self.member else 0
        self.at = layout.coordinate(self.rank)
        self.backend = backend
        self._handles: list[dist.ProcessGroup] = []

        if everyone is None:
            world = self._group([range(layout.world_size)], self.backend)
            everyone = world, world if self.backend != "nccl" else self._group([range(layout.world_size)], "gloo")
        self.world, self.host = everyone
        """All ranks; the second for CPU tensors and JSON."""
        config = sharding or ParallelConfig()
        self.bitwise = config.bitwise
        self.tp = dataclasses.replace(self._group(layout.lines("tp"), self.backend), ordered=config.bitwise)
        self.cp = dataclasses.replace(self._group(layout.lines("cp"), self.backend), ordered=config.bitwise)
        self.batch = self._group(layout.lines(*BATCH_AXES), self.backend)
        """The ranks that get different samples."""
        lines, apart = layout.lines(*COPY_AXES), layout.ep_copies
        # Purposes that come to the same ranks share a group, since each costs NCCL memory.
        self.copies = self.batch if layout.cp == 1 else self._group(lines, self.backend)
        """Those that compute with the same weights, experts apart."""
        self.dense = self.experts = self._sharing(self.copies, lines, config.shards(layout.copies), config.zero)
        self.ep = self._group(_runs(lines, apart), self.backend)
        """Those that send each other tokens for their experts."""
        if apart > 1:
            alike, shards = _strides(lines, apart), config.shards(layout.copies // apart, apart)
            self.experts = self._sharing(self._group(alike, self.backend), alike, shards, config.zero)
        self.in_step = self.dense.zero >= 2 or apart > 1
        """Whether the ranks of `batch` must all run the same number of micro-batches."""
        pipelines = layout.lines("pp")
        self.pp = self._group(pipelines, self.backend)
        """A step does not use it, so under NCCL it takes no memory."""
        self.tied = {
            holders: self._group([[line[index] for index in holders] for line in pipelines], self.backend)
            for holders in sorted(set(tied_ranks))
        }
        if device.type == "cpu" and backend == "gloo":
            self.tp = self.tp.with_shared_memory()
            self.tied = {holders: group.with_shared_memory() for holders, group in self.tied.items()}
        # NCCL runs the transfers of a pair of ranks strictly in order, so each direction needs its own group.
        wraps = (False, True) if layout.virtual > 1 else (False,)
        self._links = {(step, wrap): self._group(pipelines, self.backend) for step in (1, -1) for wrap in wraps}
        if self.member and self.backend == "nccl":
            self._connect()

    def link(self, sender: int, step: int) -> Group:
        """Return the group that carries what pipeline rank `sender` sends forward (step 1) or back (step -1)."""
        return self._links[step, not 0 <= sender + step < self.layout.pp]

    def close(self) -> None:
        while self._handles and can_destroy_handles(self.backend):
            dist.destroy_process_group(self._handles.pop())

    def _sharing(self, copies: Group, lines: Sequence[Sequence[int]], size: int, zero: int) -> Sharing:
        """lines: every set of ranks like `copies`. size: how many of them share one state."""
        if size == 1:
            return Sharing(copies, Group(), copies, Group(), 0)
        runs, shards, shard_copies = _runs(lines, size), copies, Group()
        if size < len(lines[0]):
            shards, shard_copies = self._group(runs, self.backend), self._group(_strides(lines, size), self.backend)
        return Sharing(copies, shards, shard_copies, self._group(runs, self.backend) if zero == 3 else shards, zero)

    def _group(self, sets: Sequence[Sequence[int]], backend: str) -> Group:
        own = Group((self._global_rank,), backend=backend)
        for members in sets:
            ranks = tuple(self.ranks[member] for member in members)
            if len(ranks) > 1:
                handle = new_handle(list(ranks), self._timeout, backend)
                if self._global_rank in ranks:
                    self._handles.append(handle)
                    own = Group(ranks, ranks.index(self._global_rank), handle, backend)
        return own

    def _connect(self) -> None:
        """Use every NCCL group once. A first use blocks until the peers join, which an early receive must not."""
        token, size = torch.zeros(1, device=self.device), self.layout.pp
        sharing = (*self.dense.groups, *self.experts.groups)
        for group in (self.world, self.tp, self.cp, self.ep, *sharing, *self.tied.values()):
            dataclasses.replace(group, ordered=False).all_reduce(token)
        if size > 1:
            for step, wrap in self._links:
                for sender in range(size):
                    if wrap == (not 0 <= sender + step < size):
                        if self.at.pp == sender:
                            self._links[step, wrap].start_send(token, (sender + step) % size)()
                        elif self.at.pp == (sender + step) % size:
                            self._links[step, wrap].start_receive(token, sender)()


def _runs(lines: Sequence[Sequence[int]], size: int) -> list[Sequence[int]]:
    return [line[start : start + size] for line in lines for start in range(0, len(line), size)]


def _strides(lines: Sequence[Sequence[int]], step: int) -> list[Sequence[int]]:
    return [line[start::step] for line in lines for start in range(step)]
