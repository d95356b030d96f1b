"""The forms in which files hold a layer's routed experts: a matrix for each, or all of them in one tensor."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Checkpoint, Piece, copy_from_pieces
from anyshard.checkpoint.views import Part, View
from anyshard.layout.boxes import Box, Shape
from anyshard.layout.specs import TensorSpec

GATE_UP, DOWN = "experts.gate_up", "experts.down"
CopyBox = Callable[[Box, Tensor], object]


@dataclass(frozen=True)
class OneExpert(Part):
    """The whole of a stored matrix, which is one expert's gate, up or down projection."""

    def copy_from(self, copy_stored: CopyBox, box: Box, out: Tensor) -> None:
        copy_stored(Box(box.offset[-2:], box.size[-2:]), out[(0,) * (out.ndim - 2)])


@dataclass(frozen=True)
class AllExperts(Part):
    """The whole of a stored [experts, out, in] or [experts, out]. The logical tensor may have `out` as [2, width]."""

    halves: bool = False
    interleaved: bool = False
    transposed: bool = False

    def copy_from(self, copy_stored: CopyBox, box: Box, out: Tensor) -> None:
        def copy(rows: Box, into: Tensor) -> None:
            if self.transposed:
                rows, into = Box(swap_last(rows.offset), swap_last(rows.size)), into.mT
            copy_stored(rows, into)

        if not self.halves:
            copy(box, out)
            return
        half, without_half = box.along(1), Box(box.offset[:1] + box.offset[2:], box.size[:1] + box.size[2:])
        channels = without_half.along(1)
        if not self.interleaved:
            for place, start in enumerate(which * self.box.size[2] for which in half):
                copy(without_half.narrow(1, range(start + channels.start, start + channels.stop)), out[:, place])
            return
        for place, expert in enumerate(box.along(0)):
            pairs = without_half.narrow(0, range(expert, expert + 1))
            pairs = pairs.narrow(1, range(2 * channels.start, 2 * channels.stop))
            copy(pairs, both := torch.empty(pairs.size, dtype=out.dtype))
            out[place].copy_(_as_halves(both, interleaved=True)[0, half.start : half.stop])


@dataclass(frozen=True)
class PerExpert:
    """`<experts>.<number>.<projection>.weight`, each [out, in]."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    @property
    def sign(self) -> str:
        """A tensor that only this form has."""
        return f"{self.experts}.0.{self.down}.weight"

    def views(self, specs: Mapping[str, TensorSpec], prefix: str) -> Iterator[tuple[str, View]]:
        """Yield the stored tensors of the logical layer whose names start with `prefix`."""
        gate_up, down = f"{prefix}{GATE_UP}.weight", f"{prefix}{DOWN}.weight"
        count, _, width, hidden = specs[gate_up].shape
        for expert in range(count):
            for half, name in enumerate((self.gate, self.up)):
                part = OneExpert(gate_up, Box((expert, half, 0, 0), (1, 1, width, hidden)), _as_one_half)
                yield f"{self.experts}.{expert}.{name}.weight", View((width, hidden), (part,))
            part = OneExpert(down, Box((expert, 0, 0), (1, hidden, width)), _as_one_expert)
            yield f"{self.experts}.{expert}.{self.down}.weight", View((hidden, width), (part,))


@dataclass(frozen=True)
class Fused:
    """[experts, 2 width, hidden] with the gates first, and [experts, hidden, width]. A bias adds `_bias` to a name."""

    router: str = "mlp.gate"
    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    transposed: bool = False
    """Each expert's matrices are [in, out]."""
    interleaved: bool = False
    """Gate and up channels take turns, the gate's first."""

    @property
    def sign(self) -> str:
        return self.down

    def views(self, specs: Mapping[str, TensorSpec], prefix: str) -> Iterator[tuple[str, View]]:
        for stored, module in ((self.gate_up, GATE_UP), (self.down, DOWN)):
            for ending, kind in (("", "weight"), ("_bias", "bias")):
                if spec := specs.get(f"{prefix}{module}.{kind}"):
                    yield stored + ending, self._view(spec.name, spec.shape, module == GATE_UP, kind == "weight")

    def _view(self, name: str, shape: Shape, halves: bool, is_matrix: bool) -> View:
        transposed = self.transposed and is_matrix

        def select(stored: Tensor) -> Tensor:
            stored = stored.mT if transposed else stored
            return _as_halves(stored, self.interleaved) if halves else stored

        part = AllExperts(name, Box.whole(shape), select, halves, self.interleaved, transposed)
        shape = (shape[0], 2 * shape[2], *shape[3:]) if halves else shape
        return View(swap_last(shape) if transposed else shape, (part,))


def slabs(view: View) -> list[View]:
    """Return views that follow one another in the file and make up this one: an expert each, where it has many."""
    if not (view.parts and isinstance(part := view.parts[0], AllExperts)):
        return [view]
    boxes = (part.box.narrow(0, range(expert, expert + 1)) for expert in part.box.along(0))
    return [View((1, *view.shape[1:]), (replace(part, box=box),)) for box in boxes]


def indexed_by_expert(source: Checkpoint) -> Checkpoint:
    """Return the same checkpoint, in which reading one expert does not search the pieces of hundreds."""
    of_experts = (name for name in source.weight_names if name.rpartition(".")[0].endswith((GATE_UP, DOWN)))
    joined = {name: [_joined(source, name)] for name in of_experts if len(source.pieces[name]) > 1}
    return replace(source, pieces={**source.pieces, **joined}) if joined else source


def _joined(source: Checkpoint, name: str) -> Piece:
    pieces, places = source.pieces[name], defaultdict[int, list[int]](list)
    for place, piece in enumerate(pieces):
        for expert in piece.box.along(0):
            places[expert].append(place)

    def copy_to(box: Box, out: Tensor) -> None:
        near = sorted({place for expert in box.along(0) for place in places.get(expert, ())})
        copy_from_pieces(source.path, name, [pieces[place] for place in near], box, out)

    dtype = functools.reduce(torch.promote_types, {piece.dtype for piece in pieces})
    return Piece(name, Box.whole(source.shape(name)), dtype, copy_to)


def _as_one_expert(matrix: Tensor) -> Tensor:
    return matrix[None]


def _as_one_half(matrix: Tensor) -> Tensor:
    return matrix[None, None]


def _as_halves(stored: Tensor, interleaved: bool) -> Tensor:
    """[experts, 2 width, ...] -> [experts, 2, width, ...], as a view."""
    return stored.unflatten(1, (-1, 2)).transpose(1, 2) if interleaved else stored.unflatten(1, (2, -1))


def swap_last(shape: Shape) -> Shape:
    return shape[0], shape[2], shape[1]
