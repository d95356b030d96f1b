"""Cross-entropy on logits in their own precision: one pass reads them, and one turns them into their gradient.

Between the two, the ranks that share a vocabulary join their sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.triton.tiles import inlined, programs, store, tanh, tile_columns, tile_rows, warps_for

_SUM_COLUMNS, _GRADIENT_COLUMNS = 4096, 2048


@inlined
def capped_logits(x, CAP: tl.constexpr):
    if CAP is not None:
        x = CAP * tanh(x * (1 / CAP))
    return x


@triton.jit(do_not_specialize=["labels", "rows", "first_id"])
def softmax_sums(
    logits, labels, sums, rows, first_id, sharpness,
    CAP: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # Rows past the end repeat the last one, which spares the loop a mask.
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], rows - 1)
    peak, total = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.full([ROWS, 1], 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(logits + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        x = tl.where(column < WIDTH, capped_logits(x, CAP) * sharpness, float("-inf"))
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 1, keep_dims=True)
        peak = higher
    label = tl.load(labels + row) - first_id
    label_logit = tl.load(logits + row * WIDTH + label, (label >= 0) & (label < WIDTH), 0.0).to(tl.float32)
    tl.store(sums + row, peak + tl.log(total))
    tl.store(sums + rows + row, capped_logits(label_logit, CAP) * sharpness)


@triton.jit(do_not_specialize=["rows"])
def softmax_entropy(
    logits, log_sums, entropies, rows, sharpness,
    CAP: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], rows - 1)
    log_sum, total = tl.load(log_sums + row), tl.full([ROWS, 1], 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(logits + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        x = tl.where(column < WIDTH, capped_logits(x, CAP) * sharpness - log_sum, 0.0)
        total -= tl.sum(tl.exp(x) * x, 1, keep_dims=True)
    tl.store(entropies + row, total)


@triton.jit(do_not_specialize=["labels", "weights", "rows", "first_id"])
def softmax_gradient(
    logits_, labels, log_sums, weights, mass, tilt, rows, first_id, sharpness,
    CAP: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), logits_ + row * WIDTH + column
    capped = capped_logits(tl.load(at, inside, 0.0).to(tl.float32), CAP)
    x = capped * sharpness - tl.load(log_sums + row, row < rows, 0.0)
    label = (tl.load(labels + row, row < rows, 0) - first_id).to(tl.int32)
    x, weight = tl.where(inside, x, 0.0), tl.load(weights + row, row < rows, 0.0) * sharpness
    probability = tl.exp(x)
    error = (probability - tl.where(column == label, 1.0, 0.0)) * weight
    if mass is not None:
        error += probability * (tl.load(mass + row, row < rows, 0.0) * sharpness - weight)
    if tilt is not None:
        error += probability * x * (tl.load(tilt + row, row < rows, 0.0) * sharpness)
    if CAP is not None:
        error *= 1 - capped * capped * (1 / (CAP * CAP))
    store(at, error, inside)


class Softmax:
    def __init__(
        self, logits: Tensor, labels: Tensor, first_id: int, temperature: float, cap: float | None = None
    ) -> None:
        self._logits, self._labels = logits.contiguous(), labels.contiguous()
        self._first_id, self._sharpness, self._cap = first_id, 1 / temperature, float(cap) if cap else None
        rows, width = logits.shape
        self.sums = logits.new_empty(2, rows, dtype=torch.float32)
        columns = tile_columns(_SUM_COLUMNS, width)
        height = tile_rows(1, rows, columns)
        softmax_sums[(programs(rows, height),)](
            self._logits, self._labels, self.sums, rows, first_id, self._sharpness, self._cap, width, height, columns,
            num_warps=warps_for(columns),
        )  # fmt: skip

    def entropy(self) -> Tensor:
        rows, width = self._logits.shape
        entropies, columns = self.sums.new_empty(rows), tile_columns(_SUM_COLUMNS, width)
        height = tile_rows(1, rows, columns)
        softmax_entropy[(programs(rows, height),)](
            self._logits, self.sums, entropies, rows, self._sharpness, self._cap, width, height, columns,
            num_warps=warps_for(columns),
        )  # fmt: skip
        return entropies

    def gradient(
        self, log_sums: Tensor, weights: Tensor, mass: Tensor | None = None, tilt: Tensor | None = None
    ) -> Tensor:
        rows, width = self._logits.shape
        mass, tilt = (None if values is None else values.contiguous() for values in (mass, tilt))
        columns = tile_columns(_GRADIENT_COLUMNS, width)
        height = tile_rows(1, rows, columns)
        softmax_gradient[programs(rows, height), programs(width, columns)](
            self._logits, self._labels, log_sums.contiguous(), weights.contiguous(), mass, tilt, rows,
            self._first_id, self._sharpness, self._cap, width, height, columns,
        )  # fmt: skip
        return self._logits
