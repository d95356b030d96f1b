"""LongRoPE for each example by its own length. A class goes by the longest in the batch, and so by the layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.model.hosted.runner import Runner


def short_length(config: Any) -> int | None:
    """Return the length beyond which all tokens of a sequence rotate otherwise, if there is one."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    return next(
        (each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"), None
    )


def rotate_by_example(runner: Runner, limit: int) -> None:
    for part in runner.skeleton.module.modules():
        if hasattr(part, "rope_type"):
            part.forward = partial(_rotations, runner, part.forward, limit)


def _rotations(
    runner: Runner, own: Callable[..., Any], limit: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """position_ids: [rows or 1, length] -> the cosines and the sines, each [rows, length, d]."""
    rows = getattr(runner.current, "rows", None)
    if rows is None:
        return own(x, position_ids, *args, **kwargs)
    batch = rows.batch
    is_long = rows.spread(batch.positions[batch.segment_spans[:, 2] - 1] >= limit)[..., None]
    short = own(x, position_ids.clamp(max=limit - 1), *args, **kwargs)
    long = own(x, torch.nn.functional.pad(position_ids, (0, 1), value=limit), *args, **kwargs)
    if isinstance(short, Tensor):
        return torch.where(is_long, long[:, :-1], short)
    return tuple(torch.where(is_long, theirs[:, :-1], ours) for ours, theirs in zip(short, long))
