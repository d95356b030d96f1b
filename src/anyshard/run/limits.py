"""Refusing a run that cannot fit, before it takes any time or memory."""

import dataclasses
import math

from anyshard.config.environment import usable_memory
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.model.tensors import count_parameters
from anyshard.model.transformer import Transformer
from anyshard.optim.freezing import with_frozen
from anyshard.optim.groups import state_elements
from anyshard.planner.memory import CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES
from anyshard.planner.quantized import mean_bytes
from anyshard.run.execution import Hardware, plan_execution

_DOUBT = 1.25
"""The estimate may be too high by this factor."""
_HOST_BYTES_PER_TOKEN = 96
"""For the micro-batches of two steps."""


def check_fits(config: TrainConfig, model: Transformer, batch_size: int, hardware: Hardware, trains: bool) -> None:
    architecture, seq_length = model.architecture, model.seq_length
    present, parameters = hardware.memory_per_rank, count_parameters(architecture)
    runtime = CPU_RUNTIME_BYTES if hardware.device_type == "cpu" else GPU_RUNTIME_BYTES
    model_ranks = config.parallel.ranks_per_copy
    tokens = -(-batch_size // model.layout(config.parallel, hardware.world_size).dp) * seq_length
    if trains and tokens * _HOST_BYTES_PER_TOKEN > _DOUBT * usable_memory():
        most = usable_memory() // _HOST_BYTES_PER_TOKEN
        raise InputError(
            f"--global-batch-size {batch_size} x --seq-length {seq_length} gives a replica {tokens:,} tokens a step, "
            f"and its host has the memory for {most:,}; lower one of them."
        )

    pinned = plan_execution(config, model, batch_size, hardware).host_bytes if trains else 0
    if pinned > hardware.host_memory_per_rank:
        raise InputError(
            f"offloading needs about {pinned / 2**30:,.1f} GiB of host memory for each process, and each has "
            f"{hardware.host_memory_per_rank / 2**30:,.1f} GiB; shard the state over more hosts, or offload less."
        )
    if pinned and (with_copy := pinned + _snapshot_bytes(config, model, hardware)) > hardware.host_memory_per_rank:
        raise InputError(
            f"offloading and the copy for --async-save need about {with_copy / 2**30:,.1f} GiB of host memory for "
            f"each process, and each has {hardware.host_memory_per_rank / 2**30:,.1f} GiB; drop --async-save."
        )

    def needed(flags: TrainConfig, length: int) -> int:
        if not trains:
            shards = flags.parallel.shards(hardware.world_size // model_ranks) if flags.parallel.zero == 3 else 1
            routed = sum(spec.numel for spec in model.tensors().values() if spec.per_expert)
            apart = model.layout(flags.parallel, hardware.world_size).ep_copies
            elements = (parameters - routed) // shards + routed // max(shards, apart)
            each = mean_bytes(model.tensors().values(), 4 if flags.precision.dtype_name == "float32" else 2)
            return int(elements * each) // model_ranks
        return plan_execution(flags, model.with_length(length), batch_size, hardware).memory_bytes - runtime

    if (total := needed(config, seq_length)) <= _DOUBT * present:
        return
    lean = dataclasses.replace(config.parallel, micro_batch_size=1, recompute_granularity="full")
    replicas = hardware.world_size // model_ranks
    sharded = dataclasses.replace(config.parallel, fsdp=True, shard_size=None, keep_gathered=False)
    if replicas > 1 and config.parallel.zero < 3:
        lean = dataclasses.replace(sharded, micro_batch_size=1, recompute_granularity="full")
    lengths = [seq_length >> halvings for halvings in range(seq_length.bit_length())]
    needs = {length: needed(dataclasses.replace(config, parallel=lean), length) for length in lengths}
    if length := next((length for length in lengths if needs[length] + runtime <= present), None):
        shorter = f" --seq-length {length}" if length < seq_length else ""
        fits = f"it would fit with --micro-batch-size 1 --recompute-granularity full{shorter}"
        fits += " --fsdp" if lean.zero > config.parallel.zero else ""
    elif trains and hardware.device_type != "cpu" and _fits_offloaded(config, lean, model, batch_size, hardware):
        fits = "it would fit with --micro-batch-size 1 --recompute-granularity full --optimizer-cpu-offload"
        fits += " --fsdp" if lean.zero > config.parallel.zero else ""
    else:
        share = present / (needs[1] + runtime)
        fits = (
            f"a model of about {parameters * share / 1e9:.3g} billion parameters would fit, where this one has "
            f"{parameters / 1e9:.3g}. It takes at least {math.ceil(model_ranks / share):,} such devices, for which "
            "`anyshard plan` finds a layout"
            + ("" if architecture.lora or not trains else "; --lora-rank needs fewer")
            + ("; --lora-base-bits 4 needs fewer" if architecture.lora and not architecture.lora.base_bits else "")
        )
    raise InputError(
        f"the run needs about {(total + runtime) / 2**30:,.1f} GiB of memory for each process, and each has "
        f"{present / 2**30:,.1f} GiB; {fits}."
    )


def _snapshot_bytes(config: TrainConfig, model: Transformer, hardware: Hardware) -> int:
    """Return a rank's share of the state that a background save copies, offloaded or not."""
    if not config.checkpoint.async_save:
        return 0
    specs = with_frozen(config.optimizer.frozen, model.tensors())
    state = 0 if config.checkpoint.no_save_optim else state_elements(config.optimizer, specs)
    return 4 * (state + sum(spec.numel for spec in specs if spec.trainable)) // hardware.world_size


def _fits_offloaded(
    config: TrainConfig, lean: ParallelConfig, model: Transformer, batch_size: int, hardware: Hardware
) -> bool:
    offloaded = dataclasses.replace(config, parallel=dataclasses.replace(lean, optimizer_cpu_offload=True))
    execution = plan_execution(offloaded, model, batch_size, hardware)
    return execution.memory_bytes <= hardware.memory_per_rank and execution.host_bytes <= hardware.host_memory_per_rank
