"""The divergence of two softmaxes, on logits in their own precision. See `PlainDivergence` for the formulas.

After the passes for the log-sums, one reads both for the divergence, and one turns the student's into their gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.kernels.divergence import Shaping
from anyshard.kernels.triton.softmax import Softmax, capped_logits
from anyshard.kernels.triton.tiles import inlined, programs, store, tile_columns, tile_rows, warps_for

_COLUMNS = 2048


@inlined
def _terms(log_q, log_p, BETA: tl.constexpr):
    """Return each id's part of the divergence, and q x g."""
    if BETA == 0:
        p = tl.exp(log_p)
        divergence, weighted = p * (log_p - log_q), -p
    elif BETA == 1:
        weighted = tl.exp(log_q) * (log_q - log_p)
        divergence = weighted
    else:
        peak = tl.maximum(log_q, log_p)
        log_m = peak + tl.log(tl.exp(log_p - peak) * BETA + tl.exp(log_q - peak) * (1 - BETA))
        weighted = tl.exp(log_q) * (log_q - log_m) * (1 - BETA)
        divergence = weighted + tl.exp(log_p) * (log_p - log_m) * BETA
    return divergence, weighted


@triton.jit(do_not_specialize=["rows"])
def divergence_terms(
    student, teacher, log_sums, terms, rows, sharpness, teacher_sharpness,
    CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, BETA: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # Rows past the end repeat the last one, which spares the loop a mask.
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], rows - 1)
    own_sum, their_sum = tl.load(log_sums + row), tl.load(log_sums + rows + row)
    total, mean = tl.full([ROWS, 1], 0, tl.float32), tl.full([ROWS, 1], 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside, at = column < WIDTH, row * WIDTH + column
        own = capped_logits(tl.load(student + at, inside, 0.0).to(tl.float32), CAP)
        theirs = capped_logits(tl.load(teacher + at, inside, 0.0).to(tl.float32), TEACHER_CAP)
        log_q = tl.where(inside, own * sharpness - own_sum, 0.0)
        divergence, weighted = _terms(log_q, tl.where(inside, theirs * teacher_sharpness - their_sum, 0.0), BETA)
        total += tl.sum(tl.where(inside, divergence, 0.0), 1, keep_dims=True)
        mean += tl.sum(tl.where(inside, weighted, 0.0), 1, keep_dims=True)
    tl.store(terms + row, total)
    tl.store(terms + rows + row, mean)


@triton.jit(do_not_specialize=["means", "weights", "rows"])
def divergence_gradient(
    student_, teacher, log_sums, means, weights, rows, sharpness, teacher_sharpness,
    CAP: tl.constexpr, TEACHER_CAP: tl.constexpr, BETA: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    own = capped_logits(tl.load(student_ + at, inside, 0.0).to(tl.float32), CAP)
    theirs = capped_logits(tl.load(teacher + at, inside, 0.0).to(tl.float32), TEACHER_CAP)
    log_q = tl.where(inside, own * sharpness - tl.load(log_sums + row, row < rows, 0.0), 0.0)
    log_p = tl.where(inside, theirs * teacher_sharpness - tl.load(log_sums + rows + row, row < rows, 0.0), 0.0)
    _, weighted = _terms(log_q, log_p, BETA)
    gradient = weighted - tl.exp(log_q) * tl.load(means + row, row < rows, 0.0)
    if CAP is not None:
        gradient *= 1 - own * own * (1 / (CAP * CAP))
    store(student_ + at, gradient * (tl.load(weights + row, row < rows, 0.0) * sharpness), inside)


class Divergence:
    def __init__(self, student: Tensor, teacher: Tensor, shapings: tuple[Shaping, Shaping], beta: float) -> None:
        self._logits, (rows, width) = (student.contiguous(), teacher.contiguous()), student.shape
        columns = tile_columns(_COLUMNS, width)
        self._rows, self._tile = rows, (width, tile_rows(1, rows, columns), columns)
        caps = [float(shaping.cap) if shaping.cap else None for shaping in shapings]
        self._settings = (rows, *(1 / shaping.temperature for shaping in shapings), *caps, float(beta), *self._tile)
        no_labels = student.new_zeros(rows, dtype=torch.int64)
        sums = [Softmax(logits, no_labels, 0, *shaping).sums[0] for logits, shaping in zip(self._logits, shapings)]
        self.log_sums = torch.stack(sums)

    def terms(self, log_sums: Tensor) -> Tensor:
        self._whole, terms, (_, height, columns) = log_sums.contiguous(), torch.empty_like(self.log_sums), self._tile
        divergence_terms[(programs(self._rows, height),)](
            *self._logits, self._whole, terms, *self._settings, num_warps=warps_for(2 * columns)
        )
        return terms

    def gradient(self, means: Tensor, weights: Tensor) -> Tensor:
        width, height, columns = self._tile
        divergence_gradient[programs(self._rows, height), programs(width, columns)](
            *self._logits, self._whole, means.contiguous(), weights.contiguous(), *self._settings
        )
        return self._logits[0]
