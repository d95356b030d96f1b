"""The plain PyTorch twins of the operations of an expert layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.interface import Groups, Products, Shuffle


class LoopedProducts:
    """One product for each expert."""

    def __init__(self, products: Products) -> None:
        self._products = products

    def multiply(self, a: Tensor, b: Tensor, groups: Groups) -> Tensor:
        out = a.new_empty(len(a), b.shape[1])
        for matrix, rows in zip(b, groups.spans()):
            if rows.start < rows.stop:
                out[rows] = self._products.multiply(a[rows], matrix)
        return out

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        for matrix, rows in zip(out, groups.spans()):
            if rows.start < rows.stop:
                self._products.add_weight_gradient(matrix, gradient[rows], x[rows], overwrite)
            elif overwrite:
                matrix.zero_()


class Shuffling:
    def permute(self, x: Tensor, shuffle: Shuffle) -> Tensor:
        return x.repeat_interleave(shuffle.rows.shape[1], dim=0)[shuffle.choices]

    def combine(self, y: Tensor, weights: Tensor, shuffle: Shuffle) -> Tensor:
        # The index -1 finds the added row of zeros.
        chosen = F.pad(y, (0, 0, 0, 1))[shuffle.rows]
        return torch.sum(chosen.float() * weights[..., None], dim=1).to(y.dtype)
