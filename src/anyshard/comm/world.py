"""This process among the processes of a job: its rank, its device and its share of the cores."""

import contextlib
import copy
import ctypes
import os
import re
import sys
from collections.abc import Collection, Sequence
from datetime import timedelta
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from anyshard.comm.attempt import fresh_part
from anyshard.comm.group import Group
from anyshard.comm.handles import can_destroy_handles, new_handle
from anyshard.comm.mesh import Mesh
from anyshard.comm.placement import allow_many_sockets, choose_interface, sharing
from anyshard.config.environment import Seat, seat_from_environment, usable_cores
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError, TrainingError
from anyshard.layout.grid import Layout

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class World:
    """Joins the caller's process group, or makes the one that torchrun or srun describe, or stands alone."""

    def __init__(self, config: ParallelConfig) -> None:
        self.timeout = timedelta(minutes=config.distributed_timeout_minutes)
        allow_many_sockets()
        seat = seat_from_environment(os.environ)
        self.rank, self.size = (seat.rank, seat.size) if seat else (0, 1)
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._owns_default_group = self.size > 1 and not dist.is_initialized()
        if self._owns_default_group:
            self._join()
        self._ranks = tuple(range(self.size))
        """In the default process group."""
        self._handles: list[dist.ProcessGroup] = []
        self._devices: Group | None = None
        self.host = self.new_host_group()
        """All ranks, for CPU tensors and JSON."""
        self.seat = self._find_seat(seat)
        self.device = self.host.together(lambda: choose_device(config, self.seat))
        self.core_sharers = sharing(self.host, _cores()).count
        """The ranks of this host that run on the same cores. srun may have given each its own."""
        on_gpu = self.device.type == "cuda"
        gpu = sharing(self.host, str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else self.rank)
        self.sharers = gpu.count if on_gpu else self.seat.local_size
        """The ranks that share this one's memory: that of its GPU, or of its host."""
        # One rank without a GPU of its own rules NCCL out for all.
        all_on_gpus = self.host.all_reduce(torch.tensor([int(on_gpu)])).item() == self.size
        self.backend = _backend(config, all_on_gpus, gpu.most)
        self.warnings = self._doubts(config, all_on_gpus, gpu.most)
        self._configure_process(config)

    def new_host_group(self) -> Group:
        """Return another group of all ranks, such as a thread needs for itself. All ranks call this together."""
        if self.size == 1:
            return Group(self._ranks)
        self._handles.append(new_handle(self._ranks, self.timeout, "gloo"))
        return Group(self._ranks, self.rank, self._handles[-1])

    def part(self, ranks: Sequence[int]) -> "World | None":
        """Return some ranks as a world of their own, or None on the others. All ranks call this together.

        To make groups in a part of several ranks, see `Sides.catch_up`.
        """
        members = tuple(self._ranks[rank] for rank in ranks)
        handles = [new_handle(members, self.timeout, "gloo")] if len(members) > 1 else []
        if self.rank not in ranks:
            return None
        part = copy.copy(self)
        part.rank, part.size, part._ranks = ranks.index(self.rank), len(members), members
        part._owns_default_group, part._handles, part._devices = False, handles, None
        part.host = Group(members, part.rank, handles[0] if handles else None)
        return part

    def device_group(self) -> Group:
        """Return the group of all ranks for tensors on their devices. All ranks make the first call together."""
        if self._devices is None:
            # Through shared memory all ranks move in step, which pays only if each has a core.
            crowded = self.host.all_reduce(
                torch.tensor([int(self.size > self.seat.local_size or self.core_sharers > usable_cores())])
            ).item()
            self._devices = self.host if crowded or self.device.type != "cpu" else self.host.with_shared_memory()
            if self.backend == "nccl" and self.size > 1:
                self._handles.append(dist.new_group(self._ranks, self.timeout, "nccl"))
                self._devices = Group(self.host.ranks, self.rank, self._handles[-1], "nccl")
                # Only after a collective of all ranks may just some of them exchange tensors.
                self._devices.all_reduce(torch.zeros(1, device=self.device))
        return self._devices

    def mesh(
        self,
        layout: Layout,
        tied_ranks: Collection[tuple[int, ...]] = (),
        ranks: Sequence[int] | None = None,
        sharding: ParallelConfig | None = None,
    ) -> Mesh:
        ranks = [self._ranks[rank] for rank in ranks or range(layout.world_size)]
        everyone = None
        if len(ranks) == self.size > 1:
            # Each further group of all ranks would cost a socket for every rank, or a communicator's memory.
            everyone = self.device_group() if self.backend == "nccl" else self.host, self.host
        return Mesh(
            layout, self.device, ranks, backend=self.backend, timeout=self.timeout, tied_ranks=tied_ranks,
            everyone=everyone, sharding=sharding,
        )  # fmt: skip

    def close(self) -> None:
        while self._handles and can_destroy_handles(self.backend):
            dist.destroy_process_group(self._handles.pop())
        if self._owns_default_group and can_destroy_handles(self.backend):
            dist.destroy_process_group()

    def _join(self) -> None:
        address = _slurm_address() if "MASTER_ADDR" not in os.environ else "env://"
        store, _, _ = next(dist.rendezvous(address, self.rank, self.size, timeout=self.timeout))
        store = fresh_part(store, self.rank, self.size, self.timeout)
        master = os.environ.get("MASTER_ADDR") or urlparse(address).hostname or ""
        choose_interface(store, master, self.size, self.timeout)
        try:
            dist.init_process_group("gloo", None, self.timeout, self.size, self.rank, store)
        except RuntimeError as error:
            raise TrainingError(
                f"rank {self.rank} cannot connect to the other ranks ({' '.join(str(error).split()):.300}). Set "
                "GLOO_SOCKET_IFNAME to the interface over which the hosts reach each other, and check the firewall."
            ) from None

    def _find_seat(self, given: Seat | None) -> Seat:
        """Count by host name whatever the launcher has not said."""
        host = sharing(self.host)
        if given is None or given.size != self.size or "RANK" not in os.environ:
            return Seat(self.rank, self.size, host.index, host.count)
        local_rank = given.local_rank if "LOCAL_RANK" in os.environ or "SLURM_LOCALID" in os.environ else host.index
        return Seat(
            self.rank, self.size, local_rank, given.local_size if "LOCAL_WORLD_SIZE" in os.environ else host.count
        )

    def _doubts(self, config: ParallelConfig, on_gpus: bool, sharers: int) -> list[str]:
        doubts = []
        if config.nproc_per_node not in (None, self.seat.local_size, self.size) and self.size > 1:
            doubts.append(
                f"--nproc-per-node {config.nproc_per_node} has no effect, since the launcher has started "
                f"{self.seat.local_size} process{'es' * (self.seat.local_size > 1)} on this host; have it start one "
                "for each device."
            )
        if on_gpus and sharers > 1 and not config.distributed_backend:
            doubts.append(f"{sharers} ranks share a GPU, so tensors go through host memory over gloo, and not NCCL.")
        return doubts

    def _configure_process(self, config: ParallelConfig) -> None:
        # torchrun sets OMP_NUM_THREADS to 1 unasked, which would leave most cores idle.
        chosen_by_user = "OMP_NUM_THREADS" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        if config.threads or (config.bitwise and self.device.type == "cpu"):
            # Sums round by the number of threads, which --bitwise therefore cannot leave to the number of ranks.
            torch.set_num_threads(config.threads or 1)
        elif self.seat.local_size > 1 and not chosen_by_user:
            torch.set_num_threads(max(1, usable_cores() // self.core_sharers))
        if self.device.type == "cpu":
            _keep_freed_memory()
            return
        torch.cuda.set_device(self.device)
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            # That would also fill every new tensor with NaN, even the pinned ones that activations leave for.
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def choose_device(config: ParallelConfig, seat: Seat) -> torch.device:
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if not gpus and config.device == "cuda":
        raise InputError("--device cuda is given but PyTorch sees no GPU; drop it, or install a CUDA build.")
    return torch.device("cuda", seat.local_rank % gpus) if gpus else torch.device("cpu")


def likely_backend(config: ParallelConfig, seat: Seat, device: torch.device) -> tuple[str, int]:
    """Return what `World` will probably find as its backend and its sharers, without asking any other rank."""
    if device.type != "cuda":
        return "gloo", seat.local_size
    gpus = torch.cuda.device_count()
    # srun may bind one GPU to each task, which then sees only its own.
    sharers = 1 if gpus == 1 and "SLURM_STEP_NUM_TASKS" in os.environ else -(-seat.local_size // gpus)
    return _backend(config, True, sharers), sharers


def _backend(config: ParallelConfig, on_gpus: bool, sharers: int) -> str:
    if not on_gpus:
        return "gloo"
    if sharers > 1 and config.distributed_backend == "nccl":
        raise InputError(f"NCCL needs a GPU per rank, and {sharers} ranks share one; use --distributed-backend gloo.")
    return config.distributed_backend or ("gloo" if sharers > 1 else "nccl")


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and each step then pays for their page faults again."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _slurm_address() -> str:
    """Return a meeting point that all tasks of an srun step derive alike: its first host, and a port from its id."""
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not hosts:
        raise InputError("WORLD_SIZE is set but MASTER_ADDR is not; set it and MASTER_PORT, or start with torchrun.")
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]
    step = int(os.environ.get("SLURM_JOB_ID", 0)) * 31 + int(os.environ.get("SLURM_STEP_ID", 0))
    return f"tcp://{first}:{os.environ.get('MASTER_PORT', 20000 + step % 10000)}"
