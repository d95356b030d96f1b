"""Finding out, from a few passes over a few samples, how a model can be split and what would change its result."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, Role, TensorSpec
from anyshard.own.batches import Batch, Examples
from anyshard.own.draws import Axes, Draws
from anyshard.own.observe import Observer
from anyshard.own.runner import Runner, tensors_in

_SAME = 1e-5
_LOOKED_AT = 200
_RECORD_KEYS = {"event", "iteration", "grad_norm", "learning_rate", "consumed_samples", "tokens", "step_seconds"}
_RECORD_KEYS |= {*Layout().record(), "set", "skipped", "loss_scale"}


@dataclass(frozen=True)
class ObservedSection:
    """The part of a model between two cut points. The figures are for one sample's forward pass in float32."""

    operations: float
    activation_bytes: int
    output_bytes: int
    calls: int
    """Of PyTorch's operators, for any number of samples."""


@dataclass(frozen=True)
class Weight:
    """A parameter or a persistent buffer."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    sections: frozenset[int]
    is_parameter: bool
    trainable: bool
    changes: bool
    """The forward pass updates it, like a batch norm's statistics."""
    reused: bool
    """Its gradient may arrive in several parts for one micro-batch."""
    is_table: bool = False
    """Its rows are looked up, as an nn.Embedding's are."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def spec(self, name: str) -> TensorSpec:
        role: Role = "buffer" if not self.is_parameter else "matrix" if len(self.shape) > 1 else "bias"
        role = "table" if self.is_table and self.is_parameter else role
        uses = sorted(self.sections) * (2 if self.reused else 1)
        return TensorSpec(name, tuple(map(Dim, self.shape)), role, trainable=self.trainable, used_in=tuple(uses))


@dataclass(frozen=True)
class Anatomy:
    sections: tuple[ObservedSection, ...]
    weights: Mapping[str, Weight]
    metrics: tuple[str, ...]
    axes: Mapping[bool, Axes]
    """For training (True) and for evaluation."""
    weight: float
    """A typical sample's loss weight."""
    mixes: str | None
    """Why the result depends on which samples share a micro-batch, if it does."""


@dataclass(frozen=True)
class _Pass:
    seen: Observer
    metrics: dict[str, float]
    weight: float
    changed: set[str]


def metrics_of(result: Any) -> dict[str, Tensor]:
    """Return the scalars in what a task's loss function returned, "loss" first."""
    values = result if isinstance(result, Mapping) else {"loss": result}
    loss = values.get("loss")
    if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f'the model returned {got}; it must return its mean loss as a scalar, or a dict with that under "loss". '
            "To keep the loss out of the model, give the task `loss=lambda model, batch: ...`."
        )
    return {"loss": loss} | {
        key: value for key, value in values.items() if isinstance(value, Tensor) and not value.ndim
    }


@torch.no_grad()
def examine(runner: Runner, examples: Examples) -> Anatomy:
    """runner: with the whole model in it, which is left unchanged."""
    numbers = scored_numbers(examples)
    axes, pairs = {}, {}
    for training in (False, True):
        runner.set_mode(training)
        pairs[training] = two = _watch(runner, examples.batch(numbers[:1] * 2), {})
        three = _watch(runner, examples.batch(numbers[:1] * 3), {}).seen.draws if two.seen.draws else {}
        axes[training] = {site: _axis(shape, three.get(site, shape)) for site, shape in two.seen.draws.items()}
    batches = [examples.batch(part) for part in (numbers[:2], numbers[2:], numbers)]
    first, second, both = (_watch(runner, batch, axes[True]) for batch in batches)
    passes = [first, second, both, *pairs.values()]
    if len(cuts := {len(each.seen.cut_bytes) for each in passes}) > 1:
        raise InputError(
            f"the model passes {min(cuts)} cut points in one call and {max(cuts)} in another; "
            "it must pass the same ones for every batch, in training and in evaluation."
        )
    seen, count = both.seen, len(numbers)
    sections = tuple(
        ObservedSection(
            seen.operations[index] / count, seen.result_bytes[index] // count, size // count, seen.calls[index]
        )
        for index, size in enumerate([*seen.cut_bytes, 0])
    )
    metrics = tuple(name for name in both.metrics if all(name in each.metrics for each in passes))
    if taken := _RECORD_KEYS.intersection(metrics):
        raise InputError(f"the model returns a metric named {min(taken)}, which the metrics file uses; rename it.")
    weights = _weights(runner, passes)
    _check_split(runner, batches[0], axes[True], weights, len(sections), first.metrics["loss"])
    return Anatomy(sections, weights, metrics, axes, both.weight / count, _why_mixed(runner, first, second, both))


