"""Dropout with the masks of `hashing.py`, in one pass and with no mask in memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.hashing import keep_threshold
from anyshard.kernels.triton.tiles import inlined, programs, store, tile_columns, tile_rows

_ROWS, _COLUMNS = 8, 256


@inlined
def mix(keys):
    keys = (keys ^ ((keys >> 16) & 0xFFFF)) * -2048144789
    keys = (keys ^ ((keys >> 13) & 0x7FFFF)) * -1028477387
    return keys ^ ((keys >> 16) & 0xFFFF)


@inlined
def is_kept(row_keys, column_keys, threshold):
    values = row_keys + column_keys
    return (values ^ (values >> 15)) * -2048144789 >= threshold


@triton.jit(do_not_specialize=["token_keys", "rows", "site", "first_channel", "threshold"])
def drop(
    x, token_keys, out, rows, site, first_channel, threshold, factor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    kept = is_kept(mix(tl.load(token_keys + row, row < rows, 0) ^ site), mix(first_channel + column + 1), threshold)
    store(out + at, tl.load(x + at, inside, 0.0).to(tl.float32) * tl.where(kept, factor, 0.0), inside)


def _dropped(x: Tensor, token_keys: Tensor, probability: float, site: int, first_channel: int) -> Tensor:
    x = x.contiguous()
    (rows, width), out = x.shape, torch.empty_like(x)
    columns = tile_columns(_COLUMNS, width)
    height = tile_rows(_ROWS, rows, columns)
    drop[programs(rows, height), programs(width, columns)](
        x, token_keys, out, rows, site, first_channel, keep_threshold(probability), 1 / (1 - probability),
        width, height, columns,
    )  # fmt: skip
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token_keys: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(token_keys)
        ctx.settings = settings
        return _dropped(x, token_keys, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _dropped(gradient, ctx.saved_tensors[0], *ctx.settings), None, None, None, None


def dropout(x: Tensor, probability: float, token_keys: Tensor, site: int, first_channel: int) -> Tensor:
    return _Dropout.apply(x, token_keys.contiguous(), probability, site, first_channel)
