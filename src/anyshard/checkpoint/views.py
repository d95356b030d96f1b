"""How a foreign format's tensor is made of boxes of logical tensors. One description serves reading and writing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.layout.boxes import Box, Shape
from anyshard.layout.specs import state_name


@dataclass(frozen=True)
class Part:
    name: str
    box: Box
    select: Callable[[Tensor], Tensor] = lambda stored: stored
    """Picks the box out of the foreign tensor as a torch view: no copy, any shape, the box's row-major order."""


@dataclass(frozen=True)
class View:
    """A foreign tensor. What no part covers, such as vocabulary padding, is written as zeros."""

    shape: Shape
    parts: tuple[Part, ...]

    def pieces(self, load: Callable[[], Tensor], dtype: torch.dtype, state: str | None = None) -> Iterator[Piece]:
        """Describe the foreign tensor that `load` returns (best memory-mapped), or its optimizer `state`."""
        for part in self.parts:

            def copy_to(box: Box, out: Tensor, part: Part = part) -> None:
                out.copy_(_pick(part.select(load()), part.box, box))

            yield Piece(state_name(state, part.name) if state else part.name, part.box, dtype, copy_to)

    def assemble(self, source: Checkpoint, dtype: torch.dtype, state: str | None = None) -> Tensor:
        """Build the foreign tensor, or its optimizer `state`, from a checkpoint of any format."""
        covered = sum(part.box.numel for part in self.parts) == Box.whole(self.shape).numel
        foreign = (torch.empty if covered else torch.zeros)(self.shape, dtype=dtype)
        for part in self.parts:
            name, target = state_name(state, part.name) if state else part.name, part.select(foreign)
            if target.shape == part.box.size:
                source.read_into(name, part.box, target)
            else:
                target.copy_(source.read(name, part.box).view(target.shape))
        return foreign


def _pick(selected: Tensor, held: Box, wanted: Box) -> Tensor:
    """Return the part `wanted` of `held`, whose elements `selected` has in another shape."""
    if selected.shape != held.size and selected.ndim and held.size and held.size[0] % len(selected) == 0:
        # Reshaping a strided view copies it, so first drop the groups of rows that are not wanted.
        group, rows = held.size[0] // len(selected), wanted.within(held)[0]
        first, stop = rows.start // group, -(-rows.stop // group)
        selected, held = selected[first:stop], held.narrow(0, held.along(0)[first * group : stop * group])
    return selected.reshape(held.size)[wanted.within(held)]
