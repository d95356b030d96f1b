"""Tensors whose values are read on demand, so that transformers' own weight conversions can run on boxes.

Stacking, cutting, transposing and reshaping only note where each box comes from. Any other operation reads the whole of
its inputs whenever a box of its result is wanted.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from anyshard.layout.boxes import Box, Shape

CopyBox = Callable[[Box, Tensor], object]
aten = torch.ops.aten


class Lazy(Tensor):
    copy_to: CopyBox
    """Fills a tensor of a box's size, casting on the way."""

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, copy_to: CopyBox) -> "Lazy":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.copy_to = copy_to
        return tensor

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, copy_to: CopyBox) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)}, {self.dtype})"

    def read(self, box: Box | None = None) -> Tensor:
        box = box or Box.whole(self.shape)
        values = torch.empty(box.size, dtype=self.dtype)
        if box.numel:
            self.copy_to(box, values)
        return values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} writes into a tensor")
        if rule := _RULES.get(func):
            return rule(*args, **(kwargs or {}))
        return _from_whole(func, args, kwargs or {})


class Assembled(Lazy):
    """One whose boxes come as new tensors, which `read` need not copy again."""

    make: Callable[[Box], Tensor]

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, make: Callable[[Box], Tensor]) -> "Assembled":
        tensor: Any = Assembled(shape, dtype, lambda box, out: out.copy_(make(box)))
        tensor.make = make
        return tensor

    def read(self, box: Box | None = None) -> Tensor:
        return self.make(box or Box.whole(self.shape))


def as_lazy(tensor: Tensor) -> Lazy:
    if isinstance(tensor, Lazy):
        return tensor
    return Lazy(tensor.shape, tensor.dtype, lambda box, out: out.copy_(tensor[box.within(Box.whole(tensor.shape))]))


def _with(sizes: Sequence[int], axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _same(tensor: Lazy, **_: Any) -> Lazy:
    return Lazy(tensor.shape, tensor.dtype, tensor.copy_to)


def _narrow(tensor: Lazy, axis: int, start: int, length: int) -> Lazy:
    def copy_to(box: Box, out: Tensor) -> None:
        tensor.copy_to(Box(_with(box.offset, axis, box.offset[axis] + start), box.size), out)

    return Lazy(_with(tensor.shape, axis, length), tensor.dtype, copy_to)


def _slice(tensor: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Lazy:
    if step != 1:
        return _from_whole(aten.slice.Tensor, (tensor, dim, start, end, step), {})
    span = range(tensor.shape[dim])[start:end]
    return _narrow(tensor, dim % tensor.ndim, span.start, len(span))


def _split(tensor: Lazy, sizes: int | Sequence[int], dim: int = 0) -> list[Lazy]:
    total = tensor.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise ValueError(f"{total} cannot be split into {list(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [_narrow(tensor, dim % tensor.ndim, start, size) for start, size in zip(starts, sizes)]


def _squeeze(tensor: Lazy, dim: int) -> Lazy:
    axis = dim % tensor.ndim
    if tensor.shape[axis] != 1:
        return _same(tensor)

    def copy_to(box: Box, out: Tensor) -> None:
        offset, size = (*box.offset[:axis], 0, *box.offset[axis:]), (*box.size[:axis], 1, *box.size[axis:])
        tensor.copy_to(Box(offset, size), out.unsqueeze(axis))

    return Lazy((*tensor.shape[:axis], *tensor.shape[axis + 1 :]), tensor.dtype, copy_to)


def _unsqueeze(tensor: Lazy, dim: int) -> Lazy:
    axis = dim % (tensor.ndim + 1)

    def copy_to(box: Box, out: Tensor) -> None:
        offset, size = (*box.offset[:axis], *box.offset[axis + 1 :]), (*box.size[:axis], *box.size[axis + 1 :])
        tensor.copy_to(Box(offset, size), out.squeeze(axis))

    return Lazy((*tensor.shape[:axis], 1, *tensor.shape[axis:]), tensor.dtype, copy_to)


def _transpose(tensor: Lazy, first: int, second: int) -> Lazy:
    def swapped(sizes: Sequence[int]) -> Shape:
        changed = list(sizes)
        changed[first], changed[second] = sizes[second], sizes[first]
        return tuple(changed)

    def copy_to(box: Box, out: Tensor) -> None:
        tensor.copy_to(Box(swapped(box.offset), swapped(box.size)), out.transpose(first, second))

    return Lazy(swapped(tensor.shape), tensor.dtype, copy_to)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Lazy:
    parts, axis = [as_lazy(tensor) for tensor in tensors], dim % tensors[0].ndim
    if len({_with(part.shape, axis, 0) for part in parts}) > 1:
        raise ValueError(f"tensors of the shapes {sorted({tuple(part.shape) for part in parts})} cannot be joined")
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def copy_to(box: Box, out: Tensor) -> None:
        span = box.along(axis)
        for index in range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)):
            start, stop = max(span.start, starts[index]), min(span.stop, starts[index + 1])
            if start < stop:
                own = box.narrow(axis, range(start - starts[index], stop - starts[index]))
                parts[index].copy_to(own, out.narrow(axis, start - span.start, stop - start))

    dtype = max({part.dtype for part in parts}, key=lambda dtype: dtype.itemsize)
    return Lazy(_with(parts[0].shape, axis, starts[-1]), dtype, copy_to)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Lazy:
    return _cat([_unsqueeze(as_lazy(tensor), dim) for tensor in tensors], dim)


def _view(tensor: Lazy, sizes: Sequence[int]) -> Lazy:
    """A box is cut along the leading and trailing axes that stay, and is read whole along those that change."""
    old, new = tuple(tensor.shape), tuple(torch.empty(tensor.shape, device="meta").view(sizes).shape)
    lead = _in_common(old, new)
    trail = _in_common(old[lead:][::-1], new[lead:][::-1])

    def around(box: Box, shape: Shape) -> Box:
        middle, end = shape[lead : len(shape) - trail], len(new) - trail
        offset = (*box.offset[:lead], *(0 for _ in middle), *box.offset[end:])
        return Box(offset, (*box.size[:lead], *middle, *box.size[end:]))

    def copy_to(box: Box, out: Tensor) -> None:
        held = around(box, new)
        out.copy_(tensor.read(around(box, old)).view(held.size)[box.within(held)])

    return Lazy(new, tensor.dtype, copy_to)


def _in_common(first: Shape, second: Shape) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))


def _cast(tensor: Lazy, **_: Any) -> Lazy:
    """The reader chooses the precision, so a conversion's own cast would only round twice."""
    return _same(tensor)


def _new_zeros(tensor: Lazy, shape: Sequence[int], **_: Any) -> Lazy:
    return Lazy(shape, tensor.dtype, lambda box, out: out.zero_())


def _from_whole(func: Any, args: Any, kwargs: Any) -> Any:
    def call(change: Callable[[Lazy], Tensor]) -> Any:
        positional, named = tree_map_only(Lazy, change, (args, kwargs))
        return func(*positional, **named)

    places = itertools.count()

    def result(like: Tensor) -> Lazy:
        place = next(places)

        def make(box: Box) -> Tensor:
            return tree_leaves(call(lambda tensor: tensor.read()))[place][box.within(Box.whole(like.shape))]

        return Assembled.of(like.shape, like.dtype, make)

    return tree_map(result, call(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.clone.default, aten.detach.default, aten.alias.default), _same),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), _view),
    aten.slice.Tensor: _slice,
    aten.squeeze.dim: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.transpose.int: _transpose,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten._to_copy.default: _cast,
    aten.new_zeros.default: _new_zeros,
}
