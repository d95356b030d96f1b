"""Dropout masks as a function of the logical position, and so the same in every layout, kernel and recomputation."""

import struct
import zlib

import torch
from torch import Tensor


def site_key(name: str) -> int:
    """Return the int32 key of a place in the model, from its global name."""
    return zlib.crc32(name.encode()) - 2**31


def mix(keys: Tensor) -> Tensor:
    """Scramble int32 values, as MurmurHash3 finishes. The products are meant to wrap."""
    keys = (keys ^ ((keys >> 16) & 0xFFFF)) * -2048144789
    keys = (keys ^ ((keys >> 13) & 0x7FFFF)) * -1028477387
    return keys ^ ((keys >> 16) & 0xFFFF)


def keep_threshold(probability: float) -> int:
    """Return the int32 that an element's hash must reach for the element to be kept."""
    return int(probability * 2**32) - 2**31


def element_hashes(row_keys: Tensor, columns: Tensor) -> Tensor:
    """row_keys: well mixed, and columns, both int32 -> int32, in the shape that the two broadcast to."""
    # Both terms are already random, so one cheap round hides their sum's structure.
    values = row_keys + mix(columns + 1)
    return values.bitwise_xor_(values >> 15).mul_(-2048144789)


def dropout_factors(row_keys: Tensor, columns: range, probability: float) -> Tensor:
    """row_keys: [...], int32 and well mixed -> [..., columns], float32: 0, or 1 / (1 - probability)."""
    indices = torch.arange(columns.start, columns.stop, dtype=torch.int32, device=row_keys.device)
    kept = element_hashes(row_keys[..., None], indices).ge_(keep_threshold(probability))
    # CPU kernels that mix dtypes are not vectorised, so the 0s and 1s become floats by way of their bits.
    (factor_bits,) = struct.unpack("i", struct.pack("f", 1 / (1 - probability)))
    return kept.mul_(factor_bits).view(torch.float32)
