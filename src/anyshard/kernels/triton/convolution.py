"""What comes before and after the delta rule: a short convolution, and a gated norm. Both keep only their inputs.

A program takes one head of some tokens.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.kernels.reference_delta import LENGTH_EPS
from anyshard.kernels.sequences import Sequences
from anyshard.kernels.triton.tiles import inlined, power_of_two, programs, store, tile_rows

_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_TILE, _WARPS = 4096, 8
_VARYING = ["tokens", "key_heads"]


@inlined
def _silu_and_slope(x):
    sigmoid = 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))


@inlined
def _rows(ROWS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@inlined
def _head(key_heads, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the head's columns, which of them exist, the width of all heads, and its length; 0 for values."""
    head, channel, unit_heads = tl.program_id(1), tl.arange(0, COLUMNS)[None, :], 2 * key_heads
    column = tl.minimum(head, unit_heads) * KEY_DIM + tl.maximum(head - unit_heads, 0) * VALUE_DIM + channel
    width = unit_heads * KEY_DIM + (tl.num_programs(1) - unit_heads) * VALUE_DIM
    length = tl.where(head < key_heads, KEY_DIM**-0.5, tl.where(head < unit_heads, 1.0, 0.0))
    return column, channel < tl.where(head < unit_heads, KEY_DIM, VALUE_DIM), width, length


@inlined
def _earlier(x, stride, row, column, place, exists, back):
    """`place` is negative past the last token."""
    return tl.load(x + (row - back) * stride + column, (place >= back) & exists, 0.0).to(tl.float32)


@inlined
def _tap(filters, column, exists, back, TAPS: tl.constexpr):
    return tl.load(filters + column * TAPS + (TAPS - 1 - back), exists, 0.0).to(tl.float32)


@inlined
def _filtered(x, stride, filters, row, column, place, exists, TAPS: tl.constexpr):
    total = _earlier(x, stride, row, column, place, exists, 0) * _tap(filters, column, exists, 0, TAPS)
    for back in tl.static_range(1, TAPS):
        total += _earlier(x, stride, row, column, place, exists, back) * _tap(filters, column, exists, back, TAPS)
    return total


@triton.jit(do_not_specialize=_VARYING)
def convolution_forward(
    x, filters, places, out, stride, tokens, key_heads,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = _rows(ROWS)
    column, exists, width, length = _head(key_heads, KEY_DIM, VALUE_DIM, COLUMNS)
    place = tl.load(places + row, row < tokens, -1)
    value, _slope = _silu_and_slope(_filtered(x, stride, filters, row, column, place, exists, TAPS))
    if length > 0:
        value *= length * tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) + _LENGTH_EPS)
    store(out + row * width + column, value, (row < tokens) & exists)


