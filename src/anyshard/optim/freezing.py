"""--freeze: which logical tensors do not change, and where that lets the backward pass stop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from anyshard.config.param_groups import pattern_matches
from anyshard.layout.grid import Layout
from anyshard.layout.specs import INPUT, TensorSpec
from anyshard.state.param import Unit


def is_frozen(patterns: Sequence[str], spec: TensorSpec) -> bool:
    """Whether a pattern takes the tensor, and none that begins with ! spares it."""
    matching = [pattern for pattern in patterns if pattern_matches(pattern.removeprefix("!"), spec.name, spec.role)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def with_frozen(patterns: Sequence[str], specs: Mapping[str, TensorSpec]) -> list[TensorSpec]:
    """Return a model's tensors, with those that the patterns take marked as not trainable."""
    return [replace(spec, trainable=False) if is_frozen(patterns, spec) else spec for spec in specs.values()]


def freeze(patterns: Sequence[str], units: Iterable[Unit]) -> None:
    """Mark the parameters of a model that is built, but has no memory yet.

    One that stacks several tensors, such as query, key and value, has a gradient as long as any of them trains.
    """
    for param in {param for unit in units for param in unit.params}:
        taken = [is_frozen(patterns, slot.spec) for slot in param.slots]
        param.slots = tuple(
            replace(slot, spec=replace(slot.spec, trainable=False)) if frozen else slot
            for slot, frozen in zip(param.slots, taken)
        )
        if all(taken):
            param.frozen = True
            param.parameter.requires_grad_(False)


def first_trained_stage(specs: Iterable[TensorSpec], layout: Layout) -> int:
    """Return the pipeline stage at which the backward pass can stop."""
    return layout.stage_of(first_trained_layer(specs))


def first_trained_layer(specs: Iterable[TensorSpec]) -> int:
    """Return the earliest place at which a trainable tensor is used: a layer, INPUT or OUTPUT."""
    return min((min(spec.used_in, default=INPUT) for spec in specs if spec.trainable), default=INPUT)
