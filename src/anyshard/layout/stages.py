"""What the layout flags say about replicas and pipeline stages."""

from anyshard.config.parallel import ParallelConfig, largest_divisor
from anyshard.errors import InputError
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout


def grid_of(config: ParallelConfig, world_size: int, largest_cp: int | None = None, largest_ep: int = 1) -> Layout:
    """Return the flags' sizes on that many ranks. CP and EP shrink until the ranks and the model allow them."""
    if world_size % config.ranks_per_copy:
        hint = "; start them with anyshard.train, anyshard.spawn or torchrun" if world_size == 1 else ""
        raise InputError(
            f"--tp {config.tp} x --pp {config.pp} needs a multiple of {config.ranks_per_copy} processes, "
            f"but the job has {world_size}{hint}."
        )
    copies = world_size // config.ranks_per_copy
    cp = largest_divisor(copies, min(config.cp, largest_cp or copies))
    ep = largest_divisor(config.tp * copies, min(config.ep, largest_ep))
    return Layout(config.tp, config.pp, copies // cp, cp=cp, ep=ep)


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
