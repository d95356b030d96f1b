"""Grouped products in FP8, with a scale for each group.

Tensor cores want both factors contiguous along the summed axis. So a transposed copy is kept in blocks: [blocks, width,
BLOCK] holds each group's rows BLOCK at a time, its last block filled with zeros, and needs no mask along that axis.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.fp8 import ALIGNMENT, E4M3, Quantized
from anyshard.kernels.interface import Groups
from anyshard.kernels.triton.fp8 import format_limits, on_grid, scale_for
from anyshard.kernels.triton.grouped import (
    Tile,
    destinations,
    fitted,
    group_of,
    launch_product,
    most_tiles,
    tiles_of_groups,
    weight_tile,
    write_or_add,
)
from anyshard.kernels.triton.tiles import dot, inlined, power_of_two, programs, steps

_BLOCK = 128
# Fine sums take a second set of registers, which only the medium tile leaves.
_LARGE, _MEDIUM = Tile(128, 256, _BLOCK, 8, 4), Tile(128, 128, _BLOCK, 8, 3)


@inlined
def _load_block(x, bounds, expert, down, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Return a program's values in float32, their rows and columns, and which rows are the group's."""
    row = tl.load(bounds + expert).to(tl.int64) + down * BLOCK + tl.arange(0, BLOCK)[:, None]
    column, in_rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], row < tl.load(bounds + expert + 1)
    return tl.load(x + row * WIDTH + column, in_rows & (column < WIDTH), 0.0).to(tl.float32), row, column, in_rows


@triton.jit
def grouped_scales(
    x, bounds, scales_, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
):  # fmt: skip
    expert, first, high = group_of(tl.program_id(0), tiles_of_groups(bounds, EXPERTS, SLOTS, BLOCK), SLOTS)
    if high == 0:
        return
    values, _row, _column, _in_rows = _load_block(x, bounds, expert, tl.program_id(0) - first, WIDTH, BLOCK)
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
    # Unlike a sum, a maximum is the same in any order.
    tl.atomic_max(scales_ + expert, scale_for(largest, LARGEST), sem="relaxed")


@triton.jit
def grouped_cast(
    x, bounds, scales, plain, transposed, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PADDED_WIDTH: tl.constexpr, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr,
):  # fmt: skip
    expert, first, high = group_of(tl.program_id(0), tiles_of_groups(bounds, EXPERTS, SLOTS, BLOCK), SLOTS)
    if high == 0:
        return
    values, row, column, in_rows = _load_block(x, bounds, expert, tl.program_id(0) - first, WIDTH, BLOCK)
    values = on_grid(values * tl.div_rn(1.0, tl.load(scales + expert)), SMALLEST_NORMAL, MANTISSA_BITS)
    narrow = values.to(plain.dtype.element_ty)
    tl.store(plain + row * PADDED_WIDTH + column, narrow, in_rows & (column < PADDED_WIDTH))
    if transposed is not None:
        at = (tl.program_id(0).to(tl.int64) * WIDTH + column) * BLOCK + tl.arange(0, BLOCK)[:, None]
        tl.store(transposed + at, narrow, column < WIDTH)


@triton.jit
def grouped_fp8_weight_product(
    gradient, x, out, out_, bounds, gradient_scales, x_scales, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert, row, column = weight_tile(N, K, ROWS, COLUMNS)
    blocks, slot, depth = tiles_of_groups(bounds, EXPERTS, SLOTS, BLOCK), tl.arange(0, SLOTS), tl.arange(0, BLOCK)
    first, count = tl.sum(tl.where(slot < expert, blocks, 0)).to(tl.int64), tl.sum(tl.where(slot == expert, blocks, 0))
    gradient_tile = gradient + (first * N + row) * BLOCK + depth[None, :]
    x_tile = x + (first * K + column) * BLOCK + depth[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for _ in steps(count):
        total = dot(tl.load(gradient_tile, row < N, 0.0), tl.load(x_tile, column < K, 0.0), total)
        gradient_tile += N * BLOCK
        x_tile += K * BLOCK
    total *= tl.load(gradient_scales + expert) * tl.load(x_scales + expert)
    write_or_add(out, out_, total, expert, row, column, count > 0, N, K)


def _cast(
    x: Tensor, bounds: Tensor, blocks: int, format: torch.dtype, transpose: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the scales, x with its rows padded for alignment, and its transposed copy."""
    x, (rows, width), experts = x.contiguous(), x.shape, len(bounds) - 1
    scales = x.new_zeros(experts, dtype=torch.float32)
    plain = x.new_empty(rows, width + -width % ALIGNMENT, dtype=format)
    transposed = x.new_empty(blocks, width, _BLOCK, dtype=format) if transpose else None
    if x.numel():
        grid, sizes = (blocks, programs(width, _BLOCK)), (experts, power_of_two(experts), width, _BLOCK)
        largest, *rounding = format_limits(format)
        grouped_scales[grid](x, bounds, scales, *sizes, largest, num_warps=8)
        grouped_cast[grid](
            x, bounds, scales, plain, transposed, *sizes, plain.shape[1], *rounding, num_warps=8, enable_fp_fusion=False
        )
    return scales, plain, transposed


class GroupedFp8:
    def __init__(self, major: int) -> None:
        """major: of the card's compute capability."""
        self._large = _LARGE if major in (9, 10) else _MEDIUM

    def quantize(
        self, x: Tensor, groups: Groups, format: torch.dtype, transpose: bool
    ) -> tuple[Quantized, Quantized | None]:
        blocks = most_tiles(len(x), len(groups.bounds) - 1, _BLOCK)
        scales, plain, transposed = _cast(x, groups.bounds, blocks, format, transpose)
        return Quantized(plain, scales, len(x)), None if transposed is None else Quantized(
            transposed, scales, x.shape[1]
        )

    def quantize_weights(self, weights: Tensor) -> tuple[Quantized, Quantized]:
        experts, n, k = weights.shape
        bounds, each = torch.arange(experts + 1, dtype=torch.int32, device=weights.device) * n, programs(n, _BLOCK)
        scales, plain, transposed = _cast(weights.flatten(0, 1), bounds, experts * each, E4M3, True)
        assert transposed is not None
        return (
            Quantized(plain.unflatten(0, (experts, n)), scales, n),
            Quantized(transposed.unflatten(0, (experts, each)), scales, k),
        )

    def multiply(
        self, a: Quantized, b: Quantized, groups: Groups, bias: Tensor | None, dtype: torch.dtype, coarse: bool
    ) -> Tensor:
        in_blocks = b.values.ndim == 4
        strides = b.values.stride(0), b.values.stride(-2), 1, b.values.stride(1) if in_blocks else _BLOCK
        tile, out = self._large if coarse else _MEDIUM, a.values.new_empty(a.rows, b.rows, dtype=dtype)
        tile = tile._replace(columns=fitted(tile.columns, b.rows))
        return launch_product(a.values, b.values, bias, out, groups, strides, tile, (a.scale, b.scale), coarse)

    def add_weight_gradient(
        self, out: Tensor, gradient: Quantized, x: Quantized, groups: Groups, overwrite: bool
    ) -> None:
        experts, n, k = out.shape
        tile = _MEDIUM._replace(rows=fitted(_MEDIUM.rows, n), columns=fitted(_MEDIUM.columns, k))
        if out.numel():
            grouped_fp8_weight_product[(experts * programs(n, tile.rows) * programs(k, tile.columns),)](
                gradient.values, x.values, *destinations(out, overwrite), groups.bounds, gradient.scale, x.scale,
                experts, power_of_two(experts), n, k, tile.rows, tile.columns, _BLOCK,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
