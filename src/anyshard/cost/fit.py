"""From the layout flags to a layout and a micro-batch size that suit a model."""

import math

from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.cost.choice import Choice, stages_of
from anyshard.cost.flops import balanced_split
from anyshard.cost.machine import Speeds
from anyshard.cost.memory import CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES, rank_memory
from anyshard.cost.transformer import Workload, estimate_chain
from anyshard.errors import InputError
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout

_ANY_SPEED = Speeds(1.0, 1.0, 0.0)


def replica_count(config: ParallelConfig, world_size: int) -> int:
    if world_size % (config.tp * config.pp):
        hint = "; start them with anyshard.train, anyshard.spawn or torchrun" if world_size == 1 else ""
        raise InputError(
            f"--tp {config.tp} x --pp {config.pp} needs a multiple of {config.tp * config.pp} processes, "
            f"but the job has {world_size}{hint}."
        )
    return world_size // (config.tp * config.pp)


def resolve_layout(config: ParallelConfig, architecture: Architecture, seq_length: int, world_size: int) -> Layout:
    a, tp, pp = architecture, config.tp, config.pp
    for count, what in ((a.num_heads, "attention heads"), (a.ffn_hidden_size, "MLP channels"), (a.vocab_size, "ids")):
        if tp > count:
            raise InputError(f"--tp {tp} is more than the model's {count} {what}; set it to {count} or less.")
    virtual = virtual_stages(config, a.num_layers)
    if pp * virtual > a.num_layers and not config.layer_split:
        stages = f"--pp {pp}" + (f" with {virtual} virtual stages each" if virtual > 1 else "")
        raise InputError(f"{stages} makes more stages than the model's {a.num_layers} layers; use fewer.")
    split = config.layer_split or balanced_split(a, seq_length, pp, virtual)
    if size := config.num_layers_per_virtual_pipeline_stage:
        split = config.layer_split or ((size,) * (pp * virtual) if size * pp * virtual == a.num_layers else split)
    split = config.layer_split or split_with_given_ends(config, a.num_layers) or split
    if sum(split) != a.num_layers or len(split) != pp * virtual or 0 in split[1:-1]:
        raise InputError(
            f"--layer-split {','.join(map(str, split))} must deal out the model's {a.num_layers} layers to "
            f"{pp * virtual} stages; only the first and the last may have none."
        )
    return Layout(tp, pp, replica_count(config, world_size), split)


def split_with_given_ends(config: ParallelConfig, layers: int) -> tuple[int, ...] | None:
    """Return the split that gives the first and last rank what Megatron's flags ask, if they ask and it can be done."""
    pp, virtual = config.pp, virtual_stages(config, layers)
    ends = {0: config.decoder_first_pipeline_num_layers, pp - 1: config.decoder_last_pipeline_num_layers}
    counts = {rank: count for rank, count in ends.items() if count is not None}
    others, rest = [rank for rank in range(pp) if rank not in counts], layers - sum(counts.values())
    if pp == 1 or not counts or rest < 0 or (rest and not others):
        return None
    counts |= {rank: len(share(rest, len(others), place)) for place, rank in enumerate(others)}
    split = tuple(len(share(counts[stage % pp], virtual, stage // pp)) for stage in range(pp * virtual))
    return None if 0 in split[1:-1] else split


def virtual_stages(config: ParallelConfig, layers: int) -> int:
    virtual = 2 if config.pipeline_schedule == "interleaved" and config.pp > 1 else 1
    if config.layer_split:
        virtual = len(config.layer_split) // config.pp
    elif config.num_virtual_stages_per_pipeline_rank:
        virtual = config.num_virtual_stages_per_pipeline_rank
    elif size := config.num_layers_per_virtual_pipeline_stage:
        virtual = max(1, round(layers / (size * config.pp)))
    if virtual > 1 and config.pipeline_schedule == "varuna":
        raise InputError("--pipeline-schedule varuna has no virtual stages; drop them, or choose another schedule.")
    return virtual


def preferred_micro_batch_size(seq_length: int, width: int, on_cpu: bool, pp: int, samples_per_replica: int) -> int:
    """Return the fastest size if memory allows: enough tokens for the multiplies, few enough to fill a pipeline."""
    # A GPU would finish a narrow model's kernels faster than the host can launch them.
    tokens = 1024 if on_cpu else 16384 * min(max(2048 // width, 1), 4)
    size = max(1, tokens // seq_length)
    if pp > 1:
        size = min(size, max(1, samples_per_replica // (4 * pp)))
    return min(size, samples_per_replica)


def estimate_memory(workload: Workload, choice: Choice, global_batch_size: int, on_cpu: bool) -> int:
    """Return the peak of the fullest rank, in bytes."""
    count, samples = choice.micro_batches(global_batch_size)
    size = math.ceil(samples)
    chain = estimate_chain(workload, _ANY_SPEED, on_cpu, choice.layout.tp, choice.sequence_parallel, [size])
    stages = stages_of(chain, choice.layout.layer_split, size, choice.recompute)
    runtime = CPU_RUNTIME_BYTES if on_cpu else GPU_RUNTIME_BYTES
    return max(rank.total for rank in rank_memory(chain, choice, stages, count, on_cpu, runtime))
