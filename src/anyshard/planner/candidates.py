"""What the search chooses among, and what the user has taken out of its hands."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from anyshard.cost.layers import ModelCost, powers_of_two_to
from anyshard.cost.splits import Split, balanced_split, cuts_only_at, split_at
from anyshard.planner.choice import Recompute


@dataclass(frozen=True)
class Fixed:
    """What the user has decided already. None leaves it to the search."""

    tp: int | None = None
    pp: int | None = None
    micro_batch_size: int | None = None
    schedule: str | None = None
    zero: tuple[int, ...] = (0, 1, 2, 3)
    """The stages that it may choose from."""
    sequence_parallel: bool | None = None
    recompute: Recompute | None = None
    shard_size: int | None = None
    cp: int | None = None
    optimizer_offload: bool = False
    activation_offload: bool = False
    may_offload: bool = True
    """Whether both are tried where nothing else fits."""
    ep: int | None = None
    granule: int = 1
    """Micro-batches that are larger than this are multiples of it."""


NOTHING_FIXED = Fixed()


@functools.lru_cache(maxsize=1024)
def whole_blocks(fewest: int, layers: int, offload: bool) -> list[Recompute]:
    some = [Recompute("full", "block", count, offload) for count in range(fewest, layers)]
    return [*some, Recompute("full", offload=offload)]


def divisors(number: int, only: int | None) -> list[int]:
    return [divisor for divisor in ([only] if only else range(1, number + 1)) if number % divisor == 0]


def micro_batch_sizes(samples: int, largest: int) -> list[int]:
    """Return micro-batch sizes about a factor of two apart, each the least that gives its number of micro-batches."""
    return sorted({-(-samples // -(-samples // size)) for size in powers_of_two_to(min(samples, largest))})


def candidate_splits(model: ModelCost, pp: int, virtual: int, samples: float) -> list[Split]:
    """Return the split that balances time and, if it is another, the one that balances parameters."""
    if pp == 1:
        return [(len(model.layers),)]
    seconds = {section: (cost := section.at(samples)).forward + cost.backward for section in model.sections}
    splits = []
    for weights in (seconds, {section: section.parameters for section in model.sections}):
        first, last = (weights[end] if end else 0.0 for end in (model.first, model.last))
        last += sum(weights[layer] for layer in model.trailing)
        costs = [weights[layer] for layer in model.layers]
        if model.cuts is None:
            splits.append(balanced_split(costs, first, last, pp, virtual))
        elif split := split_at(costs, first, last, pp * virtual, model.cuts):
            splits.append(split)
    return list(dict.fromkeys(splits))


def neighbouring_splits(model: ModelCost, split: Split) -> Iterator[Split]:
    """Yield the splits in which one stage has passed one layer to another."""
    least = [int(model.first is None)] + [1] * (len(split) - 2) + [int(model.last is None)]
    for giver, taker in itertools.permutations(range(len(split)), 2):
        other = tuple(count - (stage == giver) + (stage == taker) for stage, count in enumerate(split))
        if split[giver] > least[giver] and cuts_only_at(other, model.cuts):
            yield other
