"""The draws of `kernels/drawing.py` in one launch. A program takes a row, and repeats top-p's race without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.drawing import IDS_PER_RACE
from anyshard.kernels.triton.dropout import mix
from anyshard.kernels.triton.tiles import inlined, power_of_two, programs, tile_rows

_LOG2_E = tl.constexpr(1.4426950408889634)
_BLOCKS_AT_ONCE = 32


@inlined
def _waits(key, runner):
    """Return the runners' exponential times, in float64."""
    return -tl.log((mix(key ^ mix(runner + 1)).to(tl.float64) + 2147483648.0 + 0.5) / 4294967296.0)


@inlined
def _weights(logits, top, temperature):
    return tl.exp2((logits - top) / temperature * _LOG2_E)


@inlined
def _race(
    row, key, top, temperature, least, above,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, IDS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Draw among the logits that reach `least` and pass `above`. Returns the id, their weight, and that of all."""
    lane, within = tl.arange(0, TILE), tl.arange(0, IDS)
    best, winners = tl.full((TILE,), -1.0, tl.float64), tl.zeros((TILE,), tl.int32)
    running, everything = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, BLOCKS, TILE):
        ids = (first + lane)[:, None] * IDS + within[None, :]
        logits = tl.load(row + ids, ids < VOCABULARY, -float("inf"))
        weights = _weights(logits, top, temperature)
        sums = tl.sum(tl.where((logits >= least) & (logits > above), weights, 0.0), 1)
        speeds = sums.to(tl.float64) / _waits(key, first + lane)
        winners, best = tl.where(speeds > best, first + lane, winners), tl.maximum(speeds, best)
        running, everything = running + sums, everything + tl.sum(weights, 1)
    block = tl.min(tl.where(best == tl.max(best), winners, BLOCKS - 1))
    own = tl.load(row + block * IDS + within, block * IDS + within < VOCABULARY, -float("inf"))
    entered = tl.where((own >= least) & (own > above), _weights(own, top, temperature), 0.0)
    token = block * IDS + tl.argmax(entered.to(tl.float64) / _waits(key, BLOCKS + within), 0)
    # NaN among the logits must not lead outside the row.
    return tl.minimum(token, VOCABULARY - 1), tl.sum(running), tl.sum(everything)


@triton.jit(do_not_specialize=["keys", "floors"])
def draw_tokens(
    out, logits, keys, floors, stride, temperature, top_p,
    GREEDY: tl.constexpr, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, IDS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """floors: each row's k-th largest logit, or None. top_p: None for 1."""
    number = tl.program_id(0).to(tl.int64)
    row, key, lane = logits + number * stride, tl.load(keys + number), tl.arange(0, TILE * IDS)
    tops, places = tl.full((TILE * IDS,), -float("inf"), tl.float32), tl.zeros((TILE * IDS,), tl.int32)
    for first in range(0, VOCABULARY, TILE * IDS):
        values = tl.load(row + first + lane, first + lane < VOCABULARY, -float("inf"))
        if GREEDY:
            places = tl.where(values > tops, first + lane, places)
        tops = tl.maximum(values, tops)
    top, least = tl.max(tops), -float("inf")
    if floors is not None:
        least = tl.load(floors + number)
    token, weight, total = _race(row, key, top, temperature, least, -float("inf"), VOCABULARY, BLOCKS, IDS, TILE)
    if GREEDY:
        token = tl.min(tl.where(tops == top, places, VOCABULARY - 1))
    elif top_p is not None:
        # After a token from outside the nucleus, draw again from the likelier ones.
        limit, outside = weight * top_p, total > 0
        while outside:
            key = mix(key + 1)
            other, likelier, _ = _race(
                row, key, top, temperature, least, tl.load(row + token), VOCABULARY, BLOCKS, IDS, TILE
            )
            outside = (likelier >= limit) & (likelier > 0)
            token = tl.where(outside, other, token)
    tl.store(out + 2 * number, token.to(tl.float64))
    tl.store(out + 2 * number + 1, ((tl.load(row + token) - top) / temperature - tl.log(total)).to(tl.float64))


def draw(logits: Tensor, keys: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    (rows, vocabulary), greedy = logits.shape, temperature == 0
    out, blocks = logits.new_empty(rows, 2, dtype=torch.float64), programs(vocabulary, IDS_PER_RACE)
    floors = None
    if not greedy and 0 < top_k < vocabulary:
        floors = logits.topk(top_k, sorted=False).values.amin(dim=1)
    tile = min(tile_rows(_BLOCKS_AT_ONCE, blocks, IDS_PER_RACE), power_of_two(blocks))
    draw_tokens[(rows,)](
        out, logits, keys, floors, logits.stride(0), float(temperature or 1), None if top_p == 1 else float(top_p),
        greedy, vocabulary, blocks, IDS_PER_RACE, tile, num_warps=16,
    )  # fmt: skip
    return out
