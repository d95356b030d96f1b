"""The residual sum and its RMSNorm or LayerNorm, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import NormWeights
from anyshard.kernels.triton.tiles import power_of_two, programs, rounded, store, tile_rows, warps_for

_TILE = 1024
# A backward program takes this many tiles in turn, so that the gain's partial gradients stay small.
_TILES_PER_PROGRAM = 16


@triton.jit(do_not_specialize=["rows"])
def add_norm_forward(
    x, branch, gain, bias, total, normed, scales, means, rows, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        # The norm is of the sum as it is stored, which is what the backward pass will read.
        summed = rounded(values + tl.load(branch + at, inside, 0.0).to(tl.float32), total.dtype.element_ty)
        tl.store(total + at, summed, inside)
        values = summed.to(tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        tl.store(means + row, mean, row < rows)
        values = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scales + row, scale, row < rows)
    values = values * scale * tl.load(gain + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    store(normed + at, values, inside)


@triton.jit(do_not_specialize=["rows"])
def add_norm_backward(
    total, gain, scales, means, total_gradient, normed_gradient, out, gain_parts, bias_parts, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    gains = tl.load(gain + column, column < WIDTH, 0.0).to(tl.float32)
    of_gain, of_bias = tl.full([ROWS, COLUMNS], 0, tl.float32), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for tile in range(TILES):
        row = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
        values = tl.load(total + at, inside, 0.0).to(tl.float32)
        upstream = tl.load(normed_gradient + at, inside, 0.0).to(tl.float32)
        if means is not None:
            values -= tl.load(means + row, row < rows, 0.0)
        scale = tl.load(scales + row, row < rows, 0.0)
        unit, of_unit = values * scale, upstream * gains
        gradient = of_unit - unit * (tl.sum(of_unit * unit, 1, keep_dims=True) / WIDTH)
        if means is not None:
            gradient -= tl.sum(of_unit, 1, keep_dims=True) / WIDTH
        gradient *= scale
        if total_gradient is not None:
            gradient += tl.load(total_gradient + at, inside, 0.0).to(tl.float32)
        store(out + at, gradient, inside)
        of_gain += upstream * unit
        of_bias += upstream
    if gain_parts is not None:
        tl.store(gain_parts + program * WIDTH + column, tl.sum(of_gain, 0, keep_dims=True), column < WIDTH)
    if bias_parts is not None:
        tl.store(bias_parts + program * WIDTH + column, tl.sum(of_bias, 0, keep_dims=True), column < WIDTH)


class _AddNorm(torch.autograd.Function):
    """Returning the sum too lets the backward pass add the residual stream's gradient in the same pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float) -> Any:
        (rows, width), normed = x.shape, torch.empty_like(x)
        summed = None if branch is None else torch.empty_like(x)
        scales = x.new_empty(rows, dtype=torch.float32)
        means = None if bias is None else torch.empty_like(scales)
        height, columns, warps = _tile(rows, width)
        add_norm_forward[(programs(rows, height),)](
            x, branch, gain, bias, summed, normed, scales, means, rows, eps, width, height, columns, num_warps=warps
        )
        total = x if summed is None else summed
        ctx.save_for_backward(total, gain, scales, means)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, total_gradient: Tensor | None, normed_gradient: Tensor | None) -> Any:
        total, gain, scales, means = ctx.saved_tensors
        _, of_branch, of_gain, of_bias, _ = ctx.needs_input_grad
        if normed_gradient is None:
            return total_gradient, total_gradient if of_branch else None, None, None, None
        (rows, width), out = total.shape, torch.empty_like(total)
        height, columns, warps = _tile(rows, width)
        tiles = max(1, _TILES_PER_PROGRAM // height)
        count = programs(rows, height * tiles)
        gain_parts = scales.new_empty(count, width) if of_gain else None
        bias_parts = scales.new_empty(count, width) if of_bias else None
        total_gradient = None if total_gradient is None else total_gradient.contiguous()
        add_norm_backward[(count,)](
            total, gain, scales, means, total_gradient, normed_gradient.contiguous(), out, gain_parts, bias_parts,
            rows, width, height, columns, tiles, num_warps=warps,
        )  # fmt: skip
        sums = (None if parts is None else parts.sum(0) for parts in (gain_parts, bias_parts))
        return out, out if of_branch else None, *sums, None


def _tile(rows: int, width: int) -> tuple[int, int, int]:
    columns = power_of_two(width)
    return tile_rows(max(1, _TILE // columns), rows, columns), columns, warps_for(columns)


def add_norm(x: Tensor, branch: Tensor | None, weights: NormWeights) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(x.contiguous(), None if branch is None else branch.contiguous(), *weights)
