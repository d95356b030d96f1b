"""Megatron's two optimizers store no names. This is the order in which each keeps the parameters' state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from anyshard.checkpoint.megatron.archive import StoredTensor
from anyshard.checkpoint.megatron.arguments import Args, first
from anyshard.checkpoint.megatron.model import (
    MASTER,
    STORED_STATE_NAMES,
    StoredModel,
    UnreadableStateError,
    muon_states,
)
from anyshard.checkpoint.megatron.names import EXPERT_BIAS, TIED_HEAD, Naming, Parameter
from anyshard.checkpoint.megatron.run_state import chain_of, data_parallel_size, number
from anyshard.checkpoint.megatron.shards import Shard, Sharding
from anyshard.checkpoint.megatron.variants import expert_parallel_sizes

VOCABULARY_MATRICES = ("embedding.weight", "head.weight", TIED_HEAD)
_ALIGNMENT = 64


class RankParameter(NamedTuple):
    """A parameter on a rank."""

    parameter: Parameter
    shard: Shard

    @property
    def is_expert(self) -> bool:
        return self.parameter.expert is not None

    @property
    def takes_muon(self) -> bool:
        return len(self.shard.shape) > 1 and self.parameter.role not in VOCABULARY_MATRICES

    def decays(self, args: Args) -> bool:
        if args.get("apply_wd_to_qk_layernorm") or args.get("no_weight_decay_cond_type") == "apply_wd_to_qk_layernorm":
            # Megatron goes by the names, and Transformer Engine's for the latent norm does not have the word.
            latent = ("query_latent_norm",) if args.get("transformer_impl") == "local" else ()
            if self.parameter.module in ("query_norm", "key_norm", *latent):
                return True
        return len(self.shard.shape) > 1


class BufferRange(NamedTuple):
    """A range of the distributed optimizer's flat buffer, with the start of each parameter in it."""

    numel: int
    members: list[tuple[int, RankParameter]]


def rank_parameters(
    naming: Naming,
    sharding: Sharding,
    split: list[int],
    pp: int,
    tp_rank: int,
    pp_rank: int,
    ep_rank: int = 0,
    depth_stage: int = -1,
) -> list[list[RankParameter]]:
    """Return the parameters of each virtual chunk of a rank in registration order, given each stage's layers."""
    chunks, experts = [], sharding.experts_of(ep_rank)
    for stage in range(pp_rank, len(split), pp):
        layers, depths = range(sum(split[:stage]), sum(split[: stage + 1])), stage == depth_stage % len(split)
        listed = naming.stage(layers, stage == 0, stage == len(split) - 1, pp > 1, experts, depths)
        chunks.append([RankParameter(p, sharding.shard(p, tp_rank)) for p in listed if p.role != EXPERT_BIAS])
    return chunks


def buffers_of(chunks: Sequence[Sequence[RankParameter]], args: Args, pp_rank: int) -> list[list[list[BufferRange]]]:
    """Return the buckets of each buffer of each distributed optimizer of a rank. Under EP the last has experts."""
    apart = expert_parallel_sizes(args)[0] > 1
    dense = list(buckets_of(chunks, args, pp_rank, lambda held: not (apart and held.is_expert)))
    chain = [dense[:1], dense[1:]] if args.get("overlap_param_gather_with_optimizer_step") else [dense]
    if apart:
        chain.append(list(buckets_of(chunks, args, pp_rank, lambda held: held.is_expert)))
    return [[buckets for buckets in buffers if buckets] for buffers in chain]


class DataGroup(NamedTuple):
    """The replicas among which one distributed optimizer shards its buffers."""

    link: int | None
    """That optimizer's place in the chain, if there are several."""
    number: int
    buffers: list[list[BufferRange]]

    @property
    def prefix(self) -> str:
        chained = "" if self.link is None else f"chained_{self.link}."
        return f"{chained}optimizer.distributed.dp_group_idx_{self.number}"


