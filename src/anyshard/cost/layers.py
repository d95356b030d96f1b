"""What a model costs, section by section: its layers, and what comes before and after them.

Nothing here knows about transformers. The figures are measured by the profiler or estimated from an architecture.
"""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from anyshard.cost.muon import MuonCost


class PassCost(NamedTuple):
    """What one micro-batch costs in one section, on one rank. Times are seconds, and sizes are bytes."""

    forward: float = 0.0
    backward: float = 0.0
    recompute: float = 0.0
    """A forward pass that keeps nothing, which is what recomputation adds."""
    weights: float = 0.0
    """The part of `backward` that a schedule may put off."""
    selective: float = 0.0
    """What selective recomputation adds to `backward`."""
    kept: float = 0.0
    """Held from the forward to the backward pass, the output included."""
    working: float = 0.0
    """The most that either pass needs for a moment, on top of `kept`."""
    deferred: float = 0.0
    """Held while the weight gradients are put off."""
    output: float = 0.0
    summed: float = 0.0
    """The size of each sum over the tensor-parallel ranks."""
    freed: float = 0.0
    """What selective recomputation takes off `kept`."""
    traded: float = 0.0
    """What a rank sends to its context-parallel peers in the forward pass."""
    dispatched: float = 0.0
    """What a rank deals out among its expert-parallel peers and itself, and then gets back, in the forward pass."""


class Elements(NamedTuple):
    parameters: float = 0
    trainable: float = 0


class Quantized(NamedTuple):
    """Layers whose matrices are held in a few bits."""

    mean_bytes: float
    """Per element of a layer, quantised or not."""
    working_bytes: float
    """What expanding the largest matrix takes."""


NEVER_MEASURED = ("freed", "traded", "dispatched", "routed")
"""The fields of `PassCost` and `LayerCost` that a profile leaves out."""


@dataclass(frozen=True, eq=False)
class LayerCost:
    """A part of the model that no pipeline boundary cuts."""

    name: str
    parameters: int
    """Elements on the fullest tensor-parallel rank."""
    trainable: int
    passes: Mapping[int, PassCost]
    """By micro-batch size. Empty if even one sample ran out of memory."""
    largest: int = 0
    """Elements of its largest trainable tensor."""
    sums: tuple[int, int] = (0, 0)
    """Sums over the tensor-parallel ranks in its forward and its backward pass. Their time is not in `passes`."""
    routed: Elements = Elements()
    """Those of its elements that belong to routed experts."""

    def at(self, samples: float) -> PassCost:
        """Return the cost at any size: on the line between known sizes, and in proportion beyond them."""
        sizes = sorted(self.passes)
        index = bisect.bisect_left(sizes, samples)
        if index in (0, len(sizes)):
            known = sizes[-1] if index else sizes[0]
            return PassCost(*(value * samples / known for value in self.passes[known]))
        low, high = sizes[index - 1], sizes[index]
        step = (samples - low) / (high - low)
        return PassCost(*(a + step * (b - a) for a, b in zip(self.passes[low], self.passes[high])))


@dataclass(frozen=True, eq=False)
class ModelCost:
    """A model under one degree of tensor, of context and of expert parallelism."""

    layers: tuple[LayerCost, ...]
    """What a layer split deals out. Layers of one kind should be the same object."""
    first: LayerCost | None = None
    """Always on the first stage, like an embedding."""
    last: LayerCost | None = None
    """Always on the last stage, like an output head."""
    tied: int = 0
    """Elements that the first and the last stage share, and that both of them count."""
    tp: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    largest_zero: int = 1
    weight_bytes: int = 4
    gradient_bytes: int = 4
    copy_bytes: int = 0
    """Per element of the layers: its FP8 copies."""
    optimizer_bytes: float = 8
    """Per trainable element: the optimizer's state, and the master weight if there is one."""
    update_seconds: float = 0.0
    """The optimizer's time per element."""
    norm_seconds: float = 0.0
    """The gradient norm's time per element."""
    trailing: tuple[LayerCost, ...] = ()
    """Further layers that always lie on the last stage, of kinds that `layers` has too."""
    ep: int = 1
    muon: MuonCost | None = None
    cuts: frozenset[int] | None = None
    """How many layers may lie before the end of a stage. None if any number may."""
    quantized: Quantized | None = None

    @property
    def layer_bytes(self) -> float:
        """Per element of the layers."""
        return self.quantized.mean_bytes if self.quantized else self.weight_bytes

    tied_is_frozen: bool = False

    @functools.cached_property
    def kinds(self) -> Counter[LayerCost]:
        return Counter(self.layers)

    @functools.cached_property
    def usual(self) -> LayerCost:
        """The most common kind of layer."""
        return self.kinds.most_common(1)[0][0]

    @functools.cached_property
    def usual_sample(self) -> PassCost:
        return self.usual.at(1)

    @property
    def sections(self) -> list[LayerCost]:
        """Each kind of section, once."""
        return [section for section in dict.fromkeys((self.first, *self.layers, self.last)) if section]

    @property
    def largest_micro_batch(self) -> int:
        """The largest size at which every section's cost is known."""
        return min(max(section.passes, default=0) for section in self.sections)

    @property
    def tied_trainable(self) -> int:
        return 0 if self.tied_is_frozen else min(self.tied, (self.first or self.layers[0]).trainable)

    def mapped(self, change: Callable[[LayerCost], LayerCost]) -> "ModelCost":
        """Return the chain with each kind of section changed."""
        new = {section: change(section) for section in self.sections}
        first, last = (new[section] if section else None for section in (self.first, self.last))
        layers, trailing = (tuple(new[layer] for layer in own) for own in (self.layers, self.trailing))
        return dataclasses.replace(self, layers=layers, first=first, last=last, trailing=trailing)


def powers_of_two_to(most: int) -> list[int]:
    """Return those below `most`, and `most` itself."""
    return sorted({*(1 << power for power in range(most.bit_length())), most})
