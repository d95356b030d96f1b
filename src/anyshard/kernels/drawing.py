"""From logits to tokens, in plain PyTorch. Top-p reads from the device whether any row must draw again."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.hashing import mix

IDS_PER_RACE = 256
Draw = Callable[[Tensor, Tensor, float, int, float], Tensor]


def draw(logits: Tensor, keys: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """logits: [n, vocabulary], float32, overwritten. keys: [n], int32 -> [n, 2], float64: id and log-probability."""
    scaled = logits.sub_(logits.amax(dim=1, keepdim=True))
    if temperature not in (0, 1):
        scaled.div_(temperature)
    weights = (scaled * math.log2(math.e)).exp2_()
    log_totals = weights.sum(dim=1).log_()
    if temperature == 0:
        tokens = likeliest(scaled)
    else:
        if top_k and top_k < scaled.shape[1]:
            weights.masked_fill_(scaled < scaled.topk(top_k).values[:, -1:], 0)
        tokens = _draw_from_nucleus(weights, keys, top_p)
    log_probs = scaled.gather(1, tokens[:, None])[:, 0] - log_totals
    return torch.stack([tokens.double(), log_probs.double()], dim=1)


def likeliest(scaled: Tensor) -> Tensor:
    """[n, vocabulary] -> [n]. On a CPU `argmax` is a scalar loop, so `amax` first finds the block."""
    blocks = _in_blocks(scaled, -torch.inf)
    block = blocks.amax(dim=2).argmax(dim=1)
    return block * IDS_PER_RACE + blocks[torch.arange(len(blocks), device=block.device), block].argmax(dim=1)


def _draw_from_nucleus(weights: Tensor, keys: Tensor, top_p: float) -> Tensor:
    """[n, vocabulary] -> [n]. No sort: after a token from outside the nucleus, draw again from the likelier ones."""
    tokens = chosen = _race(weights, keys)
    if top_p == 1:
        return tokens
    rows, limits = torch.arange(len(keys), device=keys.device), weights.sum(dim=1) * top_p
    while True:
        weights.mul_(weights > weights.gather(1, chosen[:, None]))
        likelier = weights.sum(dim=1)
        outside = ((likelier >= limits) & (likelier > 0)).nonzero()[:, 0]
        if not len(outside):
            return tokens
        rows, limits, weights, keys = rows[outside], limits[outside], weights[outside], mix(keys[outside] + 1)
        tokens[rows] = chosen = _race(weights, keys)


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    """[n, vocabulary] -> [n], by a race among blocks of ids and then one within the winner.

    Rounding, which differs between layouts, changes a race only in a near tie. In a cumulative sum it would move
    every boundary. Two small races need far less noise than one over the vocabulary.
    """
    blocks = _in_blocks(weights, 0)
    count = blocks.shape[1]
    batches = mix(torch.arange(1, count + IDS_PER_RACE + 1, dtype=torch.int32, device=keys.device))
    times = mix(keys[:, None] ^ batches).double().add_(2**31 + 0.5).div_(2**32).log_().neg_()
    block = (blocks.sum(dim=2) / times[:, :count]).argmax(dim=1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block] / times[:, count:]).argmax(dim=1)
    return block * IDS_PER_RACE + within


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    missing = -values.shape[1] % IDS_PER_RACE
    return (F.pad(values, (0, missing), value=padding) if missing else values).unflatten(1, (-1, IDS_PER_RACE))
