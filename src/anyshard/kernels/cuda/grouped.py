"""PyTorch's grouped product, which CUTLASS runs on Hopper and Blackwell, for the cases in which it is fast and safe."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.interface import GroupedProducts, Groups

_ALIGNMENT_BYTES, _MOST_GROUPS = 16, 1023
_FEWEST_ROWS = 64
"""Below this mean size of a group, its extra launch and its tall tiles cost more than it gains."""
_NARROWEST = 128


class CutlassProducts:
    """It takes no weight gradient: there it has hung or left garbage on empty groups, and cannot add to float32."""

    def __init__(self, others: GroupedProducts) -> None:
        self._others = others

    def multiply(self, a: Tensor, b: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        if bias is None and _suits(a, b):
            return F.grouped_mm(a, b.mT, offs=groups.bounds[1:])
        return self._others.multiply(a, b, groups, bias)

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        self._others.add_weight_gradient(out, gradient, x, groups, overwrite)

    def sums(self, x: Tensor, groups: Groups) -> Tensor:
        return self._others.sums(x, groups)


def _suits(a: Tensor, b: Tensor) -> bool:
    """For any other type PyTorch loops over the experts on the host."""
    experts, n, k = b.shape
    if a.dtype != torch.bfloat16 or not 0 < experts <= _MOST_GROUPS:
        return False
    large = len(a) >= _FEWEST_ROWS * experts and min(n, k) >= _NARROWEST
    dense = a.is_contiguous() and (b.is_contiguous() or b.mT.is_contiguous())
    addresses = n * a.itemsize, k * a.itemsize, a.data_ptr(), b.data_ptr()
    return large and dense and not any(address % _ALIGNMENT_BYTES for address in addresses)