def scored_numbers(examples: Examples) -> list[int]:
    numbers: list[int] = []
    for number in range(_LOOKED_AT):
        numbers += [number] if examples.batch([number]).weight else []
        if len(numbers) == 5:
            return numbers
    raise InputError(f"the task's loss_weight is 0 for nearly all of the first {_LOOKED_AT} samples; check it.")


def _copy_of_state(runner: Runner) -> dict[str, Tensor]:
    return {name: t if isinstance(t, torch.nn.Parameter) else t.clone() for name, t in runner.resting.items()}


def _watch(runner: Runner, batch: Batch, axes: Axes) -> _Pass:
    state = _copy_of_state(runner)
    versions, seen = {name: tensor._version for name, tensor in state.items()}, Observer(batch, axes, state)
    result = runner.run(range(sys.maxsize), batch, (), state, seen, seen.watch)
    changed = set()
    for name, before in runner.resting.items():
        if isinstance(before, torch.nn.Parameter):
            if before._version != versions[name] or state[name] is not before:
                raise InputError(f"the forward pass changes the parameter {name}; leave that to the optimizer.")
        elif state[name].shape != before.shape:
            raise InputError(f"the forward pass resizes the buffer {name}; register it with persistent=False.")
        elif not torch.isclose(state[name], before, rtol=0, atol=0, equal_nan=True).all():
            changed.add(name)
    return _Pass(seen, {name: float(value) for name, value in metrics_of(result).items()}, batch.weight, changed)


def _axis(for_two: tuple[int, ...], for_three: tuple[int, ...]) -> int | None:
    return next((axis for axis, (two, three) in enumerate(zip(for_two, for_three)) if two != three), None)


def _weights(runner: Runner, passes: list[_Pass]) -> dict[str, Weight]:
    used = {name: set().union(*(each.seen.sections_of[name] for each in passes)) for name in runner.resting}
    lookups = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    tables = {id(part.weight) for part in runner.module.modules() if isinstance(part, lookups)}
    weights = {}
    for name, tensor in runner.resting.items():
        sections = frozenset(used[name] or _sections_of_relatives(name, used))
        changes = any(name in each.changed for each in passes)
        if changes and len(sections) > 1:
            raise InputError(
                f"the forward pass updates the buffer {name}, and sections {sorted(sections)} all use it; "
                "give each its own, or drop the cut points between them."
            )
        reused = len(sections) > 1 or any(name in each.seen.recomputed for each in passes)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        trainable = is_parameter and tensor.requires_grad
        weights[name] = Weight(
            tuple(tensor.shape), tensor.dtype, sections, is_parameter, trainable, changes, reused, id(tensor) in tables
        )
    if not any(weight.trainable for weight in weights.values()):
        raise InputError("the model has no parameter that requires a gradient; unfreeze some.")
    return weights


def _sections_of_relatives(name: str, used: Mapping[str, set[int]]) -> set[int]:
    """Place a tensor that the first samples did not need, such as an idle expert, with its nearest module's others."""
    prefix = name
    while prefix := prefix.rpartition(".")[0]:
        if sections := {section for other in used if other.startswith(prefix + ".") for section in used[other]}:
            return sections
    return {0}


def _check_split(
    runner: Runner, batch: Batch, axes: Axes, weights: Mapping[str, Weight], count: int, expected: float
) -> None:
    """Run each section as a stage of its own would, whatever the layout is today."""
    state, result = _copy_of_state(runner), None
    for section in range(count):
        own = {name: tensor for name, tensor in state.items() if section in weights[name].sections}
        try:
            result = runner.run(range(section, section + 1), batch, tensors_in(result), own, Draws(batch, axes))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the code before cut point {section} fails when its tensors hold only zeros, as they do on later "
                f"stages ({type(error).__name__}: {error}); it must not rely on their values."
            ) from error
    if _differ(loss := float(metrics_of(result)["loss"]), expected):
        raise InputError(
            f"the model's loss is {expected:.6g} in one piece but {loss:.6g} section by section. Either a value goes "
            "around a cut point (from .item(), or written into a tensor), or the model draws random numbers from "
            "something other than PyTorch's default generator."
        )


def _why_mixed(runner: Runner, first: _Pass, second: _Pass, both: _Pass) -> str | None:
    for name, part in runner.module.named_modules():
        if isinstance(part, _BatchNorm) and (part.training or not part.track_running_stats):
            return f"{name} is a batch norm"
    mean = (first.metrics["loss"] * first.weight + second.metrics["loss"] * second.weight) / (
        first.weight + second.weight
    )
    if _differ(mean, both.metrics["loss"]):
        return (
            f"five samples have a loss of {both.metrics['loss']:.6g} together but {mean:.6g} in two parts (if it is "
            "a mean over something other than samples, give the task a loss_weight)"
        )
    return None


def _differ(value: float, expected: float) -> bool:
    return abs(value - expected) > _SAME * max(abs(expected), 0.01)
