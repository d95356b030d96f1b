"""A user's model as the planner sees it: sections with their sizes, and times estimated from what they did."""

from collections.abc import Mapping, Sequence

from anyshard.cost.layers import LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Speeds
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.own.anatomy import Anatomy


def estimated_costs(
    anatomy: Anatomy, specs: Mapping[str, TensorSpec], dtype: str, speeds: Speeds, sizes: Sequence[int], tp: int
) -> ModelCost:
    sections, narrowing, weights = [], 1.0 if dtype == "float32" else 0.5, anatomy.weights
    held = {name: spec.largest_box(Layout(tp)) for name, spec in specs.items()}
    for index, seen in enumerate(anatomy.sections):
        used = [name for name, weight in weights.items() if index in weight.sections]
        # Work is taken to shrink as the weights do, and half of the activations with it.
        share = sum(held[name] for name in used) / sum(weights[name].numel for name in used) if used else 1.0
        matrices = sum(held[name] < weights[name].numel for name in used if len(weights[name].shape) > 1)
        crossing = seen.output_bytes or anatomy.sections[index - 1].output_bytes
        passes = {}
        for size in sizes:
            forward = size * seen.operations * share / speeds.flops + seen.calls * speeds.call_seconds
            kept, output = (size * narrowing * each for each in (seen.activation_bytes, seen.output_bytes))
            kept *= (1 + share) / 2
            summed = size * narrowing * crossing if matrices else 0.0
            passes[size] = PassCost(
                forward, 2 * forward, forward, kept=kept, working=kept / 2, output=output, summed=summed
            )
        # A weight of several sections counts in its first, except that a chain knows about ties between its ends.
        own = [name for name in used if min(weights[name].sections) == index]
        own += _at_both_ends(anatomy) if index == len(anatomy.sections) - 1 else []
        trainable, sums = [held[name] for name in own if weights[name].trainable], (matrices + 2) // 3
        parameters, largest = sum(held[name] for name in own), max(trainable, default=0)
        sections.append(LayerCost(f"section {index}", parameters, sum(trainable), passes, largest, (sums, sums)))
    return ModelCost(tuple(sections), tied=sum(held[name] for name in _at_both_ends(anatomy)), tp=tp)


def tied_elements(anatomy: Anatomy) -> int:
    return sum(anatomy.weights[name].numel for name in _at_both_ends(anatomy))


def _at_both_ends(anatomy: Anatomy) -> list[str]:
    last = len(anatomy.sections) - 1
    return [name for name, weight in anatomy.weights.items() if last and {0, last} <= weight.sections]
