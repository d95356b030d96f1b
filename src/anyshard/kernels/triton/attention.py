"""Launching the attention kernels: their tiles for each kind of card, and their place in autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.kernels.hashing import keep_threshold
from anyshard.kernels.interface import AttentionRoute
from anyshard.kernels.mask import AttentionMask, evenly_shared
from anyshard.kernels.sinks import sink_gradient
from anyshard.kernels.triton import attention_kernels as kernels
from anyshard.kernels.triton.tiles import INTERPRETER_TILE, power_of_two, programs

_LARGEST_HEAD_BYTES = 512
_NO_WINDOW = 1 << 30
_KEYS_BLOCK = 1024


class Tiling(NamedTuple):
    tile: int
    """The tokens that a program owns."""
    block: int
    """The other side's tokens that it takes at a time."""
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling


# By the most channels of a key and a value together, in 16 bits. Hopper and Blackwell have 227 KiB of shared memory,
# and other cards as little as 99.
_ROOMY = {
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    256: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    320: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2)),
    512: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2)),
}
_COMPACT = {
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
    256: Tilings(Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2)),
    512: Tilings(Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 2), Tiling(32, 16, 8, 2)),
}
# Three TF32 products each need their own registers.
_FLOAT32 = Tilings(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1))


def _tile_channels(query: Tensor, value: Tensor) -> tuple[int, int, int]:
    """Return the kernels' CHANNELS, TAIL and VALUES."""
    dim, values = query.shape[2], max(power_of_two(value.shape[2]), 16)
    if 128 < dim <= 192:
        return 128, max(power_of_two(dim - 128), 16), values
    return max(power_of_two(dim), 16), 0, values


def tilings_for(major: int, query: Tensor, value: Tensor) -> Tilings:
    """major: the card's compute capability."""
    if INTERPRETER_TILE:
        size = min(max(power_of_two(query.shape[0]), 16), 256)
        tiling = Tiling(size, size, 4, 1)
        return Tilings(tiling, tiling, tiling)
    if query.dtype == torch.float32:
        return _FLOAT32
    table, channels = _ROOMY if major in (9, 10) else _COMPACT, sum(_tile_channels(query, value))
    return next(tilings for most, tilings in table.items() if channels <= most)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: AttentionMask, major: int
    ) -> Tensor:
        (tokens, heads, _), out = query.shape, query.new_empty(*query.shape[:2], value.shape[2])
        log_sums = query.new_empty(heads, len(mask.packing.spans), dtype=torch.float32)
        ctx.mask, ctx.tilings = mask, tilings_for(major, query, value)
        inputs = _arguments(query, key, value, mask)
        _launch(kernels.attention_forward, ctx.tilings.forward, tokens, heads, out, log_sums, sinks, *inputs)
        ctx.save_for_backward(query, key, value, out, log_sums, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        query, key, value, out, log_sums, sinks = ctx.saved_tensors
        (tokens, heads, _), upstream = query.shape, upstream.contiguous()
        of_query, of_key, of_value = (x.new_empty(x.shape) for x in (query, key, value))
        deltas, inputs = torch.empty_like(log_sums), _arguments(query, key, value, ctx.mask)
        own = of_query, deltas, upstream, out, log_sums
        _launch(kernels.attention_query_gradient, ctx.tilings.queries, tokens, heads, *own, *inputs)
        own = of_key, of_value, deltas, upstream, log_sums
        _launch(kernels.attention_key_gradients, ctx.tilings.keys, *key.shape[:2], *own, *inputs)
        of_sinks, queries = None, slice(ctx.mask.queries.start, ctx.mask.queries.stop)
        if ctx.needs_input_grad[3]:
            of_sinks = sink_gradient(sinks, log_sums[:, queries] * math.log(2), deltas[:, queries])
        return of_query, of_key, of_value, of_sinks, None, None


def _launch(kernel: Any, tiling: Tiling, tokens: int, heads: int, *arguments: Any) -> None:
    grid = programs(tokens, tiling.tile), heads
    kernel[grid](*arguments, tiling.tile, tiling.block, num_warps=tiling.warps, num_stages=tiling.stages)


def _arguments(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> tuple[Any, ...]:
    """Return the arguments that all three kernels take, from `query` to `VALUES`."""
    (_, heads, dim), spans, tokens = query.shape, mask.packing.spans, len(mask.packing.spans)
    depths, seen_until = mask.packing.tree or (None, None)
    row_keys, column_keys, probability = None, None, 0.0
    if dropout := mask.dropout:
        row_keys, column_keys, probability = (
            spans.new_empty(heads, tokens),
            spans.new_empty(tokens),
            dropout.probability,
        )
        kernels.dropout_keys[programs(tokens, _KEYS_BLOCK), heads](
            dropout.token_keys, spans, row_keys, column_keys, tokens, dropout.site, dropout.heads.start, _KEYS_BLOCK
        )
    return (
        *(query, key, value, query.stride(0), key.stride(0), value.stride(0)),
        *(spans, depths, seen_until, mask.slopes, row_keys, column_keys),
        *(mask.queries.start, mask.queries.stop, mask.keys.start, mask.keys.stop),
        *(tokens, min(mask.window or _NO_WINDOW, _NO_WINDOW), keep_threshold(probability), 1 / (1 - probability)),
        *(mask.cap, heads, heads // key.shape[1], dim, value.shape[2], mask.causal),
        *(mask.scale or dim**-0.5, *_tile_channels(query, value)),
    )


def _with_adjacent_heads(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 and x.stride(1) == x.shape[2] else x.contiguous()


def triton_route(major: int) -> AttentionRoute:
    def suits(query: Tensor, value: Tensor, mask: AttentionMask) -> bool:
        return max(query.shape[2], value.shape[2]) * query.element_size() <= _LARGEST_HEAD_BYTES

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        key, value = evenly_shared(key, mask.kv_of_head), evenly_shared(value, mask.kv_of_head)
        return _Attention.apply(*map(_with_adjacent_heads, (query, key, value)), mask.sinks, mask, major)

    return AttentionRoute("Triton", suits, attend)
