"""Comparing the weights of two checkpoints of any formats."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.checkpoint.implementation import alike
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import CARRIED, Checkpoint
from anyshard.layout.boxes import Box, Shape

_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Difference:
    name: str
    max_abs_diff: float
    """Over the part that both have. Infinite if a NaN or an infinity is in one only."""
    shapes: tuple[Shape | None, Shape | None]
    """None where a checkpoint lacks the tensor."""


def compare_weights(first: Checkpoint, second: Checkpoint) -> list[Difference]:
    """Return the weights that differ.

    A 16-bit run has two sets of weights. Its master weights are compared, unless the other checkpoint has 16-bit ones.
    Adapters are merged, unless both have some.
    """
    first, second = alike([first, second])
    if not all(side.architecture and side.architecture.lora for side in (first, second)):
        first, second = merged(first), merged(second)
    differences = []
    # A format that cannot carry tensors still holds the same model.
    carried = first.carried_names + second.carried_names if first.carried_names and second.carried_names else []
    for name in dict.fromkeys(first.weight_names + second.weight_names + carried):
        ours, theirs = (side.shape(name) if name in side.pieces else None for side in (first, second))
        gap = 0.0
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            gap = _largest_gap(first, second, name, Box.whole(tuple(map(min, ours, theirs))))
        if gap or ours != theirs:
            differences.append(Difference(name, gap, (ours, theirs)))
    return differences


def _largest_gap(first: Checkpoint, second: Checkpoint, name: str, common: Box) -> float:
    row = max(1, math.prod(common.size[1:]))
    step, largest = max(1, _BLOCK_ELEMENTS // row) * row, 0.0
    for start in range(0, common.numel, step):
        for box in common.cut_flat(start, min(common.numel, start + step)):
            ours, theirs = _comparable(first, second, name, box), _comparable(second, first, name, box)
            if not torch.equal(ours, theirs):
                same = (ours == theirs) | (ours.isnan() & theirs.isnan())
                gaps = (ours.double() - theirs.double()).abs().masked_fill(same, 0)
                largest = max(largest, float(gaps.nan_to_num(math.inf, math.inf).max()))
    return largest


def _comparable(side: Checkpoint, other: Checkpoint, name: str, box: Box) -> Tensor:
    values = side.read(name, box)
    if name.startswith(CARRIED):
        return values
    ours, theirs = (bool(each.architecture and each.architecture.norm_plus_one) for each in (side, other))
    if ours and not theirs and name.endswith("norm.weight"):
        values = (values.float() + 1).to(values.dtype)
    if side.compute_dtype == other.dtype(name):
        values = values.to(other.dtype(name))
    return values.to(torch.promote_types(side.dtype(name), other.dtype(name)))