@triton.jit(do_not_specialize=_VARYING)
def convolution_backward(
    x, filters, places, gradient, of_totals, filter_parts, stride, tokens, key_heads,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Goes back as far as the sums over the taps. filter_parts: [tiles of rows, taps, channels]."""
    row = _rows(ROWS)
    column, exists, width, length = _head(key_heads, KEY_DIM, VALUE_DIM, COLUMNS)
    place, inside = tl.load(places + row, row < tokens, -1), (row < tokens) & exists
    value, slope = _silu_and_slope(_filtered(x, stride, filters, row, column, place, exists, TAPS))
    upstream = tl.load(gradient + row * width + column, inside, 0.0).to(tl.float32)
    if length > 0:
        scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) + _LENGTH_EPS)
        unit = value * scale
        upstream = (upstream - unit * tl.sum(upstream * unit, 1, keep_dims=True)) * (scale * length)
    upstream *= slope
    store(of_totals + row * width + column, upstream, inside)
    if filter_parts is not None:
        for back in tl.static_range(TAPS):
            part = tl.sum(upstream * _earlier(x, stride, row, column, place, exists, back), 0, keep_dims=True)
            tl.store(
                filter_parts + (tl.program_id(0).to(tl.int64) * TAPS + TAPS - 1 - back) * width + column, part, exists
            )


@triton.jit(do_not_specialize=_VARYING)
def convolution_inputs_backward(
    of_totals, filters, places, out, tokens, key_heads,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, total = _rows(ROWS), tl.full([ROWS, COLUMNS], 0, tl.float32)
    column, exists, width, _length = _head(key_heads, KEY_DIM, VALUE_DIM, COLUMNS)
    for back in tl.static_range(TAPS):
        reached = tl.load(places + row + back, row + back < tokens, -1) >= back
        later = tl.load(of_totals + (row + back) * width + column, reached & exists, 0.0).to(tl.float32)
        total += later * _tap(filters, column, exists, back, TAPS)
    store(out + row * width + column, total, (row < tokens) & exists)


def _tiling(tokens: int, dim: int) -> tuple[int, int]:
    columns = power_of_two(dim)
    return tile_rows(max(1, min(_TILE // columns, 64)), tokens, columns), columns


def _launch_sizes(tokens: int, shape: Delta) -> tuple[tuple[int, int], tuple[int, ...]]:
    rows, columns = _tiling(tokens, max(shape.key_dim, shape.value_dim))
    grid = programs(tokens, rows), 2 * shape.key_heads + shape.value_heads
    return grid, (tokens, shape.key_heads, shape.key_dim, shape.value_dim, shape.taps, rows, columns)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, places: Tensor, shape: Delta) -> Tensor:
        out, (grid, sizes) = x.new_empty(x.shape), _launch_sizes(len(x), shape)
        convolution_forward[grid](x, filters, places, out, x.stride(0), *sizes, num_warps=_WARPS)
        ctx.save_for_backward(x, filters)
        ctx.places, ctx.shape = places, shape
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, filters), places, (grid, sizes) = ctx.saved_tensors, ctx.places, _launch_sizes(len(gradient), ctx.shape)
        of_totals, of_x, learns = x.new_empty(x.shape), x.new_empty(x.shape), ctx.needs_input_grad[1]
        parts = x.new_empty(grid[0], ctx.shape.taps, x.shape[1], dtype=torch.float32) if learns else None
        convolution_backward[grid](
            x, filters, places, gradient.contiguous(), of_totals, parts, x.stride(0), *sizes, num_warps=_WARPS
        )
        convolution_inputs_backward[grid](of_totals, filters, places, of_x, *sizes, num_warps=_WARPS)
        return of_x, None if parts is None else parts.sum(0).T[:, None], None, None


def convolve(x: Tensor, filters: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
    return _Convolve.apply(_in_rows(x), filters.contiguous(), sequences.places, shape)


@inlined
def _unit_and_gate(x, gate, stride, tokens, eps, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, channel, first = _rows(ROWS), tl.arange(0, COLUMNS)[None, :], tl.program_id(1) * DIM
    at, inside = row * tl.num_programs(1) * DIM + first + channel, (row < tokens) & (channel < DIM)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    opening, slope = _silu_and_slope(tl.load(gate + row * stride + first + channel, inside, 0.0).to(tl.float32))
    return at, inside, channel, tl.where(inside, values * scale, 0.0), scale, opening, slope


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_forward(
    x, gate, gain, out, stride, tokens, eps, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    at, inside, channel, unit, _scale, opening, _slope = _unit_and_gate(
        x, gate, stride, tokens, eps, DIM, ROWS, COLUMNS
    )
    store(out + at, unit * tl.load(gain + channel, channel < DIM, 0.0).to(tl.float32) * opening, inside)


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_backward(
    x, gate, gain, gradient, of_x, of_gate, gain_parts, stride, tokens, eps,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    at, inside, channel, unit, scale, opening, slope = _unit_and_gate(x, gate, stride, tokens, eps, DIM, ROWS, COLUMNS)
    gains = tl.load(gain + channel, channel < DIM, 0.0).to(tl.float32)
    upstream = tl.load(gradient + at, inside, 0.0).to(tl.float32)
    store(of_gate + at, upstream * unit * gains * slope, inside)
    of_unit = upstream * opening * gains
    store(of_x + at, (of_unit - unit * (tl.sum(of_unit * unit, 1, keep_dims=True) / DIM)) * scale, inside)
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(gain_parts + program * DIM + channel, tl.sum(upstream * opening * unit, 0, keep_dims=True), channel < DIM)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        (tokens, heads, dim), out = x.shape, x.new_empty(gate.shape)
        rows, columns = _tiling(tokens, dim)
        ctx.grid, ctx.sizes = (programs(tokens, rows), heads), (tokens, eps, dim, rows, columns)
        gated_norm_forward[ctx.grid](x, gate, gain, out, gate.stride(0), *ctx.sizes, num_warps=_WARPS)
        ctx.save_for_backward(x, gate, gain)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, gate, gain = ctx.saved_tensors
        of_x, of_gate = torch.empty_like(x), x.new_empty(gate.shape)
        parts = x.new_empty(*ctx.grid, len(gain), dtype=torch.float32)
        gated_norm_backward[ctx.grid](
            x, gate, gain, gradient.contiguous(), of_x, of_gate, parts, gate.stride(0), *ctx.sizes, num_warps=_WARPS
        )
        return of_x, of_gate, parts.sum(dim=(0, 1)), None


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _GatedNorm.apply(x.contiguous(), _in_rows(gate), gain, eps)


def _in_rows(x: Tensor) -> Tensor:
    """Columns of a wider product are read where they lie."""
    return x if x.stride(1) == 1 else x.contiguous()
