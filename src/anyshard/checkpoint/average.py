"""The weighted mean of several checkpoints' weights, worked out box by box as it is read."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard.checkpoint.hosted.identify import differing_keys
from anyshard.checkpoint.implementation import alike
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.tensors import model_tensors

_BLOCK_ELEMENTS = 1 << 22


def averaged(sources: Sequence[Checkpoint], weights: Sequence[float]) -> Checkpoint:
    """Return a checkpoint of weights alone, with the first one's settings and tokenizer. Adapters are merged first."""
    sources, total = alike([merged(source) for source in sources]), math.fsum(weights)
    first, shares = sources[0], [weight / total for weight in weights]
    for other in sources[1:]:
        _check_same_model(first, other)
    gains = set[str]()
    if first.architecture:
        gains = {name for name, spec in model_tensors(first.architecture).items() if spec.role == "gain"}
    pieces = {}
    for name in first.weight_names + first.carried_names:
        holders = [(source, share) for source, share in zip(sources, shares) if name in source.pieces and share]
        dtype = functools.reduce(torch.promote_types, {source.dtype(name) for source, _ in holders or [(first, 1)]})
        if len(holders) < sum(map(bool, shares)) or not dtype.is_floating_point or dtype.itemsize == 1:
            # A counter has no mean, and nor has a carried tensor that is quantized or that some format has dropped.
            pieces[name] = first.pieces[name]
            continue
        offset = math.fsum(share * (_minus_one(source) - _minus_one(first)) for source, share in holders)
        copy_to = functools.partial(_copy_mean, holders, name, offset if name in gains else 0.0)
        pieces[name] = [Piece(name, Box.whole(first.shape(name)), dtype, copy_to)]
    return Checkpoint(
        first.format,
        first.path,
        first.architecture,
        pieces,
        compute_dtype=first.compute_dtype,
        assets=first.assets,
    )


def _minus_one(source: Checkpoint) -> bool:
    """Whether it stores its norms' gains minus one."""
    return bool(source.architecture and source.architecture.norm_plus_one)


def _copy_mean(holders: Sequence[tuple[Checkpoint, float]], name: str, offset: float, box: Box, out: Tensor) -> None:
    for start in range(0, box.numel, _BLOCK_ELEMENTS):
        for part in box.cut_flat(start, min(box.numel, start + _BLOCK_ELEMENTS)):
            # In float64, so that a tensor which is the same in all of them keeps its bits.
            mean = torch.full(part.size, offset, dtype=torch.float64)
            for source, share in holders:
                mean.add_(source.read(name, part, torch.float64), alpha=share)
            out[part.within(box)].copy_(mean)


def _check_same_model(first: Checkpoint, other: Checkpoint) -> None:
    ours, theirs, problems = first.architecture, other.architecture, []
    if ours and theirs:
        idle = ours.idle_fields(theirs) | {"norm_plus_one", "max_positions", "hosted"}
        pairs = ((field.name, *(getattr(a, field.name) for a in (ours, theirs))) for field in dataclasses.fields(ours))
        problems = [f"{name} is {a!s:.80} against {b!s:.80}" for name, a, b in pairs if a != b and name not in idle]
        if ours.hosted and theirs.hosted:
            problems += differing_keys(ours.hosted, theirs.hosted)
    for name in dict.fromkeys(first.weight_names + other.weight_names):
        a, b = (list(side.shape(name)) if name in side.pieces else "missing" for side in (first, other))
        if a != b:
            problems.append(f"{name} is {a} against {b}")
    if problems:
        padded = problems[0].startswith("vocab_size ")
        fix = "If one's vocabulary is padded, add --true-vocab-size" if padded else "Name checkpoints of one model"
        raise InputError(f"{first.path} and {other.path} are different models: {'; '.join(problems[:3])}. {fix}.")
