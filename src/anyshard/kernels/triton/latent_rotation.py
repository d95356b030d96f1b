"""Turning the last channels of each head, as latent attention does. The forward pass touches only those."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import Rotation
from anyshard.kernels.triton.tiles import power_of_two, programs, store, tile_rows

_ROWS = 32


@triton.jit(do_not_specialize=["rows"])
def rotate_last_channels(
    source, target, cos, sin, rows, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, COS: tl.constexpr,
    INTERLEAVED: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The backward pass turns the other way, and copies the other channels too."""
    PLAIN: tl.constexpr = DIM - 2 * PAIRS
    PADDED: tl.constexpr = triton.next_power_of_2(PAIRS)
    row, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside, at = (row < rows) & (pair < PAIRS), row * DIM + PLAIN
    c = tl.load(cos + row // HEADS * COS + pair, inside, 0.0).to(tl.float32)
    s = tl.load(sin + row // HEADS * PAIRS + pair, inside, 0.0).to(tl.float32) * (-1 if BACKWARD else 1)
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PADDED)[None, :]
        both = (row < rows) & (channel < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(source + at + channel, both, 0.0).to(tl.float32), (ROWS, PADDED, 2)))
        store(target + at + channel, tl.reshape(tl.join(a * c - b * s, b * c + a * s), (ROWS, 2 * PADDED)), both)
    else:
        a = tl.load(source + at + pair, inside, 0.0).to(tl.float32)
        b = tl.load(source + at + PAIRS + pair, inside, 0.0).to(tl.float32)
        store(target + at + pair, a * c - b * s, inside)
        store(target + at + PAIRS + pair, b * c + a * s, inside)
    if BACKWARD and PLAIN > 0:
        column = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
        plain = (row < rows) & (column < PLAIN)
        tl.store(target + row * DIM + column, tl.load(source + row * DIM + column, plain), plain)


def _turn(source: Tensor, target: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    tokens, heads, dim = source.shape
    height = tile_rows(_ROWS, tokens * heads, power_of_two(dim))
    rotate_last_channels[(programs(tokens * heads, height),)](
        source, target, cos, sin, tokens * heads, heads, dim, sin.shape[2], cos.shape[2], interleaved, backward, height
    )
    return target


class _RotateLast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _turn(x, x.detach(), cos, sin, interleaved, backward=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (cos, sin), turned = ctx.saved_tensors, gradient.new_empty(gradient.shape)
        return _turn(gradient.contiguous(), turned, cos, sin, ctx.interleaved, backward=True), None, None, None


def rotate_last(x: Tensor, rotation: Rotation, interleaved: bool) -> Tensor:
    return _RotateLast.apply(x.contiguous(), *rotation, interleaved)