def data_groups(
    naming: Naming, sharding: Sharding, args: Args, split: list[int], pp: int, depth_stage: int = -1
) -> Iterator[DataGroup]:
    """Yield those of all ranks. They are numbered by tensor rank, then expert rank, then pipeline rank."""
    tp, etp, ep = sharding.tp, sharding.etp, sharding.ep
    for pp_rank in range(pp):
        for rank in range(max(tp, etp * ep if ep > 1 else 0)):
            chunks = rank_parameters(naming, sharding, split, pp, rank, pp_rank, rank // etp % ep, depth_stage)
            chain = buffers_of(chunks, args, pp_rank)
            for link, buffers in enumerate(chain):
                has_experts = ep > 1 and link == len(chain) - 1
                if rank < (ranks := etp * ep if has_experts else tp):
                    yield DataGroup(link if len(chain) > 1 else None, pp_rank * ranks + rank, buffers)


def buckets_of(
    chunks: Sequence[Sequence[RankParameter]],
    args: Args,
    pp_rank: int,
    takes: Callable[[RankParameter], bool] = lambda held: True,
) -> Iterator[list[BufferRange]]:
    """Yield the buckets of each virtual chunk of a rank, whose parameters are in registration order."""
    limit = None
    if args.get("overlap_grad_reduce") and pp_rank == 0:
        replicas = data_parallel_size(args) * int(args.get("context_parallel_size", 1))
        limit = int(args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * replicas))
        if args.get("ddp_num_buckets"):
            limit = sum(held.shard.numel for chunk in chunks for held in chunk) // int(args["ddp_num_buckets"])
    copied: tuple[str, ...] = () if args.get("untie_embeddings_and_output_weights") else VOCABULARY_MATRICES
    if args.get("mtp_num_layers"):
        copied = ("embedding.weight",)
    for chunk in chunks:
        buckets, members, end = [], list[tuple[int, RankParameter]](), 0
        for held in filter(takes, reversed(chunk)):
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            alone = args.get("pipeline_model_parallel_size", 1) > 1 and held.parameter.role in copied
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
        raise UnreadableStateError("it is stored in an unknown form")
    if "fp32_groups_flat" in optimizer:
        raise UnreadableStateError("DeepSpeed's fused fp16 optimizer keeps it in flat buffers")
    inner: Mapping[str, Any] = first(optimizer, "optimizer", "optimizer_state_dict", default=optimizer)
    return inner


def count_steps(optimizer: Any) -> int:
    """Return the updates made so far, wherever an optimizer or a chain of them counts them; 0 if none does."""
    return max((_own_steps(inner_state(link)) for link in chain_of(optimizer)), default=0)


def _own_steps(inner: Mapping[str, Any]) -> int:
    state = inner.get("state", {})
    counts = [group.get("step") for group in inner.get("param_groups", ())] + [state.get("common_step")]
    counts += [entry.get("step") for entry in islice(state.values(), 1) if isinstance(entry, dict)]
    return max((int(number(count)) for count in counts if count is not None), default=0)


def read_groups(model: StoredModel, optimizer: Any, held: Sequence[RankParameter]) -> None:
    """Add the state of an ordinary optimizer or a chain of them, given a rank's parameters in registration order."""
    chain = [(link, inner_state(link)) for link in chain_of(optimizer)]
    groups = [group for _, inner in chain for group in inner.get("param_groups") or ()]
    listed = sum(len(group.get("params", ())) for group in groups)
    if not groups or any(inner.get("state") is None for _, inner in chain) or listed != len(held):
        raise UnreadableStateError(f"its parameter groups do not list the {len(held)} parameters of their rank")
    with_muon = model.optimizer == "muon"
    of_groups = _members(groups, held, model.args, with_muon)
    for link, inner in chain:
        masters = first(link, "fp32_from_fp16_params", "fp32_from_fp16", "fp32_groups")
        for index, (group, members) in enumerate(zip(inner["param_groups"], of_groups)):
            if masters is not None:
                if len(masters[index]) != len(members):
                    raise UnreadableStateError("only some of its parameters have master weights")
                for member, tensor in zip(members, masters[index]):
                    _add(model, member, MASTER, tensor)
            for member, position in zip(members, group["params"]):
                if entry := inner["state"].get(int(position)):
                    model.steps = count_steps(optimizer) if model.steps is None else model.steps
                    for kind in muon_states(member.takes_muon) if with_muon else model.states:
                        _add(model, member, kind, entry.get(STORED_STATE_NAMES.get(kind, kind)))


