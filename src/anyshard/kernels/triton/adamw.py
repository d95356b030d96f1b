"""AdamW in one pass: it unscales and clips the gradient, updates the state, and writes the 16-bit weights."""

import math

import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.interface import AdamStep
from anyshard.kernels.triton.tiles import programs, store, tile_columns

_BLOCK = 1024


@triton.jit
def adamw_update(
    master_, gradient, mean_, square_, weights, divisor, skip, size,
    shrink, rate, beta1, rest1, beta2, rest2, root_correction, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.load(skip) == 0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < size
        g = tl.load(gradient + at, inside, 0.0) / tl.load(divisor)
        mean = beta1 * tl.load(mean_ + at, inside, 0.0) + rest1 * g
        square = beta2 * tl.load(square_ + at, inside, 0.0) + rest2 * g * g
        step = rate * mean / (tl.sqrt_rn(square) * root_correction + eps)
        master = tl.load(master_ + at, inside, 0.0) * shrink - step
        tl.store(mean_ + at, mean, inside)
        tl.store(square_ + at, square, inside)
        tl.store(master_ + at, master, inside)
        if weights is not None:
            store(weights + at, master, inside)


def adamw(
    master: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, weights: Tensor | None, step: AdamStep
) -> None:
    # The host works the constants out in float64: in float32, 1 - beta2 would keep only four digits.
    shrink, rate = 1.0 - step.lr * step.weight_decay, step.lr / (1.0 - step.beta1**step.number)
    betas = float(step.beta1), 1.0 - step.beta1, float(step.beta2), 1.0 - step.beta2
    root_correction = 1 / math.sqrt(1 - step.beta2**step.number)
    size = master.shape[0]
    block = tile_columns(_BLOCK, max(size, _BLOCK))
    adamw_update[(programs(size, block),)](
        master, gradient, mean, square, weights, step.divisor, step.skip, size,
        shrink, rate, *betas, root_correction, float(step.eps), block,
    )  # fmt: skip
