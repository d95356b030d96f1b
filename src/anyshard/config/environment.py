"""What a process finds around it: its seat in a job of torchrun or srun, and its host. It needs no torch."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from anyshard.errors import InputError


class Seat(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def seat_from_environment(environment: Mapping[str, str]) -> Seat | None:
    """Return None if no launcher started this process as one of a job's ranks."""
    try:
        if "RANK" in environment and "WORLD_SIZE" in environment:
            rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
            # `World` counts by host name where these two are not both given.
            local_rank = int(environment.get("LOCAL_RANK", environment.get("SLURM_LOCALID", 0)))
            return Seat(rank, size, local_rank, int(environment.get("LOCAL_WORLD_SIZE", local_rank + 1)))
        # A batch script itself has SLURM_NTASKS too; only the tasks of a step have this one.
        tasks = environment.get("SLURM_STEP_NUM_TASKS")
        if tasks is None and "SLURM_LOCALID" in environment and "SLURM_STEP_NODELIST" in environment:
            tasks = environment.get("SLURM_NTASKS")
        if int(tasks or 1) > 1:
            # Such as "8(x3),4": the first hosts have the most.
            per_host = environment.get("SLURM_STEP_TASKS_PER_NODE", environment.get("SLURM_NTASKS_PER_NODE", "1"))
            local_size = int(per_host.split(",")[0].split("(")[0])
            return Seat(
                int(environment["SLURM_PROCID"]), int(tasks or 1), int(environment["SLURM_LOCALID"]), local_size
            )
    except (KeyError, ValueError) as error:
        raise InputError(f"the launcher's RANK, WORLD_SIZE or SLURM variables are incomplete ({error}).") from None
    return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory(root: Path = Path("/")) -> int:
    """Return the host's memory in bytes, or the limit of a control group that this process is in, if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = []
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, group in groups:
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    path = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
                    limits.append(int(path.read_text()))
    return min(limits)


def silence_tracer() -> None:
    """PyTorch's profiler would announce each start and stop on stderr."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
