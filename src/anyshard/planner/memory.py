"""How much memory a rank needs: the one model behind the start-up summary, the micro-batch size and the planner."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyshard.cost.layers import Elements, ModelCost
from anyshard.pipeline.schedules import Action, actions_of_rank, build_schedule
from anyshard.planner.choice import Choice, StageCost
from anyshard.planner.quantized import saved_bytes

CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES = 330 << 20, 2 << 30
"""Python and PyTorch; on a GPU, the CUDA context, the communicator of all ranks and the libraries' workspaces."""
_COMMUNICATOR_BYTES, _LINK_BYTES = 384 << 20, 96 << 20
"""NCCL's buffers, of about 9 MiB for each connection and channel: for a group's collectives, and for a pair's sends."""
_BUCKET_ELEMENTS = 8_000_000
_OFFLOADED_ON_DEVICE = 3 << 24
"""Elements of offloaded optimizer state that pass through the device at once."""

Holding = tuple[int, ...]
"""Three counts for each stage of a rank: the micro-batches of which it holds all activations, the input, and the
deferred gradients."""


class Memory(NamedTuple):
    """One rank's peak, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    """For the sums over replicas and tied weights."""
    runtime: float

    @property
    def total(self) -> int:
        return int(sum(self))


def rank_memory(
    model: ModelCost, choice: Choice, stages: Sequence[StageCost], micro_batches: int, on_cpu: bool, runtime_bytes: int
) -> Iterator[Memory]:
    """Yield the peak of each pipeline rank in turn. stages: at the size of the largest micro-batch."""
    layout = choice.layout
    for rank in range(layout.pp):
        own = stages[rank :: layout.pp]
        parameters, trainable = rank_elements(model, own, layout.pp)
        holdings = peak_holdings(choice.schedule, layout.pp, layout.virtual, micro_batches, rank)
        activations = _activation_bytes(own, holdings)
        routed = routed_elements(own)
        weight_share = _share(choice, parameters, routed.parameters)
        updated = _share(choice, trainable, routed.trainable)
        in_blocks: float = sum(layout.layer_split[rank :: layout.pp]) * model.usual.parameters
        in_blocks += sum(layer.parameters for layer in model.trailing) if rank == layout.pp - 1 else 0
        # Experts that no other rank has are never gathered, and are their own share.
        alone = routed if choice.expert_shards == 1 else Elements()
        whole_weights = parameters - (alone.parameters if choice.zero == 3 else 0)
        whole_gradients = trainable - (alone.trainable if choice.zero >= 2 else 0)
        if choice.zero >= 2 and not choice.keep_gathered:
            # One section is in use, and the next is on its way; of the gradients, the one before.
            section = model.usual.parameters - (model.usual.routed.parameters if alone.parameters else 0)
            passing = section + max(s.largest_unrouted if alone.parameters else s.largest_section for s in own)
            whole_gradients = min(whole_gradients, passing)
            if choice.zero == 3:
                whole_weights, in_blocks = min(whole_weights, passing), min(in_blocks, 2 * section + alone.parameters)
        weights = whole_weights + (weight_share if choice.zero == 3 else 0)
        weight_bytes = weights * model.weight_bytes + in_blocks * model.copy_bytes
        if model.quantized:
            weight_bytes -= saved_bytes(model, choice, own, rank, whole_weights, in_blocks)
        gradients = whole_gradients + (updated if choice.zero >= 2 else 0)
        early, late = (
            _gloo_buffers(model, choice, own, rank, trainable) if on_cpu else (_nccl_buffers(model, choice, rank), 0.0)
        )
        # Exact sums take each gradient in float32 first.
        term = 4 * max(stage.largest for stage in own) if model.gradient_bytes > 4 else 0
        state = updated * model.optimizer_bytes + _more_state_of_ends(model, choice, rank)
        if choice.optimizer_offload:
            state = min(state, _OFFLOADED_ON_DEVICE * model.optimizer_bytes)
        if model.muon:
            # Its matrices come when the activations are gone. NCCL's buffers stay.
            late = max(late, model.muon.working_bytes(layout, rank) + (0 if on_cpu else early))
        yield Memory(
            weights=weight_bytes,
            gradients=gradients * model.gradient_bytes + term,
            optimizer=state,
            activations=activations + (model.quantized.working_bytes if model.quantized else 0),
            buffers=max(early, late - activations),
            runtime=runtime_bytes,
        )


def host_bytes(model: ModelCost, choice: Choice, stages: Sequence[StageCost], micro_batches: int) -> int:
    """Return the most pinned memory that any rank offloads to."""
    layout, most = choice.layout, 0.0
    for rank in range(layout.pp):
        own = stages[rank :: layout.pp]
        updated = _share(choice, rank_elements(model, own, layout.pp)[1], routed_elements(own).trainable)
        state = updated * model.optimizer_bytes + _more_state_of_ends(model, choice, rank)
        holdings = peak_holdings(choice.schedule, layout.pp, layout.virtual, micro_batches, rank)
        kept = max(sum(count * stage.on_host for count, stage in zip(holding[::3], own)) for holding in holdings)
        most = max(most, state * choice.optimizer_offload + kept)
    return int(most)


def rank_elements(model: ModelCost, own: Sequence[StageCost], pp: int) -> tuple[int, int]:
    """Return the parameters of a rank's stages, and the trainable ones. Without a pipeline, tied ones exist once."""
    parameters, trainable = sum(stage.parameters for stage in own), sum(stage.trainable for stage in own)
    return (parameters - model.tied, trainable - model.tied_trainable) if pp == 1 else (parameters, trainable)


