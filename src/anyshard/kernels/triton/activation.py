"""The MLP's activation, gated or plain, with its bias. Only the input is kept for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.triton.tiles import inlined, programs, store, tile_columns, tile_rows

# Rows, columns and warps. A bias's gradient wants tall tiles, since each tile writes one row of partial sums.
_WIDE_TILE, _TALL_TILE = (2, 512, 4), (32, 128, 8)


@inlined
def _value_and_slope(x, NAME: tl.constexpr):
    if NAME == "silu":
        sigmoid = 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
        value, slope = x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
    elif NAME == "quick_gelu":
        sigmoid = 1 / (1 + tl.exp(tl.minimum(-1.702 * x, 80.0)))
        value, slope = x * sigmoid, sigmoid * (1 + 1.702 * x * (1 - sigmoid))
    elif NAME == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2 u, and the constant is 2 sqrt(2 / pi).
        sigmoid = 1 / (1 + tl.exp(tl.minimum(-1.5957691216057308 * x * (1 + 0.044715 * x * x), 80.0)))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif NAME == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif NAME == "squared_relu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    else:
        tl.static_assert(NAME == "identity")
        value, slope = x, tl.full(x.shape, 1, tl.float32)
    return value, slope


@inlined
def _gate(x, NAME: tl.constexpr, CLAMP: tl.constexpr):
    if CLAMP is None:
        value, slope = _value_and_slope(x, NAME)
    else:
        # Unlike a minimum, a comparison passes a NaN on.
        value, slope = _value_and_slope(tl.where(x > CLAMP, CLAMP, x), NAME)
        slope = tl.where(x > CLAMP, 0.0, slope)
    return value, slope


@inlined
def _up(x, CLAMP: tl.constexpr, OFFSET: tl.constexpr):
    if CLAMP is not None:
        x = tl.where(x > CLAMP, CLAMP, tl.where(x < -CLAMP, -CLAMP, x))
    if OFFSET != 0:
        x += OFFSET
    return x


@inlined
def _biased(x, bias, row, column, inside, in_row, STRIDE: tl.constexpr):
    values = tl.load(x + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, in_row, 0.0).to(tl.float32)
    return values


@inlined
def _places(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return band, row, column, (row < rows) & (column < WIDTH), column < WIDTH


@triton.jit(do_not_specialize=["rows"])
def activation_forward(
    x, bias, out, rows, NAME: tl.constexpr, GATED: tl.constexpr,
    CLAMP: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    _band, row, column, inside, in_row = _places(rows, WIDTH, ROWS, COLUMNS)
    value, _slope = _gate(_biased(x, bias, row, column, inside, in_row, STRIDE), NAME, CLAMP)
    if GATED:
        value *= _up(_biased(x, bias, row, column + WIDTH, inside, in_row, STRIDE), CLAMP, OFFSET)
    store(out + row * WIDTH + column, value, inside)


@triton.jit(do_not_specialize=["rows"])
def activation_backward(
    x, bias, gradient, out, bias_parts, rows, NAME: tl.constexpr, GATED: tl.constexpr,
    CLAMP: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    band, row, column, inside, in_row = _places(rows, WIDTH, ROWS, COLUMNS)
    value, slope = _gate(_biased(x, bias, row, column, inside, in_row, STRIDE), NAME, CLAMP)
    upstream = tl.load(gradient + row * WIDTH + column, inside, 0.0).to(tl.float32)
    of_first = upstream * slope
    if GATED:
        up = _biased(x, bias, row, column + WIDTH, inside, in_row, STRIDE)
        of_first *= _up(up, CLAMP, OFFSET)
        of_up = upstream * value
        if CLAMP is not None:
            of_up = tl.where(tl.abs(up) > CLAMP, 0.0, of_up)
        store(out + row * STRIDE + WIDTH + column, of_up, inside)
        if bias_parts is not None:
            tl.store(bias_parts + band * STRIDE + WIDTH + column, tl.sum(of_up, 0, keep_dims=True), in_row)
    store(out + row * STRIDE + column, of_first, inside)
    if bias_parts is not None:
        tl.store(bias_parts + band * STRIDE + column, tl.sum(of_first, 0, keep_dims=True), in_row)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, name: str, gated: bool, clamp: float | None, offset: float
    ) -> Tensor:
        rows, width = x.shape[0], x.shape[1] // (1 + gated)
        out, (height, columns, warps) = x.new_empty(rows, width), _tile(_WIDE_TILE, rows, width)
        activation_forward[(programs(rows, height) * programs(width, columns),)](
            x, bias, out, rows, name, gated, clamp, offset, width, height, columns, num_warps=warps
        )
        ctx.save_for_backward(x, bias)
        ctx.settings = name, gated, clamp, offset
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, bias), (rows, width), of_bias = ctx.saved_tensors, gradient.shape, ctx.needs_input_grad[1]
        height, columns, warps = _tile(_TALL_TILE if of_bias else _WIDE_TILE, rows, width)
        out, bands = torch.empty_like(x), programs(rows, height)
        parts = x.new_empty(bands, x.shape[1], dtype=torch.float32) if of_bias else None
        activation_backward[(bands * programs(width, columns),)](
            x, bias, gradient.contiguous(), out, parts, rows, *ctx.settings, width, height, columns,
            num_warps=warps,
        )  # fmt: skip
        return out, None if parts is None else parts.sum(0), None, None, None, None


def _tile(on_gpu: tuple[int, int, int], rows: int, width: int) -> tuple[int, int, int]:
    columns = tile_columns(on_gpu[1], width)
    return tile_rows(on_gpu[0], rows, columns), columns, on_gpu[2]


def activate(
    x: Tensor, bias: Tensor | None, name: str, gated: bool, clamp: float | None = None, offset: float = 0.0
) -> Tensor:
    return _Activate.apply(x.contiguous(), bias, name, gated, float(clamp) if clamp else None, float(offset))
