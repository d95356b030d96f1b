"""One launch multiplies all groups of rows, each by its expert's matrix. The host never learns the groups' sizes.

A tile lies within one group, and every program finds its own from the bounds. No sum is split between programs, so runs
repeat. The tiles for Hopper are those that vLLM publishes for Qwen3-30B-A3B on an H200.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import Groups
from anyshard.kernels.triton.tiles import dot, inlined, power_of_two, programs, steps, store, tile_columns, tile_rows

# Neighbouring programs take this many tiles down before they go across, so that they share factors in the L2 cache.
_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """Along the summed axis."""
    warps: int
    stages: int


_LARGE, _MEDIUM = Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3)
_FEW_ROWS, _FLOAT32 = Tile(16, 64, 128, 4, 3), Tile(64, 64, 32, 4, 2)
_SUM_ROWS, _SUM_COLUMNS, _LONGEST_SIDE = 64, 64, 512
_MOST_FEW_ROWS = 16
"""Up to this mean size of a group, as in decoding, the time goes into reading the weights."""


@inlined
def tiles_of_groups(bounds, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr):
    """Return how many tiles high each group is: [SLOTS], with zeros past the last expert."""
    slot = tl.arange(0, SLOTS)
    sizes = tl.load(bounds + slot + 1, slot < EXPERTS, 0) - tl.load(bounds + slot, slot < EXPERTS, 0)
    return (sizes + (ROWS - 1)) // ROWS


@inlined
def group_of(tile, tiles, SLOTS: tl.constexpr):
    """Return a tile's expert, that group's first tile and its height, which is 0 if the tile lies past all groups."""
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    return expert, tl.sum(tl.where(earlier, tiles, 0)), tl.sum(tl.where(tl.arange(0, SLOTS) == expert, tiles, 0))


@inlined
def in_bands(index, high, ACROSS: tl.constexpr):
    """Return where a matrix's tile number `index` lies: down, and across."""
    top, within = index // (_BAND * ACROSS) * _BAND, index % (_BAND * ACROSS)
    height = tl.minimum(high - top, _BAND)
    return top + within % height, within // height


