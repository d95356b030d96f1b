"""Attention over a paged cache: what it takes, and its plain twin."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.kernels.sinks import softmax_with_sinks
from anyshard.kernels.soft_cap import soft_capped

BLOCK = 16
"""The positions in a block of the cache. Position p of a row is in slot table[p // BLOCK] * BLOCK + p % BLOCK."""


class Pages(NamedTuple):
    """Whose queries these are. Each sees its own row's positions up to its own, which the cache already has."""

    table: Tensor
    """[rows, blocks], int32"""
    positions: Tensor
    """[tokens], int64"""
    bounds: Tensor | None = None
    """[rows + 1], int32: where each row's tokens start, and then the number of all. None if each has one."""
    longest: int = 1
    """The most tokens of one row."""


class Scoring(NamedTuple):
    """As in `AttentionMask`."""

    scale: float
    window: int | None = None
    slopes: Tensor | None = None
    cap: float | None = None
    sinks: Tensor | None = None


PagedAttention = Callable[[Tensor, Tensor, Tensor, Pages, Scoring], Tensor]


def paged_attention(query: Tensor, keys: Tensor, values: Tensor, pages: Pages, scoring: Scoring) -> Tensor:
    """query: [tokens, heads, d], keys: [slots, kv heads, d], values: [slots, kv heads, w] -> [tokens, heads, w].

    It copies a whole row of the table for each token, so it suits only small cases.
    """
    table, device = pages.table.long(), query.device
    if pages.bounds is not None:
        table = table[torch.searchsorted(pages.bounds[1:].long(), torch.arange(len(query), device=device), right=True)]
    slots = (table[:, :, None] * BLOCK + torch.arange(BLOCK, device=device)).flatten(1)
    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgd,tpkd->tkgp", grouped, keys[slots].float()).flatten(1, 2) * scoring.scale
    if scoring.cap:
        scores = soft_capped(scores, scoring.cap)
    back = pages.positions[:, None, None] - torch.arange(slots.shape[1], device=device)
    if scoring.slopes is not None:
        scores = scores - scoring.slopes[:, None] * back
    scores = scores.masked_fill((back < 0) | (back >= (scoring.window or slots.shape[1])), -torch.inf)
    weights = scores.softmax(dim=-1) if scoring.sinks is None else softmax_with_sinks(scores, scoring.sinks)[0]
    mixed = torch.einsum("tkgp,tpkw->tkgw", weights.unflatten(1, (keys.shape[1], -1)), values[slots].float())
    return mixed.flatten(1, 2).to(query.dtype)
