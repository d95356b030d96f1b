"""The operations of an expert layer on a CPU, where the host knows the groups and a loop over them costs little."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.eager.products import CpuProducts, cpu_lacks, fast_products, prefers_onednn
from anyshard.kernels.interface import Groups, Shuffle
from anyshard.kernels.reference_experts import LoopedProducts

_MOST_UNPADDED_ROWS = 16
_CACHED_ELEMENTS = 1 << 16


def padded_rows(rows: int) -> int:
    """Round a group's size up to one of a few, by 8 rows or at most a sixteenth.

    oneDNN generates code for each new shape, which takes longer than an expert's product, and keeps 1,024 of them.
    """
    return rows if rows <= _MOST_UNPADDED_ROWS else rows + -rows % max(8, 1 << rows.bit_length() - 5)


class CpuGroupedProducts(LoopedProducts):
    def __init__(self) -> None:
        super().__init__(CpuProducts())

    def multiply(self, a: Tensor, b: Tensor | list[Tensor], groups: Groups, bias: Tensor | None = None) -> Tensor:
        if isinstance(b, list):
            return self._multiply_packed(a, b, groups, bias)
        if cpu_lacks(a.dtype):
            return super().multiply(a, b, groups, bias)
        busy, factors = list(_busy(groups, a.dtype)), b.mT
        # A padded product runs on into the next groups' rows, which they then overwrite.
        out = a.new_empty(max((rows.start + size for _, rows, size in busy), default=0), b.shape[1])
        with fast_products():
            for expert, rows, size in busy:
                own, target = _window(a, rows, size), out[rows.start : rows.start + size]
                if bias is None:
                    torch.mm(own, factors[expert], out=target)
                else:
                    torch.addmm(bias[expert], own, factors[expert], out=target)
        return out.resize_(len(a), b.shape[1])

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        idle = set(range(len(out)))
        with fast_products():
            for expert, rows, size in _busy(groups, x.dtype):
                # Zeros in one factor cancel the other's surplus rows.
                upstream, own = _filled(gradient[rows], size), _window(x, rows, size)
                if x.dtype == out.dtype:
                    out[expert].addmm_(upstream.T, own, beta=0 if overwrite else 1)
                else:
                    self._products.add_weight_gradient(out[expert], upstream, own, overwrite)
                idle.remove(expert)
        if overwrite:
            for expert in idle:
                out[expert].zero_()

    def _multiply_packed(self, a: Tensor, b: list[Tensor], groups: Groups, bias: Tensor | None) -> Tensor:
        parts = [a.new_empty(0, len(b[0]))]
        for expert, rows, _ in _busy(groups, a.dtype):
            size, own = rows.stop - rows.start, None if bias is None else bias[expert]
            parts.append(self._products.multiply(_window(a, rows, padded_rows(size)), b[expert], own)[:size])
        return torch.cat(parts)


def _busy(groups: Groups, dtype: torch.dtype) -> Iterator[tuple[int, slice, int]]:
    """Yield each expert that has rows, those rows, and how many its product takes."""
    in_onednn = prefers_onednn() or (dtype != torch.float32 and not cpu_lacks(dtype))
    for expert, rows in enumerate(groups.spans()):
        if size := rows.stop - rows.start:
            yield expert, rows, padded_rows(size) if in_onednn else size


def _window(x: Tensor, rows: slice, size: int) -> Tensor:
    return x[rows.start : rows.start + size] if rows.start + size <= len(x) else _filled(x[rows], size)


def _filled(x: Tensor, size: int) -> Tensor:
    return x if len(x) == size else torch.cat([x, x.new_zeros(size - len(x), x.shape[1])])


def _sum_by_token(y: Tensor, weights: Tensor | None, shuffle: Shuffle) -> Tensor:
    """A token's rows are a bag, which `embedding_bag` gathers, weighs and adds in one pass."""
    rows, starts = shuffle.rows, None
    if not y.numel():
        return y.new_zeros(len(rows), y.shape[1])
    if len(y) < rows.numel():
        present = rows >= 0
        counts = present.sum(1)
        rows, weights, starts = rows[present], None if weights is None else weights[present], counts.cumsum(0) - counts
    # Detached, it does not prepare a backward pass of its own.
    factors = None if weights is None else weights.detach()
    return F.embedding_bag(rows, y.detach().float(), starts, mode="sum", per_sample_weights=factors).to(y.dtype)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(choices, rows)
        return x.index_select(0, choices // rows.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _sum_by_token(gradient, None, Shuffle(*ctx.saved_tensors)), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, choices: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights, choices)
        return _sum_by_token(y, weights, Shuffle(choices, rows))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        y, weights, choices = ctx.saved_tensors
        tokens, own = choices // weights.shape[1], weights.take(choices)[:, None]
        of_y, of_own = gradient.new_empty(len(choices), gradient.shape[1]), torch.empty_like(own)
        gradient, height = gradient.float(), max(_CACHED_ELEMENTS * torch.get_num_threads() // gradient.shape[1], 1)
        for start in range(0, len(choices), height):
            part = slice(start, start + height)
            upstream = gradient.index_select(0, tokens[part])
            torch.mul(upstream, own[part], out=of_y[part])
            if y is not None:
                torch.sum(upstream.mul_(y[part]), 1, keepdim=True, out=of_own[part])
        return of_y, None if y is None else weights.new_zeros(weights.shape).put_(choices, of_own), None, None


class CpuShuffling:
    def permute(self, x: Tensor, shuffle: Shuffle) -> Tensor:
        return _Permute.apply(x, *shuffle)

    def combine(self, y: Tensor, weights: Tensor, shuffle: Shuffle) -> Tensor:
        return _Combine.apply(y, weights, *shuffle)
