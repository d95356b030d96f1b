"""Turning a quantised matrix into the run's precision, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.quantized_base import levels
from anyshard.kernels.triton.tiles import programs, store, tile_rows
from anyshard.layout.codes import BLOCK, block_bytes

_BLOCKS = 32


@triton.jit(do_not_specialize=["blocks"])
def expand(
    words, table, out, blocks,
    WIDTH: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    PER_WORD: tl.constexpr = 32 // BITS
    CODE_WORDS: tl.constexpr = BLOCK // PER_WORD
    PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    place = tl.arange(0, BLOCK)[None, :]
    column = block % PER_ROW * BLOCK + place
    inside, start = (block < blocks) & (column < WIDTH), words + block * (CODE_WORDS + 1)
    code = (tl.load(start + place // PER_WORD, inside, 0) >> (place % PER_WORD * BITS)) & ((1 << BITS) - 1)
    scale = tl.load(start + CODE_WORDS, block < blocks, 0).to(tl.float32, bitcast=True)
    store(out + block // PER_ROW * WIDTH + column, tl.load(table + code) * scale, inside)


def dequantize(codes: Tensor, bits: int, width: int, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty((*codes.shape[:-1], width), dtype=dtype)
    if blocks := codes.numel() // block_bytes(bits):
        tile, words = tile_rows(_BLOCKS, blocks, BLOCK), codes.contiguous().view(torch.int32)
        expand[(programs(blocks, tile),)](words, levels(bits, codes.device), out, blocks, width, bits, BLOCK, tile)
    return out
