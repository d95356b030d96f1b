"""A parameter with its declared boxes and the place where its gradient accumulates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyshard.layout.boxes import Box, Shape
from anyshard.layout.specs import Slot
from anyshard.state.sums import add_exactly


class Held(NamedTuple):
    """A box of a logical tensor, and the memory of this rank that holds it: [*box.size]."""

    name: str
    box: Box
    tensor: Tensor


@dataclass(eq=False)
class Param:
    """A parameter made of one or more slots, stacked along dimension 0. `Parameters` gives it its memory."""

    parameter: nn.Parameter
    slots: tuple[Slot, ...]
    dtype: torch.dtype | None = None
    """For a frozen tensor that keeps a type of its own, such as a counter."""
    frozen: bool = field(default=False, kw_only=True)
    """Set by --freeze. It also holds for a buffer that would move without an optimizer."""
    buffer: Tensor | None = None
    """The sum of its gradients over micro-batches; None if it is frozen."""
    open_buffer: Callable[[], None] | None = None
    """Sets `buffer`, where that exists only from a first write until it is reduced."""
    written: bool = False
    steps: float | None = None
    """Under --bitwise: `buffer` is float64, starts at zero, and counts a gradient of 1 as this many."""
    _term: Tensor | None = None
    on_gradient: Callable[[], None] | None = None
    """Told each time that one use of the parameter has added its gradient."""
    packed: Any = None
    """A copy for products without a gradient, adapters included. Whoever changes the parameter must drop it."""
    quantized: Any = None
    """Its FP8 copies, which must be dropped likewise."""
    packed_shape: Shape | None = None
    """Its shape, where the slots are parts of one tensor that do not stack along dimension 0."""

    @property
    def gradient(self) -> Tensor | None:
        """The float32 tensor that a use adds to; None if it is frozen. It holds stale values until `written`."""
        if self.buffer is None and self.open_buffer:
            self.open_buffer()
        if self.buffer is None or self.steps is None:
            return self.buffer
        if self._term is None:
            self._term = torch.empty_like(self.buffer, dtype=torch.float32)
        return self._term

    @property
    def shape(self) -> Shape:
        if self.packed_shape is not None:
            return self.packed_shape
        first = self.slots[0].box.size
        return first if len(self.slots) == 1 else (sum(slot.box.size[0] for slot in self.slots), *first[1:])

    def slot_offsets(self, start: int = 0) -> Iterator[tuple[Slot, int]]:
        for slot in self.slots:
            yield slot, start
            start += slot.box.numel

    def add_gradient(self, gradient: Tensor) -> None:
        assert self.gradient is not None
        # Overwriting at the first micro-batch saves a pass that zeroes the buffer.
        (self.gradient.add_ if self.written else self.gradient.copy_)(gradient)
        self.gradient_added()

    def zeroed_gradient(self) -> Tensor:
        """Return `gradient`, ready to be added to."""
        assert self.gradient is not None
        if not self.written:
            self.gradient.zero_()
            self.written = True
        return self.gradient

    def gradient_added(self, announce: bool = True) -> None:
        """Call it once a use has added all of its gradient. Only a micro-batch's last use should announce it."""
        self.written = self.steps is None
        if self.steps and self.buffer is not None and self._term is not None:
            add_exactly(self.buffer, self._term, self.steps)
            self._term = None
        if self.on_gradient and announce:
            self.on_gradient()

    def summed_gradient(self) -> Tensor:
        """Return `buffer`, which is zero if no use has added to it."""
        if self.steps is None:
            return self.zeroed_gradient()
        if self.buffer is None and self.open_buffer:
            self.open_buffer()
        assert self.buffer is not None
        return self.buffer


@dataclass(eq=False)
class Unit:
    """The parameters that are needed together: those of a block, of the embedding or of the heads."""

    params: list[Param]
    gather: Callable[[], object] = lambda: None
    """Call it before each use. `Parameters` makes it wait for values that are still on their way from other ranks."""
    read_in_backward: bool = True
    training_only: bool = False
    """A pass without gradients goes past it."""
    begin_backward: Callable[[], None] | None = None

    def ends_with(self, output: Tensor) -> None:
        """Name the last tensor that a use has computed. The backward pass will enter the unit there."""
        if (begin := self.begin_backward) and output.requires_grad:
            output.register_hook(lambda _: begin())


class WeightGradients:
    """The weight gradients that linear layers have put off, to run beside communication or in a pipeline's bubble."""

    def __init__(self) -> None:
        self.deferring = False
        self._jobs: list[Callable[[], None]] = []

    def submit(self, job: Callable[[], None], beside_communication: bool = False) -> None:
        if self.deferring or beside_communication:
            self._jobs.append(job)
        else:
            job()

    def take(self) -> "WeightGradients":
        taken = WeightGradients()
        taken._jobs, self._jobs = self._jobs, []
        return taken

    @torch.no_grad()
    def run(self) -> None:
        """Compute what was put off, unless a schedule is collecting it for later."""
        while self._jobs and not self.deferring:
            self._jobs.pop(0)()
