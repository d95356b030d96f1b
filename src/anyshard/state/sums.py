"""Sums over micro-batches and ranks: plain ones, and for --bitwise, ones that no order of addition can change.

Float64 adds whole numbers exactly, up to 2^53. So an exact sum first turns each term into whole numbers.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

GRADIENT_STEPS = 2.0**44
"""An exact gradient counts in steps of one over this, which leaves room for values up to `LARGEST_EXACT_GRADIENT`."""
LARGEST_EXACT_GRADIENT = 2.0**53 / GRADIENT_STEPS
ROW = 64
"""Elements whose squares are added in float32. A bucket's parameters and shards all start at a multiple of it."""
_DIGIT_BITS, _DIGITS, _LOWEST_BIT = 18, 9, -90
"""From 2^-90 to 2^72, for up to 2^35 terms."""

Run = tuple[int, Tensor]
"""Flat values, and the place of the first in its bucket."""


class Sums(Protocol):
    def terms(self, values: Tensor) -> Tensor:
        """[...] -> [..., digits], float64: to be added in any order."""

    def total(self, terms: Tensor) -> Tensor:
        """[..., digits] -> [...], float64."""

    def squares(self, runs: Iterable[Run], device: torch.device) -> Tensor:
        """-> [digits]: the terms of the sum of squares."""


class PlainSums:
    def terms(self, values: Tensor) -> Tensor:
        return values.double()[..., None]

    def total(self, terms: Tensor) -> Tensor:
        return terms[..., 0]

    def squares(self, runs: Iterable[Run], device: torch.device) -> Tensor:
        norms = [torch.zeros(1, device=device)]
        for _, run in runs:
            # One float32 sum over millions of elements would round differently under each layout, by more than 1e-4.
            rows = len(run) // 1024
            norms.append(torch.linalg.vector_norm(run[: rows * 1024].view(rows, 1024), dim=1, dtype=torch.float32))
            if len(run) % 1024:
                norms.append(torch.linalg.vector_norm(run[rows * 1024 :], dim=0, keepdim=True, dtype=torch.float32))
        return torch.cat([norm.to(device) for norm in norms]).double().square().sum()[None]


class ExactSums:
    def terms(self, values: Tensor) -> Tensor:
        rest, digits = values.to(torch.float64, copy=True), []
        for place in reversed(range(_DIGITS)):
            digits.append((rest * (1 / _unit(place))).trunc_())
            rest.sub_(digits[-1], alpha=_unit(place))
        return torch.stack(digits[::-1], dim=-1)

    def total(self, terms: Tensor) -> Tensor:
        total = terms[..., 0] * _unit(0)
        for place in range(1, _DIGITS):
            total += terms[..., place] * _unit(place)
        return total

    def squares(self, runs: Iterable[Run], device: torch.device) -> Tensor:
        total = torch.zeros(_DIGITS, dtype=torch.float64, device=device)
        for start, run in runs:
            rows = torch.cat([_row_squares(rows) for rows in _rows(run, start)])
            total += self.terms(rows).sum(dim=0).to(device)
        return total


def add_exactly(total: Tensor, gradient: Tensor, steps: float) -> None:
    """Round a float32 gradient to whole `steps`, and add it to the float64 total. Spoils the gradient."""
    for part, term in zip(_pieces(total), _pieces(gradient)):
        part.add_(term.mul_(steps).round_())


def finish_exactly(total: Tensor, gradient: Tensor, steps: float) -> None:
    """Turn a total of whole `steps` into the float32 gradient, which may lie in the first half of its memory."""
    for part, out in zip(_pieces(total), _pieces(gradient)):
        out.copy_(part.float().mul_(1 / steps))


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Pieces that stay in a CPU's cache over several passes, or that are worth a launch on a GPU."""
    return tensor.view(-1).split(1 << 16 if tensor.is_cpu else 1 << 26)


def _rows(run: Tensor, start: int) -> Iterator[Tensor]:
    """Yield [n, ROW] each. A row has the same elements in the same places wherever the run starts and stops."""
    head = min(-start % ROW, len(run))
    body = head + (len(run) - head) // ROW * ROW
    yield F.pad(run[:head], (start % ROW, ROW - start % ROW - head))[None]
    yield from (piece.view(-1, ROW) for piece in _pieces(run[head:body]))
    yield F.pad(run[body:], (0, ROW - len(run) + body))[None]


def _row_squares(rows: Tensor) -> Tensor:
    """[n, ROW] -> [n]. `sum` would choose its order by the number of rows."""
    halves = rows.float().square()
    while (width := halves.shape[1] // 2) > 0:
        halves = halves[:, :width] + halves[:, width:]
    return halves[:, 0]


def _unit(place: int) -> float:
    return 2.0 ** (_LOWEST_BIT + place * _DIGIT_BITS)
