"""Machines that are described rather than measured."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from anyshard.config.environment import seat_from_environment, usable_cores, usable_memory
from anyshard.config.parallel import ParallelConfig
from anyshard.config.planner import PlanOptions
from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Link, Machine, Speeds
from anyshard.errors import InputError
from anyshard.planner.memory import CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES
from anyshard.planner.profile import Profile

_MATMUL_EFFICIENCY = 0.7
"""The share of a data sheet's peak that a large matrix product reaches."""
_LINK_EFFICIENCY, _MEMORY_EFFICIENCY = 0.75, 0.8


class Gpu(NamedTuple):
    """From NVIDIA's data sheets of the SXM parts and their DGX hosts. Rates are per GPU and direction."""

    dense_16_bit_tflops: float
    float32_tflops: float
    memory_gib: int
    memory_gb_per_second: float
    nvlink_gb_per_second: float
    network_gb_per_second: float


GPUS = {
    "v100": Gpu(125, 15.7, 32, 900, 150, 6.25),
    "a100": Gpu(312, 19.5, 80, 2039, 300, 25),
    "h100": Gpu(989, 67, 80, 3350, 450, 50),
    "h200": Gpu(989, 67, 140, 4800, 450, 50),
    "b200": Gpu(2250, 75, 179, 7700, 900, 50),
}
_UNKNOWN_GPU = Gpu(150, 40, 24, 800, 16, 3)


def _link(latency: float, gb_per_second: float) -> Link:
    return Link.plain(latency, gb_per_second * 1e9 * _LINK_EFFICIENCY)


def gpu_machine(name: str, dtype: str, devices_per_host: int = 8, memory_bytes: int | None = None) -> Machine:
    """name: any that holds a key of GPUS, such as the one that the driver reports."""
    gpu = next((gpu for key, gpu in GPUS.items() if key in name.lower().replace("-", " ").split()), _UNKNOWN_GPU)
    tflops = gpu.float32_tflops if dtype == "float32" else gpu.dense_16_bit_tflops
    return Machine(
        name,
        on_cpu=False,
        speeds=Speeds(tflops * 1e12 * _MATMUL_EFFICIENCY, gpu.memory_gb_per_second * 1e9 * _MEMORY_EFFICIENCY, 1.5e-5),
        memory_bytes=memory_bytes or gpu.memory_gib << 30,
        runtime_bytes=GPU_RUNTIME_BYTES,
        within=_link(1e-5, gpu.nvlink_gb_per_second),
        between=_link(2.5e-5, gpu.network_gb_per_second),
        devices_per_host=devices_per_host,
    )


def cpu_machine(cores: int, memory_bytes: int, threads: int | None = None) -> Machine:
    """A recent server processor, with gloo over loopback and over 10-gigabit Ethernet."""
    return Machine(
        f"{cores} CPU cores",
        on_cpu=True,
        speeds=Speeds(1e11, 2e10, 1.5e-5),
        memory_bytes=memory_bytes,
        runtime_bytes=CPU_RUNTIME_BYTES,
        within=Link(1e-4, 2.5e9, 1.5e9, 2e9),
        between=Link.plain(3e-4, 1e9),
        cores=cores,
        fixed_threads=threads,
    )


def this_machine(config: ParallelConfig, dtype: str) -> Machine:
    """Describe this host from what it says of itself, with no timing, so that the answer never varies."""
    if config.device == "cuda" or (config.device == "auto" and _has_gpu_driver()):
        import torch

        if torch.cuda.device_count():
            properties = torch.cuda.get_device_properties(0)
            # srun may show each task only its own GPU.
            seat = seat_from_environment(os.environ)
            count = seat.local_size if seat and torch.cuda.device_count() == 1 else torch.cuda.device_count()
            return gpu_machine(properties.name, dtype, count, properties.total_memory)
    return cpu_machine(usable_cores(), usable_memory(), _fixed_threads(config))


def described_machine(options: PlanOptions, config: TrainConfig, dtype: str, profile: Profile | None) -> Machine:
    """Return the profile's machine, or the named one, or this one, with the figures that the flags change."""
    tflops, memory_rate = config.log.peak_tflops, options.memory_gb_per_second
    if profile and (options.machine or memory_rate):
        raise InputError("--machine and --memory-gb-per-second describe a device; drop them, or --profile-file.")
    if profile:
        machine = profile.machine
    elif options.machine or tflops:
        machine = gpu_machine(options.machine or "h100", dtype)
        if tflops:
            # Unless told, memory keeps its pace with arithmetic.
            speeds = machine.speeds.times(tflops * 1e12 * _MATMUL_EFFICIENCY / machine.speeds.flops)
            machine = dataclasses.replace(machine, name=f"{tflops:g} TFLOP/s", speeds=speeds)
    else:
        machine = this_machine(config.parallel, dtype)
    if memory_rate:
        speeds = dataclasses.replace(machine.speeds, memory_bandwidth=memory_rate * 1e9 * _MEMORY_EFFICIENCY)
        machine = dataclasses.replace(machine, speeds=speeds)
    within, between = options.within_host_gb_per_second, options.between_hosts_gb_per_second
    return dataclasses.replace(
        machine,
        within=_link(machine.within.latency, within) if within else machine.within,
        between=_link(machine.between.latency, between) if between else machine.between,
    )


def _fixed_threads(config: ParallelConfig) -> int | None:
    """Return the threads of each process, if the user has set them."""
    asked = os.environ.get("OMP_NUM_THREADS", "") if "TORCHELASTIC_RUN_ID" not in os.environ else ""
    return config.threads or (int(asked) if asked.isdecimal() else 0) or None


def _has_gpu_driver() -> bool:
    """Asking torch would cost a launcher the seconds of its import."""
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))
