"""Megatron's two optimizers store no names. This is the order in which each keeps the parameters' state."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from anyshard.checkpoint.megatron.archive import StoredTensor
from anyshard.checkpoint.megatron.arguments import Args, first
from anyshard.checkpoint.megatron.model import MASTER, STORED_STATE_NAMES, StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import TIED_HEAD, Naming, Parameter
from anyshard.checkpoint.megatron.run_state import data_parallel_size, number
from anyshard.checkpoint.megatron.shards import Shard, Sharding

VOCABULARY_MATRICES = ("embedding.weight", "head.weight", TIED_HEAD)
_ALIGNMENT = 64


class RankParameter(NamedTuple):
    """A parameter on a rank."""

    parameter: Parameter
    shard: Shard


class BufferRange(NamedTuple):
    """A range of the distributed optimizer's flat buffer, with the start of each parameter in it."""

    numel: int
    members: list[tuple[int, RankParameter]]


def rank_parameters(
    naming: Naming, sharding: Sharding, split: list[int], pp: int, tp_rank: int, pp_rank: int
) -> list[list[RankParameter]]:
    """Return the parameters of each virtual chunk of a rank in registration order, given each stage's layers."""
    chunks = []
    for stage in range(pp_rank, len(split), pp):
        layers = range(sum(split[:stage]), sum(split[: stage + 1]))
        parameters = naming.stage(layers, stage == 0, stage == len(split) - 1, copy_embedding=pp > 1)
        chunks.append([RankParameter(parameter, sharding.shard(parameter, tp_rank)) for parameter in parameters])
    return chunks


def buckets_of(chunks: Sequence[Sequence[RankParameter]], args: Args, pp_rank: int) -> Iterator[list[BufferRange]]:
    """Yield the buckets of each virtual chunk of a rank, whose parameters are in registration order."""
    limit = None
    if args.get("overlap_grad_reduce") and pp_rank == 0:
        replicas = data_parallel_size(args) * int(args.get("context_parallel_size", 1))
        limit = int(args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * replicas))
        if args.get("ddp_num_buckets"):
            limit = sum(held.shard.numel for chunk in chunks for held in chunk) // int(args["ddp_num_buckets"])
    tied = args.get("pipeline_model_parallel_size", 1) > 1 and not args.get("untie_embeddings_and_output_weights")
    for chunk in chunks:
        buckets, members, end = [], list[tuple[int, RankParameter]](), 0
        for held in reversed(chunk):
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            alone = tied and held.parameter.role in VOCABULARY_MATRICES
            if alone and members:
                buckets.append(BufferRange(start, members))
                members, start = [], 0
            members.append((start, held))
            end = start + held.shard.numel
            if alone or (limit is not None and end >= limit):
                buckets.append(BufferRange(end, members))
                members, end = [], 0
        yield [*buckets, BufferRange(end, members)] if members else buckets
        limit = None


def inner_state(optimizer: Any) -> Mapping[str, Any]:
    """Return the dict with `state` and `param_groups`, which 16-bit and distributed optimizers wrap."""
    if not isinstance(optimizer, dict):
        raise UnreadableStateError("it belongs to several chained optimizers")
    if "fp32_groups_flat" in optimizer:
        raise UnreadableStateError("DeepSpeed's fused fp16 optimizer keeps it in flat buffers")
    inner: Mapping[str, Any] = first(optimizer, "optimizer", "optimizer_state_dict", default=optimizer)
    return inner


def count_steps(inner: Mapping[str, Any]) -> int:
    """Return the updates made so far, wherever this optimizer counts them; 0 if it does not."""
    state = inner.get("state", {})
    counts = [group.get("step") for group in inner.get("param_groups", ())] + [state.get("common_step")]
    counts += [entry.get("step") for entry in islice(state.values(), 1) if isinstance(entry, dict)]
    return max((int(number(count)) for count in counts if count is not None), default=0)


