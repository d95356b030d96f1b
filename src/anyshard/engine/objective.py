"""What a step minimises. Every metric is a sum over the global batch divided by a count over the global batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

Forward = Callable[[Sequence[Any], Callable[[Any, Any], None]], None]
"""Runs a model over micro-batches, as `Engine.forward` does."""


class Objective(Protocol):
    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of all that it measures."""

    @property
    def losses(self) -> tuple[str, ...]:
        """The metrics that add up to the loss."""

    def counts(self, batch: Any) -> Mapping[str, float]:
        """Return what a micro-batch adds to each metric's count, without touching the device."""

    def shares(self, output: Any, batch: Any, per: Mapping[str, Tensor], loss_scale: float) -> Mapping[str, Tensor]:
        """Return the micro-batch's sum for each metric times `per`, which is one over the global count.

        The step applies `loss_scale` itself; it is passed for `VocabParallelHead.cross_entropy` alone.
        """


@runtime_checkable
class Preparing(Protocol):
    """An objective that adds to the micro-batches before the model sees them. All ranks call it together."""

    def prepare(self, batches: Sequence[Any]) -> Sequence[Any]: ...
