"""A module without its values: copies of its structure, and random weights that take hardly any memory."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from anyshard.layout.boxes import Shape

_PERIOD = 1_000_003
_STEP = 16
_WINDOWS = 1 << 16


def copy_with(module: nn.Module, replace: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> nn.Module:
    """Return a copy with `replace` of each parameter and persistent buffer. It shares all other tensors."""
    memo: dict[int, object] = {}
    for part in module.modules():
        for key, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if isinstance(value, Tensor) and id(value) not in memo:
                stored = key not in vars(part) and key not in part._non_persistent_buffers_set and value.numel()
                memo[id(value)] = replace(value) if stored else value
    return copy.deepcopy(module, memo)


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """Return `values` as a parameter, if `tensor` is one."""
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


class StandIns:
    """Matrices of one scale are overlapping windows on one buffer, which is about as large as the largest of them."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        self._shapes, self._places = shapes, {name: place for place, name in enumerate(shapes)}
        self._slack = _STEP * min(len(shapes), _WINDOWS)
        self._buffers: dict[int, Tensor] = {}

    def of(self, name: str) -> Tensor:
        """-> float32, always the same. A matrix keeps its input's size, and a vector is near 1, or 0 for a bias."""
        shape, place = self._shapes[name], self._places[name]
        if len(shape) < 2:
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(place))
            return noise * 0.2 + ("bias" not in name.rpartition(".")[2])
        storage = self._buffer(_halvings(shape)).untyped_storage()
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return torch.empty(0).set_(storage, _STEP * (place % _WINDOWS), shape, strides)

    def _buffer(self, halvings: int) -> Tensor:
        if halvings not in self._buffers:
            sizes = [math.prod(each) for each in self._shapes.values() if each[1:] and _halvings(each) == halvings]
            buffer = self._buffers[halvings] = torch.empty(max(sizes) + self._slack)
            first, *others = buffer.split(_PERIOD)
            first.normal_(0, 0.5**halvings, generator=torch.Generator().manual_seed(halvings))
            for other in others:
                other.copy_(first[: len(other)])
        return self._buffers[halvings]


def _halvings(shape: Shape) -> int:
    # The last two sizes of a filter are small, and a stack of matrices counts as one of them.
    inputs = shape[-1] if len(shape) == 3 and shape[-1] > 15 else math.prod(shape[1:])
    return math.ceil(math.log2(max(inputs, 1)) / 2)
