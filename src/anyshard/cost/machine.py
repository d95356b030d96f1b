"""The hardware of a job in a few figures, measured or described."""

import dataclasses
import math
from dataclasses import dataclass

_USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Link:
    """What one device can move to its peers. Rates are bytes per second, in each direction."""

    latency: float
    bandwidth: float
    sum_bandwidth: float
    """Of an all-reduce, in which each of n ranks moves 2 (n - 1) / n times the tensor."""
    gather_bandwidth: float

    @classmethod
    def plain(cls, latency: float, bandwidth: float) -> "Link":
        return cls(latency, bandwidth, bandwidth, bandwidth)

    def send(self, size: float) -> float:
        return self.latency + size / self.bandwidth

    def all_reduce(self, size: float, ranks: int) -> float:
        return self.latency * math.log2(ranks) + 2 * (ranks - 1) / ranks * size / self.sum_bandwidth

    def reduce_scatter(self, size: float, ranks: int) -> float:
        return self.all_reduce(size / 2, ranks)

    def all_gather(self, size: float, ranks: int) -> float:
        return self.latency * math.log2(ranks) + (ranks - 1) / ranks * size / self.gather_bandwidth


@dataclass(frozen=True)
class Speeds:
    """How fast one rank computes."""

    flops: float
    """Reached by a large matrix product."""
    memory_bandwidth: float
    call_seconds: float
    """What it takes to start one operation."""

    def times(self, factor: float) -> "Speeds":
        return Speeds(self.flops * factor, self.memory_bandwidth * factor, self.call_seconds)


@dataclass(frozen=True)
class Machine:
    """One kind of host. A GPU is a rank's own; a CPU's cores and memory are shared out among the host's ranks."""

    name: str
    on_cpu: bool
    speeds: Speeds
    """Of a GPU, or of one core."""
    memory_bytes: int
    """Of a GPU, or of the host."""
    runtime_bytes: int
    """What a rank needs besides its tensors."""
    within: Link
    between: Link
    devices_per_host: int | None = None
    """None puts all ranks on one host."""
    cores: int = 1
    fixed_threads: int | None = None
    rank_memory_bytes: int | None = None
    """A limit that the user set."""

    def limited_to(self, memory_gib: float | None) -> "Machine":
        return dataclasses.replace(self, rank_memory_bytes=int(memory_gib * 2**30)) if memory_gib else self

    def local_ranks(self, devices: int) -> int:
        return min(devices, self.devices_per_host or devices)

    def threads(self, devices: int) -> int:
        return (self.fixed_threads or max(1, self.cores // self.local_ranks(devices))) if self.on_cpu else 1

    def crowding(self, devices: int) -> float:
        """Return how many threads want each core, if that is more than one."""
        return max(1.0, self.local_ranks(devices) * self.threads(devices) / self.cores) if self.on_cpu else 1.0

    def memory_limit(self, devices: int) -> int:
        sharers = self.local_ranks(devices) if self.on_cpu else 1
        return self.rank_memory_bytes or int(_USABLE_SHARE * self.memory_bytes / sharers)

    def group_link(self, ranks: int, stride: int, devices: int) -> Link:
        """Return the link of the slowest group of that many ranks, `stride` apart, when such groups tile the job."""
        local, span = self.local_ranks(devices), ranks * stride
        if devices <= local or local % span == 0:
            return self.within
        # NCCL runs several rings, so that a group crosses hosts on the network links of all its local members.
        lanes = 1 if self.on_cpu else max(1, min(ranks - 1, local // stride))
        return Link(
            self.between.latency,
            self.between.bandwidth,
            min(self.within.sum_bandwidth, lanes * self.between.sum_bandwidth),
            min(self.within.gather_bandwidth, lanes * self.between.gather_bandwidth),
        )

    def all_to_all(self, size: float, ranks: int, stride: int, devices: int) -> float:
        """Return the time in which each of that many ranks, `stride` apart, deals out `size` bytes among them all."""
        near = min(ranks, max(1, self.local_ranks(devices) // stride))
        inside = self.within.send(size * (near - 1) / ranks)
        return inside if near == ranks else max(inside, self.between.send(size * (ranks - near) / ranks))

    def stage_link(self, sender: int, receiver: int, ranks_per_stage: int, devices: int) -> Link:
        """Return the slowest link between the ranks of two pipeline stages."""
        low, high = min(sender, receiver) * ranks_per_stage, (max(sender, receiver) + 1) * ranks_per_stage - 1
        local = self.local_ranks(devices)
        return self.within if low // local == high // local else self.between
