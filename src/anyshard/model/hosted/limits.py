"""Refusing by name what a class of `transformers` cannot do."""

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, HEAD_BIAS, anatomy_of, kind_of
from anyshard.model.hosted.probes.forms import draws_of
from anyshard.model.hosted.probes.manner import manner_of
from anyshard.model.hosted.probes.splitting import can_recompute


def check_flags(a: Architecture, seq_length: int, config: TrainConfig) -> None:
    assert a.hosted is not None
    hosted, manner, data = a.hosted, manner_of(a.hosted, seq_length), config.data
    if not config.run.skip_train:
        draws_of(hosted, seq_length)
        if hosted.config.get("output_router_logits") and hosted.config.get("router_aux_loss_coef", 1):
            raise InputError(
                f"the config.json of {kind_of(hosted)} asks for a balancing loss by output_router_logits, and the "
                "class's own would depend on the micro-batch size; add --moe-aux-loss-coeff 0 to train without one."
            )
    if not manner.packed and data.reset_attention_mask != data.reset_position_ids:
        raise InputError(
            f"{kind_of(hosted)} counts each example's positions from its start, since {manner.why_unpacked}; "
            "give --reset-attention-mask and --reset-position-ids together, or neither."
        )
    weights = anatomy_of(hosted).weights
    rows = weights.get(HEAD, weights[EMBEDDING]).shape[0]
    for name, weight in weights.items() if a.vocab_size > rows else ():
        by_token = weight.role in ("table", "buffer") and weight.shape[:1] == (rows,)
        if by_token and name not in (EMBEDDING, HEAD, HEAD_BIAS):
            raise InputError(
                f"{kind_of(hosted)} has a row for each token in {weight.paths[0]} too, which cannot grow; "
                "use tokens that its vocabulary already has."
            )


def check_layout(hosted: Hosted, seq_length: int, config: ParallelConfig, largest_tp: int) -> None:
    name = kind_of(hosted)
    if config.tp > largest_tp:
        fix = f"set it to {largest_tp} or less" if largest_tp > 1 else "use --fsdp or --pp"
        raise InputError(f"--tp {config.tp} is more than the class of {name} can be split into; {fix}.")
    if config.sequence_parallel and config.tp > 1:
        raise InputError(f"--sequence-parallel needs the built-in layers, and {name} runs its own; drop it.")
    if config.recompute == "selective":
        raise InputError(
            f"selective recomputation needs the built-in layers, and {name} runs its own; "
            "use --recompute-granularity full."
        )
    if config.recompute and config.recompute_method != "block" and config.recompute_num_layers > 1:
        raise InputError(
            f"{name} is computed again one block at a time; drop --recompute-num-layers, or add "
            "--recompute-method block."
        )
    if config.recompute and not can_recompute(hosted, seq_length):
        raise InputError(
            f"the blocks of {name} change what they are given, so they cannot be computed again; "
            "drop --recompute-granularity, and lower --micro-batch-size."
        )