def read_groups(model: StoredModel, optimizer: Any, held: Sequence[RankParameter]) -> None:
    """Add the state of an ordinary optimizer, given a rank's parameters in registration order."""
    inner = inner_state(optimizer)
    groups, state = inner.get("param_groups"), inner.get("state")
    if not groups or state is None or sum(len(group.get("params", ())) for group in groups) != len(held):
        raise UnreadableStateError(f"its parameter groups do not list the {len(held)} parameters of their rank")
    masters = first(optimizer, "fp32_from_fp16_params", "fp32_from_fp16", "fp32_groups")
    for index, members in enumerate(_members(groups, held, model.args)):
        if masters is not None:
            if len(masters[index]) != len(members):
                raise UnreadableStateError("only some of its parameters have master weights")
            for member, tensor in zip(members, masters[index]):
                _add(model, member, MASTER, tensor)
        for member, position in zip(members, groups[index]["params"]):
            if entry := state.get(int(position)):
                model.steps = count_steps(inner) if model.steps is None else model.steps
                for kind in model.states:
                    _add(model, member, kind, entry.get(STORED_STATE_NAMES.get(kind, kind)))


def _members(
    groups: Sequence[Mapping[str, Any]], held: Sequence[RankParameter], args: Args
) -> Iterator[list[RankParameter]]:
    """Yield each group's parameters. Groups divide them by weight decay, and by a decoupled learning rate."""
    decoupled_lr = args.get("decoupled_lr")

    def pool(decays: bool, decoupled: bool) -> Iterator[RankParameter]:
        for member in held:
            apart = decoupled_lr is not None and member.parameter.role in VOCABULARY_MATRICES
            if (len(member.shard.shape) > 1, apart) == (decays, decoupled):
                yield member

    pools = {(decays, decoupled): pool(decays, decoupled) for decays in (True, False) for decoupled in (True, False)}
    for index, group in enumerate(groups):
        # Before wd_mult existed, the last group had the vectors.
        decays = bool(group.get("wd_mult", index < len(groups) - 1))
        own_rate = decoupled_lr not in (None, args.get("lr")) and group.get("max_lr") == decoupled_lr
        members = list(islice(pools[decays, bool(group.get("is_decoupled_lr") or own_rate)], len(group["params"])))
        if len(members) != len(group["params"]):
            raise UnreadableStateError("its parameter groups are not the matrices and the vectors")
        yield members


def _add(model: StoredModel, held: RankParameter, kind: str, tensor: Any) -> None:
    if not isinstance(tensor, StoredTensor) or tensor.shape != held.shard.shape:
        raise UnreadableStateError(f"what should be the {kind} of {held.shard.prefix}{held.parameter.role} is not")
    model.add(held.parameter, held.shard.view(), tensor.load, tensor.dtype, kind)


def flat_states(states: Sequence[str]) -> dict[str, str]:
    """Return what the distributed optimizer calls each kind of state."""
    return {MASTER: "param"} | {kind: STORED_STATE_NAMES.get(kind, kind) for kind in states}


def read_flat_buffers(model: StoredModel, saved: Any, chunks: Sequence[Sequence[RankParameter]], pp_rank: int) -> None:
    """Add the contents of a distrib_optim.pt."""
    if not (isinstance(saved, dict) and saved.get("buckets_coalesced")):
        raise UnreadableStateError("its distrib_optim.pt has a layout from before 2024")
    for index, buckets in enumerate(buckets_of(chunks, model.args, pp_rank)):
        by_dtype = list(saved.get(index, {}).values())
        for kind, name in flat_states(model.states).items():
            flat = by_dtype[0].get(name) if len(by_dtype) == 1 else None
            if not isinstance(flat, StoredTensor) or flat.shape != (sum(bucket.numel for bucket in buckets),):
                raise UnreadableStateError("the buffers in its distrib_optim.pt do not fit the parameters")
            position = flat.offset
            for bucket in buckets:
                for start, held in bucket.members:
                    shape = held.shard.shape
                    _add(model, held, kind, StoredTensor(flat.storage, position + start, shape, (*shape[1:], 1)))
                position += bucket.numel