def routed_elements(own: Sequence[StageCost]) -> Elements:
    return own[0].routed if len(own) == 1 else Elements(*map(sum, zip(*(stage.routed for stage in own))))


def _share(choice: Choice, elements: float, routed: float) -> float:
    """Return a rank's shard of some elements, among which are the routed experts'."""
    return (elements - routed) / choice.shards + (routed / choice.expert_shards if routed else 0)


def _more_state_of_ends(model: ModelCost, choice: Choice, rank: int) -> float:
    """Under Muon, the embedding and the head have more state than `optimizer_bytes` says."""
    if not (model.muon and model.first and model.last):
        return 0.0
    pp = choice.layout.pp
    ends = model.first.trainable * (rank == 0) + model.last.trainable * (rank == pp - 1)
    return (ends - model.tied_trainable * (pp == 1)) * (8 - model.muon.layer_state_bytes) / choice.shards


def peak_holdings(schedule: str, pp: int, virtual: int, micro_batches: int, rank: int) -> set[Holding]:
    """Return what a rank holds at the moments when its memory is about to shrink."""
    if schedule == "gpipe":
        return {(micro_batches, micro_batches, 0) * virtual}
    # The other schedules have reached their steady state by then.
    micro_batches = min(micro_batches, 3 * pp)
    if schedule == "varuna":
        return _varunas_peaks(pp, micro_batches)[rank]
    return _peaks_of_rank(schedule, pp, virtual, micro_batches, rank)


@functools.lru_cache(maxsize=256)
def _varunas_peaks(pp: int, micro_batches: int) -> list[set[Holding]]:
    return [_peaks(actions, pp, 1) for actions in build_schedule("varuna", pp, 1, micro_batches)]


@functools.lru_cache(maxsize=16384)
def _peaks_of_rank(schedule: str, pp: int, virtual: int, micro_batches: int, rank: int) -> set[Holding]:
    return _peaks(actions_of_rank(schedule, pp, virtual, micro_batches, rank), pp, virtual)


def _peaks(actions: list[Action], pp: int, virtual: int) -> set[Holding]:
    kinds = {action.kind for action in actions}
    keeps, defers = "R" not in kinds, "W" in kinds
    held, peaks, grew = [0] * (3 * virtual), set(), False
    for kind, stage, _ in actions:
        at = stage // pp * 3
        if kind == "F":
            held[at] += keeps
            held[at + 1] += 1
            grew = True
        elif kind == "R":
            held[at] += 1
            grew = True
        else:
            if grew:
                peaks.add(tuple(held))
            if kind == "B":
                held[at] -= 1
                held[at + 1] -= 1
            held[at + 2] += defers if kind == "B" else -1
            grew = defers and kind == "B"
    return peaks


def _activation_bytes(own: Sequence[StageCost], holdings: set[Holding]) -> float:
    sizes = [size for stage in own for size in (stage.cost.kept, stage.input_bytes, stage.cost.deferred)]
    held = max(sum(map(operator.mul, holding, sizes)) for holding in holdings)
    # A rank also has room posted for its next input and its next gradient.
    return held + max(stage.cost.working + stage.input_bytes + stage.cost.output for stage in own)


def _nccl_buffers(model: ModelCost, choice: Choice, rank: int) -> int:
    layout = choice.layout
    at_an_end = rank in (0, layout.pp - 1)
    groups = (layout.tp > 1) + (layout.cp > 1) + (layout.copies > 1) + (layout.pp > 1 and at_an_end and model.tied > 0)
    groups += (choice.zero == 3) + (2 if 1 < choice.shards < layout.copies else 0)
    if layout.ep_copies > 1:
        groups += 1 + (layout.copies > layout.ep_copies) + (choice.zero == 3 and choice.expert_shards > 1)
    neighbours = 0 if layout.pp == 1 else 1 if at_an_end and layout.virtual == 1 else 2
    # Each direction has a communicator of its own.
    return groups * _COMMUNICATOR_BYTES + 2 * neighbours * _LINK_BYTES


def _gloo_buffers(
    model: ModelCost, choice: Choice, own: Sequence[StageCost], rank: int, trainable: int
) -> tuple[float, float]:
    """Return what sums need during the last backward pass, and after it, when the activations are gone.

    A sum on gloo receives its peers' terms into new memory, and two buckets are under way at once.
    """
    pp, copies, size = choice.layout.pp, choice.layout.copies, model.gradient_bytes
    tied = model.tied_trainable / choice.shards if pp > 1 and rank in (0, pp - 1) else 0
    if choice.layout.ep_copies == copies:
        trainable -= int(routed_elements(own).trainable)
    received = size * (1 if copies == 2 and not choice.zero else (copies - 1) / copies)
    if choice.zero >= 2:
        return received * min(trainable, max(stage.largest_section for stage in own)), size * tied
    last_buckets = min(trainable, _BUCKET_ELEMENTS + max(stage.largest for stage in own))
    return received * min(trainable, 2 * _BUCKET_ELEMENTS), max(size * tied, received * last_buckets)
