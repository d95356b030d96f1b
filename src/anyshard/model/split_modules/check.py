"""Comparing a split module with the whole one, in its results and in every gradient."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from anyshard.model.split_modules.cuts import Cut

_SAME_RESULT, _SAME_GRADIENT = 1e-4, 3e-3
_NOISE = 1e-5
"""Of the largest gradient: below it, a gradient may be nothing but rounding."""
_PROBES = 3


class Mismatch(Exception):
    """Says what differs."""


@dataclass
class Trial:
    """What one rank, or the whole module, got from a forward and a backward pass."""

    ranks: int = 1
    rank: int = 0
    outputs: list[Tensor] = field(default_factory=list)
    input_gradients: list[Tensor] = field(default_factory=list)
    prints: dict[str, Tensor] = field(default_factory=dict)
    """[probes]: random projections of each weight's gradient. Those of its parts add up to those of the whole."""
    norms: dict[str, float] = field(default_factory=dict)

    def parameter(self, name: str, whole: Tensor, cut: Cut | None, trainable: bool = True) -> nn.Parameter:
        """Return this rank's part of a weight. Its gradient is dropped as soon as it has been measured."""
        parameter = nn.Parameter(cut.take(whole, self.ranks, self.rank) if cut else whole, trainable)
        if trainable:
            self.prints[name], self.norms[name] = torch.zeros(_PROBES), 0.0
            parameter.register_post_accumulate_grad_hook(partial(self._measure, name, whole.shape, cut))
        return parameter

    def run(self, function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> "Trial":
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        with torch.enable_grad():
            outputs = function([x.clone() for x in leaves])
            terms = [(y * _random(y.shape, index)).sum() for index, y in enumerate(outputs) if y.requires_grad]
            if terms:
                torch.stack(terms).sum().backward()
        self.outputs = [y.detach() for y in outputs]
        self.input_gradients = [torch.zeros(x.shape) if x.grad is None else x.grad for x in leaves]
        return self

    def _measure(self, name: str, shape: torch.Size, cut: Cut | None, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        self.norms[name] += float(gradient.norm())
        for probe in range(_PROBES):
            rest = gradient.float()
            for axis in reversed(range(len(shape))):
                vector = _random(shape[axis : axis + 1], probe * len(shape) + axis)
                if cut and cut.axis == axis:
                    vector = Cut(0, cut.parts).take(vector, self.ranks, self.rank)
                rest = rest @ vector
            self.prints[name][probe] += rest


def compare(whole: Trial, parts: Sequence[Trial], cuts: Mapping[str, Cut]) -> dict[str, bool]:
    """Return, for each unsplit weight that has a gradient, whether that is the sum of the ranks' or the same on all."""
    if any(y.isnan().any() for y in whole.outputs):
        raise Mismatch("it cannot be compared, since even the whole model gives NaN for random weights")
    for part in parts:
        for ours, theirs in zip(part.outputs, whole.outputs, strict=True):
            if ours.shape != theirs.shape:
                raise Mismatch(f"a result has the shape {list(ours.shape)} in place of {list(theirs.shape)}")
            # A mask may hold infinities.
            ours, theirs = (y.double().nan_to_num(torch.nan, 0, 0) for y in (ours, theirs))
            if not _distance(ours, theirs) <= _SAME_RESULT * float(theirs.norm()):
                raise Mismatch("the result differs")
    floor, summed = _NOISE * max(whole.norms.values(), default=0.0), {}
    # The last weight with a wrong gradient is the nearest to the cause.
    for name, expected in reversed(whole.prints.items()):
        allowed, prints = _SAME_GRADIENT * whole.norms[name] + floor, [part.prints[name] for part in parts]
        adds_up = _distance(torch.stack(prints).sum(0), expected) <= allowed
        same = name not in cuts and all(_distance(each, expected) <= allowed for each in prints)
        if not (adds_up or same):
            raise Mismatch(f"the result is right, but the gradient of {name} differs")
        if name not in cuts and adds_up != same:
            summed[name] = adds_up
    for part in parts:
        for ours, theirs in zip(part.input_gradients, whole.input_gradients):
            if not _distance(ours, theirs) <= _SAME_GRADIENT * float(theirs.norm()) + floor:
                raise Mismatch("the result is right, but the gradient of the input differs")
    return summed


def partial_names(summed: Mapping[str, bool], unsplit: Sequence[str]) -> frozenset[str]:
    """Return the weights whose gradient is a sum over the ranks. One that no trial reached is like its namesakes."""
    kinds = {without_numbers(name) for name, verdict in summed.items() if verdict}
    return frozenset(name for name in unsplit if summed.get(name, without_numbers(name) in kinds))


def without_numbers(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def _random(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(1000 + seed))


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.double() - second.double()).norm())
