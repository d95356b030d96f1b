"""What a class of `transformers` costs, estimated from what its stand-in computes and keeps."""

import dataclasses
from collections.abc import Mapping, Sequence

from anyshard.config.hosted import Hosted
from anyshard.cost.layers import LayerCost, ModelCost, PassCost
from anyshard.layout.specs import INPUT, OUTPUT, TensorSpec
from anyshard.model.costs import Estimator
from anyshard.model.hosted.probes.manner import manner_of
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.probes.work import Work, kinds_of, work_of
from anyshard.model.hosted.runner import BEFORE

_MOST_CALLS = 400
"""The stand-in loops over its experts, where the real model multiplies by all at once."""


def layer_work(hosted: Hosted, seq_length: int) -> list[Work]:
    """Return each layer's, over all its calls."""
    works, calls = work_of(hosted, seq_length), trace_of(hosted).calls
    totals = [Work() for _ in range(max(calls) + 1)]
    for section, layer in enumerate(calls):
        summed = map(sum, zip(dataclasses.astuple(totals[layer]), dataclasses.astuple(works[section])))
        totals[layer] = dataclasses.replace(Work(*summed), hidden=works[section].hidden)
    return totals


def block_names(hosted: Hosted, seq_length: int) -> list[str]:
    """Name each call of a block by its kind."""
    kinds = kinds_of(hosted, manner_of(hosted, seq_length))
    distinct = list(dict.fromkeys(kinds))
    return ["block" if len(distinct) == 1 else f"block of kind {distinct.index(kind)}" for kind in kinds]


def hosted_costs(estimator: Estimator, specs: Mapping[str, TensorSpec], sizes: Sequence[int], fp8: bool) -> ModelCost:
    a, length, layout = estimator.architecture, estimator.seq_length, estimator.layout
    assert a.hosted is not None
    by_place: dict[int, list[TensorSpec]] = {}
    for spec in specs.values():
        for place in {spec.used_in[0], *({OUTPUT} & set(spec.used_in))}:
            by_place.setdefault(place, []).append(spec)

    def section(name: str, place: int, passes: Mapping[int, PassCost], sums: tuple[int, int]) -> LayerCost:
        elements = [(spec.largest_box(layout), spec.trainable) for spec in by_place.get(place, [])]
        trainable = [count for count, trains in elements if trains]
        total, largest = sum(count for count, _ in elements), max(trainable, default=0)
        return LayerCost(name, total, sum(trainable), passes, largest, sums if layout.tp > 1 else (0, 0))

    def passes(work: Work, place: int) -> dict[int, PassCost]:
        own = [spec for spec in by_place.get(place, []) if spec.role == "matrix"]
        held, whole = sum(spec.largest_box(layout) for spec in own), sum(spec.numel for spec in own)
        return {size: _pass(estimator, work, size * length, held, held / whole if whole else 1) for size in sizes}

    names, calls = block_names(a.hosted, length), trace_of(a.hosted).calls
    blocks: dict[str, LayerCost] = {}
    layers = []
    for layer, work in enumerate(layer_work(a.hosted, length)):
        name = names[calls.index(layer)] if layer in calls else "idle block"
        if name not in blocks:
            blocks[name] = section(name, layer, passes(work, layer), (2, 2))
        layers.append(blocks[name])
    before = dataclasses.replace(work_of(a.hosted, length)[BEFORE], hidden=work_of(a.hosted, length)[0].hidden)
    return ModelCost(
        layers=tuple(layers),
        first=section("embedding", INPUT, passes(before, INPUT), (1, 0)),
        last=section("head", OUTPUT, estimator.head(sizes).passes, (1, 0)),
        tied=sum(spec.largest_box(layout) for spec in specs.values() if {INPUT, OUTPUT} <= set(spec.used_in)),
        tp=layout.tp,
        cuts=None if len(cuts := trace_of(a.hosted).cuts) > a.num_layers else cuts,
        weight_bytes=estimator.element_bytes,
        copy_bytes=(8 if estimator.on_cpu else 2) if fp8 else 0,
    )


def _pass(estimator: Estimator, work: Work, tokens: int, held: int, share: float) -> PassCost:
    """held: the elements of this rank's matrices. share: their part of the whole, and so of the work."""
    element, trains = estimator.element_bytes, estimator.architecture.lora is None
    hidden = tokens * work.hidden * element
    unsplit = min(4 * work.hidden, work.kept)
    kept = max(tokens * (unsplit + (work.kept - unsplit) * share) * element, hidden)
    product = estimator.seconds(tokens * work.products * share, held * element + kept, 8)
    weights = product + estimator.seconds(0, 8 * held, 8) if trains else 0.0
    mixing = estimator.seconds(2 * tokens * work.mixing * share, 0, 8)
    rest = estimator.seconds(0, 4 * kept, min(work.calls, _MOST_CALLS))
    return PassCost(
        forward=product + mixing + rest,
        backward=product + weights + 2.5 * mixing + 2 * rest,
        recompute=product + mixing + rest,
        weights=weights,
        kept=kept,
        working=kept / 2,
        deferred=kept if trains else 0.0,
        output=hidden,
        summed=hidden,
    )
