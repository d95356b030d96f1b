"""Frozen weights in 4 or 8 bits, in the blocks of `layout/codes.py`.

A weight is its block's largest magnitude times one of 16 or 255 levels between -1 and 1. The 16 are QLoRA's NF4:
quantiles of the normal distribution. Since -1 and 1 are levels, quantising the values again gives the same bytes.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.layout.codes import BLOCK, block_bytes

NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@functools.cache
def levels(bits: int, device: torch.device) -> Tensor:
    """-> [2 ** bits], float32: what each code stands for."""
    values = NF4 if bits == 4 else [(code - 128) / 127 for code in range(256)]
    return torch.tensor(values, dtype=torch.float32, device=device)


def quantize(values: Tensor, bits: int) -> Tensor:
    """[..., width] -> [..., blocks x block_bytes], uint8. Every step rounds alike on all devices."""
    blocks = F.pad(values.float(), (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)).contiguous()
    scales = blocks.abs().amax(dim=-1, keepdim=True)
    ratios = blocks / torch.where(scales > 0, scales, 1.0)
    if bits == 8:
        codes = ratios.mul_(127).round_().add_(128).to(torch.uint8)
    else:
        table = levels(bits, values.device)
        nearest = torch.bucketize(ratios, (table[1:] + table[:-1]) / 2, out_int32=True).to(torch.uint8)
        codes = nearest[..., 0::2] | nearest[..., 1::2] << 4
    return torch.cat([codes, scales.view(torch.uint8)], dim=-1).flatten(-2)


def dequantize(codes: Tensor, bits: int, width: int, dtype: torch.dtype) -> Tensor:
    """[..., blocks x block_bytes], uint8 -> [..., width]."""
    blocks = codes.unflatten(-1, (-1, block_bytes(bits)))
    indices, scales = blocks[..., :-4].int().flatten(), blocks[..., -4:].view(torch.float32)
    values = _levels_by_byte(bits, codes.device).index_select(0, indices).view(torch.float32)
    values = values.view(*blocks.shape[:-1], BLOCK).mul_(scales).flatten(-2)
    return values[..., :width].to(dtype).contiguous()


@functools.cache
def _levels_by_byte(bits: int, device: torch.device) -> Tensor:
    """-> [256]. The two levels of a byte are one 64-bit number, which takes one look-up."""
    table = levels(bits, device)
    if bits == 8:
        return table
    return torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1).view(torch.int64)[:, 0]
