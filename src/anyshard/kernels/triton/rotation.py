"""Norming and rotating queries and keys inside the fused product. The backward pass writes one fused gradient.

A head is held as two halves, so that each channel lies opposite the one that it turns with. Channels that do not turn
fill up both halves, with a cosine of 1 and a sine of 0.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import NormWeights, QueryKeyValue, Rotation
from anyshard.kernels.triton.tiles import inlined, power_of_two, programs, store, tile_rows, warps_for

_TILE = 1024


@inlined
def _places(tokens, HEADS: tl.constexpr, DIM: tl.constexpr, TURNING: tl.constexpr, TOKENS: tl.constexpr):
    """Return the tile's tokens and heads: [rows, 1], and each half's channels: [1, columns] and mask."""
    PADDED: tl.constexpr = triton.next_power_of_2(HEADS)
    HALF: tl.constexpr = (DIM + 1) // 2
    row, column = tl.arange(0, TOKENS * PADDED)[:, None], tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    token, head = tl.program_id(0).to(tl.int64) * TOKENS + row // PADDED, row % PADDED
    if 2 * TURNING == DIM or TURNING == 0:
        first, second = column, column + HALF
    else:
        first = column + tl.where(column < TURNING, 0, TURNING)
        second = column + tl.where(column < TURNING, TURNING, HALF)
    real = (token < tokens) & (head < HEADS)
    return token, head, first, second, real & (column < HALF), real & (second < DIM)


@inlined
def _halves(pointers, first, second, in_first, in_second):
    a, b = tl.load(pointers + first, in_first, 0.0), tl.load(pointers + second, in_second, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@inlined
def _turned(a, b, cos, sin, token, first, inside, DIM: tl.constexpr, TURNING: tl.constexpr, SIGN: tl.constexpr):
    turns = inside & (first < TURNING)
    c = tl.load(cos + token * DIM + first, turns, 1.0).to(tl.float32)
    s = tl.load(sin + token * TURNING + first, turns, 0.0).to(tl.float32) * SIGN
    return a * c - b * s, b * c + a * s


@inlined
def _unit(a, b, in_first, in_second, eps, DIM: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        mean = tl.sum(a + b, 1, keep_dims=True) / DIM
        a, b = tl.where(in_first, a - mean, 0.0), tl.where(in_second, b - mean, 0.0)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
    return a * scale, b * scale, scale


@inlined
def _forward(
    source, target, gain, bias, cos, sin, tokens, eps, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNING: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """SOURCE and TARGET: the elements from one token to the next."""
    token, head, first, second, in_first, in_second = _places(tokens, HEADS, DIM, TURNING, TOKENS)
    a, b = _halves(source + token * SOURCE + head * DIM, first, second, in_first, in_second)
    if gain is not None:
        a, b, _ = _unit(a, b, in_first, in_second, eps, DIM, bias is not None)
        gain_a, gain_b = _halves(gain, first, second, first < DIM, second < DIM)
        a, b = a * gain_a, b * gain_b
        if bias is not None:
            bias_a, bias_b = _halves(bias, first, second, first < DIM, second < DIM)
            a, b = a + bias_a, b + bias_b
    if TURNING > 0:
        a, b = _turned(a, b, cos, sin, token, first, in_first, DIM, TURNING, 1)
    store(target + token * TARGET + head * DIM + first, a, in_first)
    store(target + token * TARGET + head * DIM + second, b, in_second)


@inlined
def _backward(
    upstream, token_stride, head_stride, source, target, gain, parts, cos, sin, tokens, eps, FUSED: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNING: tl.constexpr, TOKENS: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    """parts: [programs, 1 or 2, DIM], for the gain's gradient and then any bias's."""
    token, head, first, second, in_first, in_second = _places(tokens, HEADS, DIM, TURNING, TOKENS)
    a, b = _halves(
        upstream + token * token_stride + head.to(tl.int64) * head_stride, first, second, in_first, in_second
    )
    if TURNING > 0:
        a, b = _turned(a, b, cos, sin, token, first, in_first, DIM, TURNING, -1)
    at = token * FUSED + head * DIM
    if gain is not None:
        unit_a, unit_b = _halves(source + at, first, second, in_first, in_second)
        unit_a, unit_b, scale = _unit(unit_a, unit_b, in_first, in_second, eps, DIM, CENTRED)
        own = parts + tl.program_id(0).to(tl.int64) * (2 * DIM if CENTRED else DIM)
        has_first = tl.arange(0, first.shape[1])[None, :] < (DIM + 1) // 2
        tl.store(own + first, tl.sum(a * unit_a, 0, keep_dims=True), has_first)
        tl.store(own + second, tl.sum(b * unit_b, 0, keep_dims=True), second < DIM)
        if CENTRED:
            tl.store(own + DIM + first, tl.sum(a, 0, keep_dims=True), has_first)
            tl.store(own + DIM + second, tl.sum(b, 0, keep_dims=True), second < DIM)
        gain_a, gain_b = _halves(gain, first, second, first < DIM, second < DIM)
        a, b = a * gain_a, b * gain_b
        along = tl.sum(a * unit_a + b * unit_b, 1, keep_dims=True) / DIM
        if CENTRED:
            mean = tl.sum(a + b, 1, keep_dims=True) / DIM
            a, b = a - mean, b - mean
        a, b = (a - unit_a * along) * scale, (b - unit_b * along) * scale
    store(target + at + first, a, in_first)
    store(target + at + second, b, in_second)


@triton.jit(do_not_specialize=["tokens"])
def rotate_forward(
    source, target, query_gain, query_bias, key_gain, key_bias, cos, sin, tokens, eps,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    DIM: tl.constexpr, TURNING: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    _forward(
        source, target, query_gain, query_bias, cos, sin, tokens, eps, SOURCE, TARGET, QUERIES, DIM, TURNING, TOKENS
    )
    source, target = source + QUERIES * DIM, target + QUERIES * DIM
    _forward(source, target, key_gain, key_bias, cos, sin, tokens, eps, SOURCE, TARGET, KEYS, DIM, TURNING, TOKENS)


@triton.jit(do_not_specialize=["tokens"])
def rotate_backward(
    of_query, query_token, query_head, of_key, key_token, key_head, of_value, value_token, value_head,
    source, target, query_gain, query_parts, key_gain, key_parts, cos, sin, tokens, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, TURNING: tl.constexpr, TOKENS: tl.constexpr,
    CENTRED: tl.constexpr,
):  # fmt: skip
    FUSED: tl.constexpr = (QUERIES + 2 * KEYS) * DIM
    _backward(
        of_query, query_token, query_head, source, target, query_gain, query_parts, cos, sin, tokens, eps,
        FUSED, QUERIES, DIM, TURNING, TOKENS, CENTRED,
    )  # fmt: skip
    _backward(
        of_key, key_token, key_head, source + QUERIES * DIM if source is not None else source, target + QUERIES * DIM,
        key_gain, key_parts, cos, sin, tokens, eps, FUSED, KEYS, DIM, TURNING, TOKENS, CENTRED,
    )  # fmt: skip
    _backward(
        of_value, value_token, value_head, None, target + (QUERIES + KEYS) * DIM, None, None, None, None, tokens, eps,
        FUSED, KEYS, DIM, 0, TOKENS, False,
    )  # fmt: skip


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: Tensor, counts: list[int], cos: Tensor | None, sin: Tensor | None, eps: float, *norms: Any
    ) -> Any:
        """norms: the queries' gain and bias, then the keys'; each may be None."""
        (tokens, _, dim), (queries, keys, _) = fused.shape, counts
        source = target = fused.detach()[:, : queries + keys]
        # A norm's gradient needs its input, so then the results cannot take that input's place.
        keeps_source = norms[0] is not None and any(ctx.needs_input_grad)
        if keeps_source:
            target = fused.new_empty(source.shape)
        turning, (height, warps) = 0 if sin is None else sin.shape[-1], _tile(tokens, queries, dim)
        rotate_forward[(programs(tokens, height),)](
            source, target, *norms, cos, sin, tokens, eps, source.stride(0), target.stride(0), queries, keys, dim,
            turning, height, num_warps=warps,
        )  # fmt: skip
        ctx.save_for_backward(source if keeps_source else None, cos, sin, norms[0], norms[2])
        ctx.eps, ctx.centred, ctx.turning = eps, norms[1] is not None, turning
        return target[:, :queries], target[:, queries:], fused.detach()[:, queries + keys :]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        source, cos, sin, query_gain, key_gain = ctx.saved_tensors
        (tokens, queries, dim), keys = gradients[0].shape, gradients[1].shape[1]
        fused = gradients[0].new_empty(tokens, queries + 2 * keys, dim)
        height, warps = _tile(tokens, queries, dim)
        count, strided = programs(tokens, height), list[Any]()
        for gradient in gradients:
            gradient = gradient if gradient.stride(2) == 1 else gradient.contiguous()
            strided += [gradient, gradient.stride(0), gradient.stride(1)]
        query_parts = key_parts = None
        if source is not None:
            query_parts, key_parts = (fused.new_empty(count, 1 + ctx.centred, dim, dtype=torch.float32) for _ in "qk")
        rotate_backward[(count,)](
            *strided, source, fused, query_gain, query_parts, key_gain, key_parts, cos, sin, tokens, ctx.eps,
            queries, keys, dim, ctx.turning, height, ctx.centred, num_warps=warps,
        )  # fmt: skip
        return fused, None, None, None, None, *_gain_and_bias(query_parts), *_gain_and_bias(key_parts)


def _gain_and_bias(parts: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if parts is None:
        return None, None
    sums = parts.sum(0)
    return sums[0], sums[1] if len(sums) > 1 else None


def _tile(tokens: int, heads: int, dim: int) -> tuple[int, int]:
    """Return the tokens of a program, and its warps."""
    half = power_of_two(heads) * power_of_two((dim + 1) // 2)
    return tile_rows(max(1, _TILE // half), tokens, half), warps_for(2 * half)


def split_heads(
    fused: Tensor,
    counts: list[int],
    rotation: Rotation | None,
    query_norm: NormWeights | None,
    key_norm: NormWeights | None,
) -> QueryKeyValue:
    cos, sin = rotation or (None, None)
    if query_norm and key_norm:
        norms = query_norm.gain, query_norm.bias, key_norm.gain, key_norm.bias
        return _SplitHeads.apply(fused.contiguous(), counts, cos, sin, query_norm.eps, *norms)
    if rotation:
        return _SplitHeads.apply(fused.contiguous(), counts, cos, sin, 0.0, None, None, None, None)
    query, key, value = fused.split(counts, dim=1)
    return query, key, value
