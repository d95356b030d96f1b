"""A user's model as the planner sees it: sections with their sizes, and times estimated from what they did."""

from collections.abc import Sequence

from anyshard.cost.layers import LayerCost, PassCost
from anyshard.cost.machine import Speeds
from anyshard.own.anatomy import Anatomy, Weight


def estimated_sections(anatomy: Anatomy, dtype: str, speeds: Speeds, sizes: Sequence[int]) -> tuple[LayerCost, ...]:
    sections, narrowing = [], 1.0 if dtype == "float32" else 0.5
    for index, seen in enumerate(anatomy.sections):
        passes = {}
        for size in sizes:
            forward = size * seen.operations / speeds.flops + seen.calls * speeds.call_seconds
            kept, output = (size * narrowing * each for each in (seen.activation_bytes, seen.output_bytes))
            passes[size] = PassCost(forward, 2 * forward, forward, kept=kept, working=kept / 2, output=output)
        # A weight of several sections counts in its first, except that a chain knows about ties between its ends.
        own = [weight for weight in anatomy.weights.values() if min(weight.sections) == index]
        own += _at_both_ends(anatomy) if index == len(anatomy.sections) - 1 else []
        trainable = [weight.numel for weight in own if weight.trainable]
        parameters = sum(weight.numel for weight in own)
        sections.append(LayerCost(f"section {index}", parameters, sum(trainable), passes, max(trainable, default=0)))
    return tuple(sections)


def tied_elements(anatomy: Anatomy) -> int:
    return sum(weight.numel for weight in _at_both_ends(anatomy))


def _at_both_ends(anatomy: Anatomy) -> list[Weight]:
    last = len(anatomy.sections) - 1
    return [weight for weight in anatomy.weights.values() if last and {0, last} <= weight.sections]
