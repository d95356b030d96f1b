"""How much memory a rank needs: the one model behind the start-up summary, the micro-batch size and the planner."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.cost.choice import Choice, Stage
from anyshard.cost.sections import Chain
from anyshard.pipeline.schedules import Action, build_schedule

CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES = 330 << 20, 2 << 30
"""Python and PyTorch; on a GPU, the CUDA context, NCCL's buffers and the libraries' workspaces."""
_BUCKET_ELEMENTS = 8_000_000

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
    chain: Chain, choice: Choice, stages: Sequence[Stage], micro_batches: int, on_cpu: bool, runtime_bytes: int
) -> list[Memory]:
    """Return the peak of each pipeline rank. stages: at the size of the largest micro-batch."""
    layout, ranks = choice.layout, []
    for rank, holdings in enumerate(peak_holdings(choice.schedule, layout.pp, layout.virtual, micro_batches)):
        own = stages[rank :: layout.pp]
        parameters, trainable = rank_elements(chain, own, layout.pp)
        activations = _activation_bytes(own, holdings)
        copies = sum(layout.layer_split[rank :: layout.pp]) * chain.layers[0].parameters * chain.copy_bytes
        early, late = _gloo_buffers(chain, choice, own, rank, trainable) if on_cpu else (0.0, 0.0)
        ranks.append(
            Memory(
                weights=parameters * chain.weight_bytes + copies,
                gradients=trainable * 4,
                optimizer=trainable * chain.optimizer_bytes / (layout.dp if choice.shared_optimizer else 1),
                activations=activations,
                buffers=max(early, late - activations),
                runtime=runtime_bytes,
            )
        )
    return ranks


def rank_elements(chain: Chain, own: Sequence[Stage], pp: int) -> tuple[int, int]:
    """Return the parameters of a rank's stages, and the trainable ones. Without a pipeline, tied ones exist once."""
    parameters, trainable = sum(stage.parameters for stage in own), sum(stage.trainable for stage in own)
    return (parameters - chain.tied, trainable - chain.tied_trainable) if pp == 1 else (parameters, trainable)


@functools.lru_cache(maxsize=512)
def peak_holdings(schedule: str, pp: int, virtual: int, micro_batches: int) -> list[set[Holding]]:
    """Return, for each rank, what it holds at the moments when its memory is about to shrink."""
    if schedule == "gpipe":
        return [{(micro_batches, micro_batches, 0) * virtual}] * pp
    if micro_batches > 3 * pp:
        # The other schedules have reached their steady state by then.
        return peak_holdings(schedule, pp, virtual, 3 * pp)
    return [_peaks(actions, pp, virtual) for actions in build_schedule(schedule, pp, virtual, micro_batches)]


def _peaks(actions: list[Action], pp: int, virtual: int) -> set[Holding]:
    kinds = {action.kind for action in actions}
    changes = {"F": ("R" not in kinds, 1, 0), "R": (1, 0, 0), "B": (-1, -1, "W" in kinds), "W": (0, 0, -1)}
    held: list[Holding] = [(0, 0, 0)] * virtual
    peaks, grew = set(), False
    for kind, stage, _ in actions:
        if grew and kind in "BW":
            peaks.add(sum(held, ()))
        (kept, inputs, owed), change = held[stage // pp], changes[kind]
        held[stage // pp] = (kept + change[0], inputs + change[1], owed + change[2])
        grew = max(change) > 0
    return peaks


def _activation_bytes(own: Sequence[Stage], holdings: set[Holding]) -> float:
    sizes = [size for stage in own for size in (stage.cost.kept, stage.input_bytes, stage.cost.deferred)]
    held = max(sum(map(operator.mul, holding, sizes)) for holding in holdings)
    # A rank also has room posted for its next input and its next gradient.
    return held + max(stage.cost.working + stage.input_bytes + stage.cost.output for stage in own)


def _gloo_buffers(chain: Chain, choice: Choice, own: Sequence[Stage], rank: int, trainable: int) -> tuple[float, float]:
    """Return what sums need during the last backward pass, and after it, when the activations are gone.

    A sum on gloo receives its peers' terms into new memory, and two buckets are under way at once.
    """
    pp, dp = choice.layout.pp, choice.layout.dp
    tied = chain.tied_trainable / (dp if choice.shared_optimizer else 1) if pp > 1 and rank in (0, pp - 1) else 0
    received = 4 * (1 if dp == 2 and not choice.shared_optimizer else (dp - 1) / dp)
    last_buckets = min(trainable, _BUCKET_ELEMENTS + max(stage.largest for stage in own))
    return received * min(trainable, 2 * _BUCKET_ELEMENTS), max(4 * tied, received * last_buckets)
