"""The plain PyTorch twins of the operations of an expert layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.fp8 import E4M3, Quantized, scale_for
from anyshard.kernels.interface import GroupedProducts, Groups, Products, Shuffle


class LoopedProducts:
    """One product for each expert."""

    def __init__(self, products: Products) -> None:
        self._products = products

    def multiply(self, a: Tensor, b: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        out = a.new_empty(len(a), b.shape[1])
        for expert, rows in enumerate(groups.spans()):
            if rows.start < rows.stop:
                out[rows] = self._products.multiply(a[rows], b[expert], None if bias is None else bias[expert])
        return out

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        for matrix, rows in zip(out, groups.spans()):
            if rows.start < rows.stop:
                self._products.add_weight_gradient(matrix, gradient[rows], x[rows], overwrite)
            elif overwrite:
                matrix.zero_()

    def sums(self, x: Tensor, groups: Groups) -> Tensor:
        out = x.new_empty(len(groups.bounds) - 1, x.shape[1], dtype=torch.float32)
        for total, rows in zip(out, groups.spans()):
            torch.sum(x[rows], 0, dtype=torch.float32, out=total)
        return out


class EmulatedFp8:
    """Rounds as FP8 does, keeps the values in a wider type, and multiplies them in that."""

    def __init__(self, products: GroupedProducts, storage: torch.dtype) -> None:
        self._products, self._storage = products, storage

    def quantize(
        self, x: Tensor, groups: Groups, format: torch.dtype, transpose: bool
    ) -> tuple[Quantized, Quantized | None]:
        x, experts = x.detach().float(), _experts_of_rows(groups, len(x))
        largest = x.new_zeros(len(groups.bounds) - 1)
        if x.numel():
            largest.scatter_reduce_(0, experts, x.abs().amax(1), "amax")
        scales = scale_for(largest, format)
        values = (x * scales.reciprocal()[experts, None]).to(format).to(self._storage)
        return Quantized(values, scales, len(x)), Quantized(values, scales, x.shape[1]) if transpose else None

    def quantize_weights(self, weights: Tensor) -> tuple[Quantized, Quantized]:
        experts, n, k = weights.shape
        groups = Groups(torch.arange(experts + 1, dtype=torch.int32, device=weights.device) * n)
        values, scales, _ = self.quantize(weights.flatten(0, 1), groups, E4M3, False)[0]
        return Quantized(values.view(experts, n, k), scales, n), Quantized(values.view(experts, n, k).mT, scales, k)

    def multiply(
        self, a: Quantized, b: Quantized, groups: Groups, bias: Tensor | None, dtype: torch.dtype, coarse: bool
    ) -> Tensor:
        experts = _experts_of_rows(groups, a.rows)
        product = self._products.multiply(a.values, b.values, groups).float() * (a.scale * b.scale)[experts, None]
        return (product if bias is None else product + bias[experts]).to(dtype)

    def add_weight_gradient(
        self, out: Tensor, gradient: Quantized, x: Quantized, groups: Groups, overwrite: bool
    ) -> None:
        product = torch.empty_like(out)
        self._products.add_weight_gradient(product, gradient.values, x.values, groups, overwrite=True)
        (out.copy_ if overwrite else out.add_)(product.mul_((gradient.scale * x.scale)[:, None, None]))


def _experts_of_rows(groups: Groups, rows: int) -> Tensor:
    row = torch.arange(rows, dtype=torch.int32, device=groups.bounds.device)
    return torch.bucketize(row, groups.bounds[1:], right=True)


class Shuffling:
    def permute(self, x: Tensor, shuffle: Shuffle) -> Tensor:
        return x.repeat_interleave(shuffle.rows.shape[1], dim=0)[shuffle.choices]

    def combine(self, y: Tensor, weights: Tensor, shuffle: Shuffle) -> Tensor:
        # The index -1 finds the added row of zeros.
        chosen = F.pad(y, (0, 0, 0, 1))[shuffle.rows]
        return torch.sum(chosen.float() * weights[..., None], dim=1).to(y.dtype)
