"""How much of a tensor one program takes, and the few steps that the interpreter must do differently from a GPU.

Two conventions hold for all kernels. Offsets are 64-bit, since logits pass 2**31 elements. And an argument whose name
ends in an underscore is both read and overwritten, which is how a step's bytes are counted.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# The interpreter's time goes with the number of programs, not with their size.
INTERPRETER_TILE = (1 << 18) * INTERPRETED.value


def power_of_two(size: int) -> int:
    """Return the smallest that is at least `size`. Triton's own costs microseconds at every launch."""
    return 1 << max(size - 1, 0).bit_length()


def programs(size: int, tile: int) -> int:
    return -(-size // tile)


def tile_rows(on_gpu: int, rows: int, columns: int) -> int:
    """Return the rows of a tile that has `columns` columns. On a GPU it must not vary, or each size would compile."""
    return max(on_gpu, min(INTERPRETER_TILE // columns, power_of_two(rows)))


def tile_columns(on_gpu: int, width: int) -> int:
    return min(max(on_gpu, INTERPRETER_TILE), power_of_two(width))


def warps_for(elements: int) -> int:
    return min(max(elements // 512, 4), 16)


def _interpreted_range(stop: Any) -> range:
    # Triton 3.6's interpreter cannot turn its scalars into integers under NumPy 2.4.
    return range(stop.handle.data.item())


steps = _interpreted_range if INTERPRETED else tl.range


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. The interpreter runs it as it is, and would spend a millisecond a call."""
    return function if INTERPRETED else triton.jit(function)


if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # It works out for every integer operation whether that overflowed, which takes half its time, and never reports it.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)


@inlined
def rounded(x, dtype: tl.constexpr):
    """Round float32 values to the nearest of `dtype`. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits)
        x = (nearest >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@inlined
def store(pointers, values, mask):
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask)


@inlined
def tanh(x):
    """Triton's own is in a vendor's library, which the interpreter lacks. Near 0 a series avoids the cancellation."""
    decay, square = tl.exp(-2 * tl.abs(x)), tl.minimum(x * x, 1.0)
    far = (1 - decay) / (1 + decay)
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, near, tl.where(x < 0, -far, far))


@inlined
def dot(a, b, total, COARSE: tl.constexpr = False):
    """Return total + a @ b. Float32 factors take three TF32 products, which keeps their precision.

    Hopper sums FP8 products in fewer bits than float32 has. Unless COARSE, it does so within one call only.
    """
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype.is_fp8() and not COARSE:
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)
    return total
