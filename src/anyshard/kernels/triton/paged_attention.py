"""Attention over a paged cache, also for prompts. Its launch depends on no row's length, so a graph can hold it.

A program takes one key-value head of one row, and a tile of the pairs of a token and a query head that read it. So a
row's keys are read once for all those heads. Few rows would leave most of a card idle: then each row's keys are split
among several programs, and a second kernel joins their results. Scores are in units of log 2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels import paging
from anyshard.kernels.triton import tiles
from anyshard.kernels.triton.attention_kernels import load_parts, load_rows, scaled_products
from anyshard.kernels.triton.tiles import dot, power_of_two, programs, rounded, steps, store

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
"""Stands for the largest of no scores. With minus infinity, a difference of two would be NaN."""
_NO_WINDOW = 1 << 30
_NARROWEST = 16
_PROGRAMS_WANTED = 512
_MOST_SPLITS = 32
_BYTES_OF_A_STEP = 32 * 1024
_MOST_SUMS = 8192
"""The float32 results that one program keeps in its registers."""


@triton.jit(do_not_specialize=["table", "positions", "table_stride", "window", "splits"])
def attend_to_pages(
    out, log_sums, query, keys, values, table, positions, bounds, slopes, sinks,
    query_stride, key_stride, value_stride, table_stride, window, splits, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
    CHANNELS: tl.constexpr, TAIL: tl.constexpr, VALUES: tl.constexpr,
    BLOCK: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """out: [tokens, heads, splits, WIDTH]. log_sums: [tokens, heads, splits], or None with one split."""
    row, kv_head, split = tl.program_id(1), tl.program_id(2) // splits, tl.program_id(2) % splits
    if bounds is None:
        first, pairs = row, GROUP
    else:
        first = tl.load(bounds + row)
        pairs = (tl.load(bounds + row + 1) - first) * GROUP
    wanted = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pair = tl.minimum(wanted, pairs - 1)
    token, head = (first + pair // GROUP).to(tl.int64), kv_head * GROUP + pair % GROUP
    position = tl.load(positions + token).to(tl.int32)
    q, q_tail = load_parts(query, token * query_stride + head * DIM, 1, DIM, CHANNELS, TAIL)

    low, high = tl.maximum(tl.min(position) - window + 1, 0), tl.max(position) + 1
    all_steps = tl.where(tl.program_id(0) * TILE < pairs, (high - low + KEYS - 1) // KEYS, 0)
    share = (all_steps + splits - 1) // splits
    top, total = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, top)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((TILE, VALUES), tl.float32)
    for step in steps(tl.maximum(tl.minimum(share, all_steps - split * share), 0)):
        seen = low + (split * share + step) * KEYS + tl.arange(0, KEYS)
        inside = tl.minimum(seen, high - 1)
        slot = tl.load(table + row.to(tl.int64) * table_stride + inside // BLOCK).to(tl.int64) * BLOCK + inside % BLOCK
        k, k_tail = load_parts(keys + kv_head * DIM, slot, key_stride, DIM, CHANNELS, TAIL)
        scores, _ = scaled_products(q, q_tail, k, k_tail, cap, SCALE, TAIL)
        back = position[:, None] - seen[None, :]
        if slopes is not None:
            scores -= (tl.load(slopes + head) * _LOG2_E)[:, None] * back.to(tl.float32)
        scores = tl.where((back >= 0) & (back < window), scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        v = load_rows(values + kv_head * WIDTH, slot, value_stride, WIDTH, VALUES)
        mixed = dot(rounded(weights, v.dtype), v, mixed * shrink[:, None])
        top, total = higher, total * shrink + tl.sum(weights, 1)

    # A split may have seen nothing.
    total = tl.where(total == 0, 1.0, total)
    place, channel = (token * HEADS + head) * splits + split, tl.arange(0, VALUES)[None, :]
    store(out + place[:, None] * WIDTH + channel, mixed / total[:, None], (wanted < pairs)[:, None] & (channel < WIDTH))
    if log_sums is not None:
        tl.store(log_sums + place, top + tl.log2(total), wanted < pairs)


@triton.jit(do_not_specialize=["splits"])
def join_splits(out, parts, log_sums, splits, WIDTH: tl.constexpr, VALUES: tl.constexpr, SPLITS: tl.constexpr):
    pair, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, VALUES)
    own = tl.load(log_sums + pair * splits + split, split < splits, _LOWEST)
    weights = tl.exp2(own - tl.max(own))
    real = (split < splits)[:, None] & (channel < WIDTH)[None, :]
    mixed = tl.load(parts + (pair * splits + split)[:, None] * WIDTH + channel[None, :], real, 0.0)
    store(out + pair * WIDTH + channel, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), channel < WIDTH)


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: paging.Pages, scoring: paging.Scoring
) -> Tensor:
    """The heads of a slot must lie side by side in `keys` and in `values`."""
    (tokens, heads, dim), (_, kv_heads, width) = query.shape, values.shape
    if query.stride(2) != 1 or query.stride(1) != dim:
        query = query.contiguous()
    group, padded = heads // kv_heads, max(power_of_two(width), _NARROWEST)
    channels, tail = _channels(dim)
    most_pairs = min(_MOST_SUMS // padded, 32 if query.dtype == torch.float32 else 128)
    # One size for decoding and one for prompts, since each is compiled.
    tile = max(min(power_of_two(group), most_pairs) if pages.bounds is None else most_pairs, _NARROWEST)
    fitting = _BYTES_OF_A_STEP // (power_of_two(channels + padded) * query.itemsize)
    grid = programs(pages.longest * group, tile), len(pages.table), kv_heads
    splits = 1
    if pages.bounds is None and not tiles.INTERPRETER_TILE:
        splits = min(max(_PROGRAMS_WANTED // (grid[0] * grid[1] * grid[2]), 1), _MOST_SPLITS)
    out = parts = query.new_empty(tokens, heads, width)
    log_sums = None
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, width, dtype=torch.float32)
        log_sums = parts.new_empty(tokens, heads, splits)
    attend_to_pages[grid[0], grid[1], grid[2] * splits](
        parts, log_sums, query, keys, values, pages.table, pages.positions, pages.bounds, scoring.slopes, scoring.sinks,
        query.stride(0), keys.stride(0), values.stride(0), pages.table.stride(0),
        min(scoring.window or _NO_WINDOW, _NO_WINDOW), splits, scoring.cap,
        heads, group, dim, width, scoring.scale, channels, tail, padded, paging.BLOCK, tile,
        min(max(fitting, _NARROWEST), 64),
        num_warps=8 if tile * padded >= _MOST_SUMS else 4, num_stages=1 if query.dtype == torch.float32 else 3,
    )  # fmt: skip
    if splits > 1:
        join_splits[(tokens * heads,)](out, parts, log_sums, splits, width, padded, _MOST_SPLITS)
    return out


def _channels(dim: int) -> tuple[int, int]:
    """Return CHANNELS and TAIL: a latent of 576 channels is held as 512 and 64."""
    half = power_of_two(dim) // 2
    if half >= 128 and dim - half <= half // 2:
        return half, max(power_of_two(dim - half), _NARROWEST)
    return max(power_of_two(dim), _NARROWEST), 0
