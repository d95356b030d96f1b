"""Rows to their experts and back. Two kernels serve both ways, since each is the other's backward pass.

A program takes whole tokens and goes through their choices in order, so nothing is added with atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import Shuffle
from anyshard.kernels.triton.tiles import inlined, power_of_two, programs, store, tile_rows, warps_for

_SMALLEST_TILE = 2048


@inlined
def _places(tokens, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return token, column, token < tokens, column < WIDTH


@triton.jit(do_not_specialize=["tokens"])
def tokens_to_rows(
    x, rows, weights, y, out, weight_gradients, tokens,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, is_token, in_row = _places(tokens, WIDTH, TOKENS, COLUMNS)
    values = tl.load(x + token * WIDTH + column, is_token & in_row, 0.0)
    for choice in range(CHOICES):
        row = tl.load(rows + token * CHOICES + choice, is_token, -1)
        at, inside = row * WIDTH + column, (row >= 0) & in_row
        if y is not None:
            products = tl.where(inside, tl.load(y + at, inside, 0.0).to(tl.float32) * values.to(tl.float32), 0.0)
            tl.store(weight_gradients + token * CHOICES + choice, tl.sum(products, 1, keep_dims=True), is_token)
        if weights is not None:
            store(out + at, values.to(tl.float32) * tl.load(weights + token * CHOICES + choice, is_token, 0.0), inside)
        else:
            tl.store(out + at, values, inside)


@triton.jit(do_not_specialize=["tokens"])
def rows_to_tokens(
    y, rows, weights, out, tokens,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, is_token, in_row = _places(tokens, WIDTH, TOKENS, COLUMNS)
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows + token * CHOICES + choice, is_token, -1)
        values = tl.load(y + row * WIDTH + column, (row >= 0) & in_row, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * CHOICES + choice, is_token, 0.0)
        total += values
    store(out + token * WIDTH + column, total, is_token & in_row)


def _launch(kernel: Any, source: Tensor, rows: Tensor, *tensors: Tensor | None) -> None:
    (tokens, choices), width = rows.shape, source.shape[1]
    columns = power_of_two(width)
    height = tile_rows(max(_SMALLEST_TILE // columns, 1), tokens, columns)
    if tokens:
        kernel[(programs(tokens, height),)](
            source.contiguous(), rows, *tensors, tokens, choices, width, height, columns,
            num_warps=warps_for(max(columns, _SMALLEST_TILE)),
        )  # fmt: skip


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(rows)
        out = x.new_empty(count, x.shape[1])
        _launch(tokens_to_rows, x, rows, None, None, out, None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        out = gradient.new_empty(len(rows), gradient.shape[1])
        _launch(rows_to_tokens, gradient, rows, None, out)
        return out, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights, rows)
        ctx.shape = y.shape
        out = y.new_empty(len(rows), y.shape[1])
        _launch(rows_to_tokens, y, rows, weights, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        y, weights, rows = ctx.saved_tensors
        of_y, of_weights = gradient.new_empty(ctx.shape), None if y is None else torch.empty_like(weights)
        _launch(tokens_to_rows, gradient, rows, weights, y, of_y, of_weights)
        return of_y, of_weights, None


class Shuffling:
    def permute(self, x: Tensor, shuffle: Shuffle) -> Tensor:
        return _Permute.apply(x, shuffle.rows.contiguous(), len(shuffle.choices))

    def combine(self, y: Tensor, weights: Tensor, shuffle: Shuffle) -> Tensor:
        return _Combine.apply(y.contiguous(), weights.contiguous(), shuffle.rows.contiguous())
