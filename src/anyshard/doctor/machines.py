"""Devices and links: do they compute and carry the right values, and is any slower than the rest?"""

import contextlib
import socket
import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import torch

from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.environment import usable_cores
from anyshard.doctor.finding import Finding, in_bytes
from anyshard.layout.grid import Layout
from anyshard.planner.bench import clock
from anyshard.planner.hardware import measure_link
from anyshard.run.execution import device_memory

_SLOW = 0.6
"""Of the median. A step goes at the pace of the slowest."""
_MESSAGE_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}


def check_devices(world: World, dtype: torch.dtype) -> Iterator[Finding]:
    yield from judge_devices(world.host.gather_json(_try_device(world, dtype)))
    if world.size > 1:
        yield Finding("devices", "ok", f"the ranks exchange tensors over {world.backend}")
    yield from (Finding("devices", "warning", text) for text in world.warnings)


def judge_devices(ranks: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    def named(numbers: Sequence[int]) -> str:
        more = f" and {len(numbers) - 4} more" if len(numbers) > 4 else ""
        return ", ".join(f"rank {rank} on {ranks[rank]['host']}" for rank in numbers[:4]) + more

    first, hosts = ranks[0], len({rank["host"] for rank in ranks})
    if wrong := [index for index, rank in enumerate(ranks) if rank["problem"]]:
        yield Finding("devices", "failed", f"{named(wrong)}: {ranks[wrong[0]]['problem']}")
        return
    speed = statistics.median(rank["flops"] for rank in ranks)
    kinds = " and ".join(sorted({rank["device"] for rank in ranks}))
    where = f"{len(ranks)} x {kinds} on {hosts} host{'s' * (hosts > 1)}"
    memory = in_bytes(min(rank["memory"] for rank in ranks))
    yield Finding("devices", "ok", f"{where}, {memory} and {speed / 1e9:,.0f} GFLOP/s each; {first['software']}")
    if other := [index for index, rank in enumerate(ranks) if rank["software"] != first["software"]]:
        text = f"{named(other)}: {ranks[other[0]]['software']}, but rank 0 has {first['software']}; install the same."
        yield Finding("devices", "failed", text)
    if crowded := [index for index, rank in enumerate(ranks) if rank["crowded"]]:
        yield Finding("devices", "warning", f"{named(crowded)}: more ranks or threads than there are devices or cores.")
    elif slow := [index for index, rank in enumerate(ranks) if rank["flops"] < _SLOW * speed]:
        share = min(ranks[index]["flops"] for index in slow) / speed
        yield Finding(
            "devices", "warning", f"{named(slow)}: {share:.0%} of the usual speed, which holds all others up."
        )


def check_links(world: World, layout: Layout) -> Iterator[Finding]:
    """Try the very groups that the layout will use."""
    with contextlib.closing(world.mesh(layout)) as mesh:
        groups = {"tensor-parallel": mesh.tp, "pipeline": mesh.pp, "replica": mesh.copies, "expert-parallel": mesh.ep}
        for name, group in groups.items():
            if group.size > 1:
                right, link = (
                    _sums_right(group, world.device),
                    measure_link(group, world.device, _MESSAGE_BYTES[world.device.type]),
                )
                own = {"ranks": group.ranks, "right": right, "latency": link.latency, "rate": link.sum_bandwidth}
                yield from judge_links(name, world.host.gather_json(own | {"leads": group.rank == 0}))


def judge_links(name: str, ranks: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    if wrong := [rank for rank in ranks if not rank["right"]]:
        yield Finding("links", "failed", f"the {name} ranks {wrong[0]['ranks']} get a wrong sum; check their network.")
        return
    groups = [rank for rank in ranks if rank["leads"]]
    rate, latency = (statistics.median(group[key] for group in groups) for key in ("rate", "latency"))
    yield Finding(
        "links", "ok", f"{name} ranks sum at {rate / 1e9:.2f} GB/s, with a latency of {latency * 1e6:,.0f} µs"
    )
    if (slowest := min(groups, key=lambda group: group["rate"]))["rate"] < _SLOW * rate:
        yield Finding(
            "links", "warning", f"the {name} ranks {slowest['ranks']} sum at {slowest['rate'] / 1e9:.2f} GB/s."
        )


def _sums_right(group: Group, device: torch.device) -> bool:
    # Small whole numbers add up exactly in any order.
    pattern = (torch.arange(1 << 18, device=device) % 251).float()
    return torch.equal(group.all_reduce(pattern + group.rank), pattern * group.size + sum(range(group.size)))


def _try_device(world: World, dtype: torch.dtype) -> dict[str, Any]:
    device, threads = world.device, torch.get_num_threads()
    on_gpu = device.type == "cuda"
    try:
        flops, error = _multiply(device, dtype, 4096 if on_gpu else 512)
        problem = None if error <= 16 * torch.finfo(dtype).eps + 1e-5 else f"a matrix product is off by {error:.2g}."
    except RuntimeError as failure:
        flops, problem = 0.0, f"a matrix product in {dtype} fails: {str(failure).splitlines()[0]}"
    return {
        "host": socket.gethostname(),
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU ({threads} thread{'s' * (threads > 1)})",
        "memory": device_memory(device, world.sharers),
        "software": f"anyshard {version('anyshard')}, torch {torch.__version__}",
        "crowded": world.sharers > 1 if on_gpu else world.core_sharers * threads > usable_cores(),
        "flops": flops,
        "problem": problem,
    }


def _multiply(device: torch.device, dtype: torch.dtype, size: int) -> tuple[float, float]:
    """Return the best speed of a few products, and their error relative to the largest element."""
    left, right = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    # Every element of the product takes part in the check, at the cost of two products with a vector.
    probe = torch.ones(size, dtype=torch.float64)
    expected, seconds = left.double() @ (right.double() @ probe), []
    left, right = left.to(device), right.to(device)
    for _ in range(5):
        started = clock(device)
        product = left @ right
        seconds.append(clock(device) - started)
    error = (product.cpu().double() @ probe - expected).abs().max() / expected.abs().max()
    return 2 * size**3 / min(seconds), float(error)