def _members(
    groups: Sequence[Mapping[str, Any]], held: Sequence[RankParameter], args: Args, with_muon: bool
) -> Iterator[list[RankParameter]]:
    """Yield each group's parameters. Groups divide them by decay, a decoupled rate, expert parallelism and Muon."""
    decoupled_lr, experts_apart = args.get("decoupled_lr"), any(group.get("is_expert_parallel") for group in groups)
    pools: dict[tuple[bool, ...], list[RankParameter]] = {}
    for member in held:
        decoupled = decoupled_lr is not None and member.parameter.role in VOCABULARY_MATRICES
        kind = member.decays(args), decoupled, experts_apart and member.is_expert, with_muon and member.takes_muon
        pools.setdefault(kind, []).append(member)
    left = {kind: iter(members) for kind, members in pools.items()}
    for index, group in enumerate(groups):
        own_rate = decoupled_lr not in (None, args.get("lr")) and group.get("max_lr") == decoupled_lr
        kind = (
            bool(group.get("wd_mult", index < len(groups) - 1)),  # Before wd_mult, the last group had the vectors.
            bool(group.get("is_decoupled_lr") or own_rate),
            bool(group.get("is_expert_parallel")),
            with_muon and "betas" not in group,
        )
        members = list(islice(left.get(kind, ()), len(group["params"])))
        if len(members) != len(group["params"]):
            raise UnreadableStateError("its parameter groups are not the matrices and the vectors")
        yield members


def _add(model: StoredModel, held: RankParameter, kind: str, tensor: Any) -> None:
    if not isinstance(tensor, StoredTensor) or tensor.shape != held.shard.stored_shape:
        raise UnreadableStateError(f"what should be the {kind} of {held.shard.prefix}{held.parameter.role} is not")
    model.add(held.parameter, held.shard.view(), tensor.load, tensor.dtype, kind)


def flat_states(states: Sequence[str]) -> dict[str, str]:
    """Return what the distributed optimizer calls each kind of state."""
    return {MASTER: "param"} | {kind: STORED_STATE_NAMES.get(kind, kind) for kind in states}


def read_flat_buffers(model: StoredModel, saved: Any, chunks: Sequence[Sequence[RankParameter]], pp_rank: int) -> None:
    """Add the contents of a distrib_optim.pt. Of a chain, it has only the states whose first replica wrote it."""
    chain, states = buffers_of(chunks, model.args, pp_rank), saved if isinstance(saved, list) else [saved]
    if len(states) != len(chain):
        raise UnreadableStateError(f"its distrib_optim.pt holds {len(states)} optimizers, not {len(chain)}")
    for state, buffers in zip(states, chain):
        if state is not None and buffers:
            _read_buffers(model, state, buffers)


def _read_buffers(model: StoredModel, saved: Any, buffers: list[list[BufferRange]]) -> None:
    if not (isinstance(saved, dict) and saved.get("buckets_coalesced")):
        raise UnreadableStateError("its distrib_optim.pt has a layout from before 2024")
    for index, buckets in enumerate(buffers):
        by_dtype = list(saved.get(index, {}).values())
        for kind, name in flat_states(model.states).items():
            flat = by_dtype[0].get(name) if len(by_dtype) == 1 else None
            if not isinstance(flat, StoredTensor) or flat.shape != (sum(bucket.numel for bucket in buckets),):
                raise UnreadableStateError("the buffers in its distrib_optim.pt do not fit the parameters")
            position = flat.offset
            for bucket in buckets:
                for start, held in bucket.members:
                    shape = held.shard.stored_shape
                    _add(model, held, kind, StoredTensor(flat.storage, position + start, shape, (*shape[1:], 1)))
                position += bucket.numel
