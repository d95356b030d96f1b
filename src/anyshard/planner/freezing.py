"""What --freeze saves: the gradients and state of frozen tensors, and the backward pass below all that trains."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from anyshard.cost.layers import LayerCost, ModelCost
from anyshard.layout.grid import Layout
from anyshard.layout.specs import INPUT, OUTPUT, TensorSpec
from anyshard.optim.freezing import first_trained_layer, with_frozen


def frozen_costs(costs: ModelCost, patterns: Sequence[str], specs: Mapping[str, TensorSpec]) -> ModelCost:
    """Return the costs of a model, of any kind, once the patterns have frozen some of its tensors."""
    layout, count, after = Layout(costs.tp, cp=costs.cp, ep=costs.ep), len(costs.layers), with_frozen(patterns, specs)
    lowest = min(first_trained_layer(after), count)
    lost: dict[int, list[TensorSpec]] = {}
    for spec in after:
        if specs[spec.name].trainable and not spec.trainable:
            for place in {min(layer, count) for layer in spec.used_in}:
                lost.setdefault(place, []).append(spec)

    def frozen(section: LayerCost, place: int) -> LayerCost:
        sizes = [(spec.largest_box(layout), spec.per_expert) for spec in lost.get(place, [])]
        return _without(section, sum(n for n, _ in sizes), sum(n for n, routed in sizes if routed), place < lowest)

    tied_is_frozen = any({INPUT, OUTPUT} <= set(spec.used_in) for spec in lost.get(INPUT, []))
    return dataclasses.replace(
        costs,
        first=costs.first and frozen(costs.first, INPUT),
        layers=tuple(frozen(layer, place) for place, layer in enumerate(costs.layers)),
        # Further layers on the last stage are priced with the head.
        last=costs.last and frozen(costs.last, count),
        tied_is_frozen=tied_is_frozen,
    )


@functools.lru_cache(maxsize=1024)
def _without(section: LayerCost, elements: int, routed: int, below_all: bool) -> LayerCost:
    """Cached, so that layers which are frozen alike stay one kind."""
    trainable = max(section.trainable - elements, 0)
    share = trainable / max(section.trainable, 1)
    passes = {}
    for size, cost in section.passes.items():
        if below_all:
            idle = dict.fromkeys(("backward", "weights", "recompute", "selective", "kept", "freed", "deferred"), 0.0)
            passes[size] = cost._replace(**idle, working=max(cost.working, cost.kept))
        else:
            backward = cost.backward - (1 - share) * cost.weights
            passes[size] = cost._replace(
                backward=backward, weights=share * cost.weights, deferred=share * cost.deferred
            )
    return dataclasses.replace(
        section,
        trainable=trainable,
        largest=min(section.largest, trainable),
        routed=section.routed._replace(trainable=max(section.routed.trainable - routed, 0)),
        passes=passes,
    )