@triton.jit
def grouped_product(
    a, b, bias, out, bounds, a_scales, b_scales, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, B_EXPERT: tl.constexpr, B_COLUMN: tl.constexpr, B_DEPTH: tl.constexpr, B_STEP: tl.constexpr,
    COARSE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The B_ constants are b's strides; B_STEP leads from one tile's depth to the next."""
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    expert, first, high = group_of(tl.program_id(0) // ACROSS, tiles_of_groups(bounds, EXPERTS, SLOTS, ROWS), SLOTS)
    if high == 0:
        return
    down, across = in_bands(tl.program_id(0) - first * ACROSS, high, ACROSS)
    top, expert = tl.load(bounds + expert).to(tl.int64) + down * ROWS, expert.to(tl.int64)
    row, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_rows, in_columns = row < (tl.load(bounds + expert + 1) - top).to(tl.int32), column < N
    a_tile = a + (top + row) * K + depth[None, :]
    b_tile = b + expert * B_EXPERT + column.to(tl.int64) * B_COLUMN + depth[:, None] * B_DEPTH
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        a_inside, b_inside = in_rows, in_columns
        if K % DEPTH:
            left = K - step * DEPTH
            a_inside, b_inside = in_rows & (depth[None, :] < left), in_columns & (depth[:, None] < left)
        total = dot(tl.load(a_tile, a_inside, 0.0), tl.load(b_tile, b_inside, 0.0), total, COARSE)
        a_tile += DEPTH
        b_tile += B_STEP
    if a_scales is not None:
        total *= tl.load(a_scales + expert) * tl.load(b_scales + expert)
    if bias is not None:
        total += tl.load(bias + expert * N + column, in_columns, 0.0).to(tl.float32)
    store(out + (top + row) * N + column, total, in_rows & in_columns)


@inlined
def weight_tile(N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return a program's expert, and its rows: [ROWS, 1] and columns: [1, COLUMNS] of that expert's matrix."""
    HIGH: tl.constexpr = (N + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    down, across = in_bands(tl.program_id(0) % (HIGH * ACROSS), HIGH, ACROSS)
    row, column = down * ROWS + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.program_id(0) // (HIGH * ACROSS), row, column


@inlined
def write_or_add(out, out_, total, expert, row, column, used, N: tl.constexpr, K: tl.constexpr):
    """One of the two destinations is given. Nothing is added for an expert that was not `used`."""
    at, inside = (expert.to(tl.int64) * N + row) * K + column, (row < N) & (column < K)
    if out is not None:
        tl.store(out + at, total, inside)
    elif used:
        # An element has one writer, so the order is fixed. Loading it would take the registers of a second program.
        tl.atomic_add(out_ + at, total, inside, sem="relaxed")


@triton.jit
def grouped_weight_product(
    gradient, x, out, out_, bounds, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, row, column = weight_tile(N, K, ROWS, COLUMNS)
    start = tl.load(bounds + expert)
    size, depth = tl.load(bounds + expert + 1) - start, tl.arange(0, DEPTH)
    gradient_tile = gradient + (start.to(tl.int64) + depth[None, :]) * N + row
    x_tile = x + (start.to(tl.int64) + depth[:, None]) * K + column
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in steps((size + DEPTH - 1) // DEPTH):
        left = size - step * DEPTH
        upstream = tl.load(gradient_tile, (row < N) & (depth[None, :] < left), 0.0)
        total = dot(upstream, tl.load(x_tile, (depth[:, None] < left) & (column < K), 0.0), total)
        gradient_tile += DEPTH * N
        x_tile += DEPTH * K
    write_or_add(out, out_, total, expert, row, column, size > 0, N, K)


@triton.jit
def grouped_sums(x, out, bounds, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    expert, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in steps((stop - start + ROWS - 1) // ROWS):
        row = start.to(tl.int64) + step * ROWS + tl.arange(0, ROWS)[:, None]
        total += tl.load(x + row * WIDTH + column, (row < stop) & (column < WIDTH), 0.0).to(tl.float32)
    tl.store(out + expert * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """Return how many tiles high the groups can be together, however the rows fall."""
    return (rows + min(experts, rows) * (height - 1)) // height


def launch_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    groups: Groups,
    b_strides: tuple[int, int, int, int],
    tile: Tile,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    coarse: bool = False,
) -> Tensor:
    (m, k), n, experts = a.shape, out.shape[1], len(groups.bounds) - 1
    if out.numel():
        grouped_product[(most_tiles(m, experts, tile.rows) * programs(n, tile.columns),)](
            a, b, None if bias is None else bias.contiguous(), out, groups.bounds, *scales,
            experts, power_of_two(experts), n, k, *b_strides, coarse, tile.rows, tile.columns, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out


def fitted(side: int, size: int) -> int:
    """Shorten a tile's side for a thin matrix, such as an adapter. Tensor cores take no fewer than 16."""
    return max(min(tile_columns(side, size), _LONGEST_SIDE), 16)


class GroupedProducts:
    def __init__(self, major: int, steady: bool) -> None:
        """major: of the card's compute capability. steady: a row's bits must not depend on how many rows there are."""
        # Only the data-centre cards from Hopper on have the shared memory for the large tile.
        self._large, self._steady = _LARGE if major in (9, 10) else _MEDIUM, steady

    def multiply(self, a: Tensor, b: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        experts, n, k = b.shape
        if a.dtype == torch.float32:
            tile = _FLOAT32
        elif len(a) <= _MOST_FEW_ROWS * experts and not self._steady:
            tile = _FEW_ROWS
        else:
            tile = self._large
        rows = max(tile.rows, fitted(tile.rows, len(a)))
        tile = tile._replace(rows=rows, columns=fitted(tile.columns, n), depth=fitted(tile.depth, k))
        strides = b.stride(0), b.stride(1), b.stride(2), b.stride(2) * tile.depth
        return launch_product(a.contiguous(), b, bias, a.new_empty(len(a), n), groups, strides, tile)

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        # Two programs with the medium tile share a multiprocessor, so one multiplies while the other adds to `out`.
        experts, n, k = out.shape
        tile = _FLOAT32 if x.dtype == torch.float32 else _MEDIUM
        rows, columns, depth = (
            fitted(tile.rows, n),
            fitted(tile.columns, k),
            max(tile.depth, fitted(tile.depth, len(x))),
        )
        if out.numel():
            grouped_weight_product[(experts * programs(n, rows) * programs(k, columns),)](
                gradient.contiguous(), x.contiguous(), *destinations(out, overwrite), groups.bounds, n, k,
                rows, columns, depth, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip

    def sums(self, x: Tensor, groups: Groups) -> Tensor:
        out = x.new_empty(len(groups.bounds) - 1, x.shape[1], dtype=torch.float32)
        columns = tile_columns(_SUM_COLUMNS, x.shape[1])
        if out.numel():
            grouped_sums[len(out), programs(x.shape[1], columns)](
                x.contiguous(), out, groups.bounds, x.shape[1], tile_rows(_SUM_ROWS, len(x), columns), columns
            )
        return out


def destinations(out: Tensor, overwrite: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return the arguments `out` and `out_` of a weight gradient's kernel."""
    assert out.is_contiguous()
    return (out, None) if overwrite else (None, out)
