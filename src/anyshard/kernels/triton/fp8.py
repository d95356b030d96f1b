"""Casting to FP8 in two launches: one finds the largest magnitude, and one scales, rounds, pads and transposes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.fp8 import ALIGNMENT, SMALLEST_MAXIMUM, Quantized
from anyshard.kernels.triton.tiles import inlined, programs, steps, tile_columns, tile_rows

# Every program of the cast reads all the partial maxima, which takes no atomics and no launch to clear them.
_MOST_PARTS, _BLOCK, _TILE = 1024, 4096, 128
_SMALLEST_MAXIMUM = tl.constexpr(SMALLEST_MAXIMUM)


@triton.jit(do_not_specialize=["blocks_each"])
def largest_magnitudes(x, parts, size, blocks_each, BLOCK: tl.constexpr):
    largest = tl.full([BLOCK], 0, tl.float32)
    for block in steps(blocks_each):
        at = (tl.program_id(0).to(tl.int64) * blocks_each + block) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + at, at < size, 0.0).to(tl.float32)))
    tl.store(parts + tl.program_id(0), tl.max(largest))


def format_limits(format: torch.dtype) -> tuple[float, float, int]:
    """Return a format's largest value, its smallest normal one, and the bits of its mantissa."""
    limits = torch.finfo(format)
    return limits.max, limits.smallest_normal, -int(math.log2(limits.eps))


@inlined
def scale_for(magnitude, LARGEST: tl.constexpr):
    return tl.maximum(magnitude, _SMALLEST_MAXIMUM) * (1 / LARGEST)


@inlined
def on_grid(x, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Round to the nearest value of a format, in float32: adding a large number pushes the surplus bits out."""
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = tl.maximum(power, SMALLEST_NORMAL) * (1.5 * (1 << (23 - MANTISSA_BITS)))
    return (x + large) - large


@triton.jit(do_not_specialize=["part_count", "rows"])
def cast_to_fp8(
    x, parts, plain, transposed, scale, part_count, rows, padded_rows, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    LARGEST: tl.constexpr, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    part = tl.arange(0, PARTS)
    unit = scale_for(tl.max(tl.load(parts + part, part < part_count, 0.0)), LARGEST)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, unit)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    # The cast alone would not do: emulation stores a wider type, and sm_89 and the interpreter round inexactly.
    values = on_grid(values * tl.div_rn(1.0, unit), SMALLEST_NORMAL, MANTISSA_BITS)
    narrow, inside = values.to(plain.dtype.element_ty), (row < padded_rows) & (column < PADDED_WIDTH)
    tl.store(plain + row * PADDED_WIDTH + column, narrow, inside)
    if transposed is not None:
        tl.store(transposed + column * padded_rows + row, narrow, inside)


def cast(x: Tensor, format: torch.dtype, storage: torch.dtype, transpose: bool) -> tuple[Quantized, Quantized | None]:
    x, (rows, width) = x.contiguous(), x.shape
    size = rows * width
    block = tile_columns(_BLOCK, max(size, _BLOCK))
    blocks_each = programs(programs(size, block), _MOST_PARTS)
    count = programs(size, block * blocks_each)
    parts, scale = x.new_empty(count, dtype=torch.float32), x.new_empty((), dtype=torch.float32)
    largest_magnitudes[(count,)](x, parts, size, blocks_each, block, num_warps=8)
    padded_rows, padded_width = rows + -rows % ALIGNMENT, width + -width % ALIGNMENT
    plain = x.new_empty(padded_rows, padded_width, dtype=storage)
    transposed = x.new_empty(padded_width, padded_rows, dtype=storage) if transpose else None
    columns = tile_columns(_TILE, padded_width)
    height = tile_rows(_TILE if storage.itemsize == 1 else _TILE // 4, padded_rows, columns)
    cast_to_fp8[programs(padded_rows, height), programs(padded_width, columns)](
        x, parts, plain, transposed, scale, count, rows, padded_rows, width, padded_width,
        *format_limits(format), _MOST_PARTS, height, columns,
        num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return Quantized(plain, scale, rows), None if transposed is None else Quantized(transposed, scale, width)
