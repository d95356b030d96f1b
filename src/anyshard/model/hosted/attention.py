"""Giving a class anyshard's attention, through the function that `transformers` lets its layers look up."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyshard.kernels.hashing import site_key
from anyshard.kernels.interface import AttentionKernel
from anyshard.kernels.mask import AttentionMask, ScoreDropout
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import Site

OURS, ASKING = "anyshard", "anyshard_asking"
"""Names for `Skeleton.use`. Under the first a class makes no masks. Under the second it makes a `Reach` of each."""
_UNDERSTOOD = {"s_aux", "position_ids", "cache_position"}
"""The options that may hold tensors."""


class Unsuited(Exception):
    """The class wants something of its attention that anyshard's does not do."""


@dataclass(frozen=True)
class Reach:
    """What a token sees of those before it."""

    window: int | None = None
    longest: int | None = None
    """If set, that holds only in sequences up to this length, as under attention in chunks."""


@functools.cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(OURS, _attention)
    AttentionInterface.register(ASKING, _attention)
    AttentionMaskInterface.register(ASKING, _reach)


def attend(
    kernel: AttentionKernel,
    rows: Rows,
    site: Site,
    reach: Reach,
    tensors: tuple[Tensor, Tensor, Tensor],
    options: Mapping[str, Any],
    first_head: Callable[[int], int] = lambda heads: 0,
) -> Tensor:
    """Do `Pass.attend`. first_head: from the number of this rank's heads to the global number of its first."""
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in tensors)
    dropout, sinks = None, options.get("s_aux")
    if probability := options.get("dropout"):
        first = first_head(query.shape[1])
        dropout = ScoreDropout(
            probability, rows.keys, site_key(f"attention {site}"), range(first, first + query.shape[1])
        )
    mask = AttentionMask(
        rows.packing,
        window=reach.window,
        dropout=dropout,
        scale=options.get("scaling"),
        cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.float(),
    )
    return kernel(query, key.to(query.dtype), value.to(query.dtype), mask).unflatten(0, rows.shape)


def check_suited(rows: Rows, query: Tensor, key: Tensor, mask: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(mask, Reach):
        raise Unsuited("it makes its own masks")
    if any(tensor.shape[::2] != rows.shape for tensor in (query, key)):
        raise Unsuited("it attends to more than the tokens")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _UNDERSTOOD:
            raise Unsuited(f"its attention takes {name}")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> Any:
    return module._runner.current.attend(query, key, value, attention_mask, options), None


def _reach(
    *, mask_function: Callable[..., Any], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Reach:
    """Tell the kind of mask from the keys that a token sees, some way into a long sequence."""
    if use_vmap:
        raise Unsuited("it makes its own masks")
    size = local_size or 4096
    at, keys, zero = torch.tensor(size + size // 2), torch.arange(2 * size + 1), torch.tensor(0)
    seen = mask_function(zero, zero, at, keys)
    if torch.equal(seen, keys <= at):
        return Reach()
    if local_size and torch.equal(seen, (keys <= at) & (keys > at - size)):
        return Reach(size)
    if local_size and torch.equal(seen, (keys <= at) & (keys >= size)):
        return Reach(None, size)
    raise Unsuited("it makes its own masks")
