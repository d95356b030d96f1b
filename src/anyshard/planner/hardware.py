"""Measuring the links between ranks, and what a process needs besides its tensors."""

import contextlib
import ctypes
import dataclasses
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.cost.machine import Link, Machine
from anyshard.layout.grid import Layout
from anyshard.planner.bench import clock

_REPEATS = 5


def measure_machine(world: World, described: Machine, message_bytes: int) -> Machine:
    """Return the machine with what this job can measure of it. All ranks call this; rank 0 gets the figures.

    message_bytes: the size of a large message.
    """
    local, changes = world.seat.local_size, dict[str, object]()
    # Every rank of the first host talks to its twin on the second at once, so each gets just its share.
    layouts = {"within": Layout(dp=min(local, max(2, described.cores) if described.on_cpu else local))}
    if world.size > local:
        layouts["between"] = Layout(tp=local, dp=2) if world.size >= 2 * local else Layout(dp=2)
        changes["devices_per_host"] = local
    for name, layout in layouts.items():
        if layout.dp > 1:
            ranks = (0, local) if name == "between" and layout.tp == 1 else None
            with contextlib.closing(world.mesh(layout, ranks=ranks)) as mesh:
                if mesh.member:
                    changes[name] = measure_link(mesh.copies, world.device, message_bytes)
                world.host.all_reduce(torch.zeros(1))
    # This communicator stays open in every run. The estimate adds those of a layout.
    world.device_group()
    runtime = _runtime_bytes(world.device) or described.runtime_bytes
    return dataclasses.replace(described, runtime_bytes=runtime, **changes)  # type: ignore[arg-type]


def measure_link(group: Group, device: torch.device, message_bytes: int) -> Link:
    small, large = (torch.zeros(n * group.size, device=device) for n in (1, max(1, message_bytes // 4 // group.size)))

    def seconds(action: Callable[[], object], times: int = 1) -> float:
        rounds = []
        for _ in range(1 + _REPEATS):
            group.all_reduce(small)
            started = clock(device)
            for _ in range(times):
                action()
            rounds.append((clock(device) - started) / times)
        return statistics.median(rounds[1:])

    def there_and_back(tensor: torch.Tensor) -> None:
        if group.rank < 2:
            for sender in (0, 1):
                (group.start_send if group.rank == sender else group.start_receive)(tensor, 1 - group.rank)()

    latency = seconds(lambda: there_and_back(small), times=10) / 2

    def rate(moved: float, took: float) -> float:
        return moved / max(took - latency, took / 2)

    share = large.nbytes * (group.size - 1) / group.size
    return Link(
        latency,
        bandwidth=rate(large.nbytes, seconds(lambda: there_and_back(large)) / 2),
        sum_bandwidth=rate(2 * share, seconds(lambda: group.all_reduce(large))),
        gather_bandwidth=rate(share, seconds(lambda: group.start_all_gather(large)())),
    )


def release_memory(device: torch.device) -> None:
    """Hand freed memory back, so that a rank which waits leaves it to those that measure."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _runtime_bytes(device: torch.device) -> int | None:
    release_memory(device)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free - torch.cuda.memory_allocated(device)
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None
