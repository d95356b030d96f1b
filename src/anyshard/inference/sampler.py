"""From logits to tokens. A draw is a function of the probabilities and a key, whatever the layout and the batch."""

import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.comm.group import Group
from anyshard.inference.requests import Sampling
from anyshard.kernels.hashing import mix

_BLOCK = 256


def draw_key(seed: int, step: int) -> int:
    """Return the int32 key of a request's draw number `step`."""
    return int.from_bytes(hashlib.blake2b(b"%d,%d" % (seed, step), digest_size=4).digest(), "little", signed=True)


def sample_split(logits: Tensor, vocab_size: int, group: Group, keys: Tensor, sampling: Sampling) -> Tensor:
    """As `sample`, for logits: [n, this rank's ids]. Each rank draws for a share of the rows, and all get all."""
    if group.size == 1:
        return sample(logits, keys, sampling)
    rows = [slice(span.start, span.stop) for span in group.spans(len(logits))]
    own, peers = rows[group.rank], [peer for peer in range(group.size) if peer != group.rank]
    parts = [logits.new_empty((own.stop - own.start, len(ids))) for ids in group.spans(vocab_size)]
    parts[group.rank] = logits[own]
    group.start_exchange([(logits[rows[peer]], peer) for peer in peers], [(parts[peer], peer) for peer in peers])()
    drawn = logits.new_empty((len(logits), 2), dtype=torch.float64)
    if own.stop > own.start:
        drawn[own] = sample(torch.cat(parts, dim=1), keys[own], sampling)
    group.start_all_gather(drawn)()
    return drawn


def sample(logits: Tensor, keys: Tensor, sampling: Sampling) -> Tensor:
    """logits: [n, vocabulary], float32, overwritten. keys: [n], int32 -> [n, 2], float64: id and log-probability."""
    scaled = logits.sub_(logits.amax(dim=1, keepdim=True))
    if sampling.temperature not in (0, 1):
        scaled.div_(sampling.temperature)
    weights = (scaled * math.log2(math.e)).exp2_()
    log_totals = weights.sum(dim=1).log_()
    if sampling.temperature == 0:
        tokens = likeliest(scaled)
    else:
        if sampling.top_k and sampling.top_k < scaled.shape[1]:
            weights.masked_fill_(scaled < scaled.topk(sampling.top_k).values[:, -1:], 0)
        tokens = _draw_from_nucleus(weights, keys, sampling.top_p)
    log_probs = scaled.gather(1, tokens[:, None])[:, 0] - log_totals
    return torch.stack([tokens.double(), log_probs.double()], dim=1)


def likeliest(scaled: Tensor) -> Tensor:
    """[n, vocabulary] -> [n]. On a CPU `argmax` is a scalar loop, so `amax` first finds the block."""
    blocks = _in_blocks(scaled, -torch.inf)
    block = blocks.amax(dim=2).argmax(dim=1)
    return block * _BLOCK + blocks[torch.arange(len(blocks), device=block.device), block].argmax(dim=1)


def _draw_from_nucleus(weights: Tensor, keys: Tensor, top_p: float) -> Tensor:
    """[n, vocabulary] -> [n]. No sort: after a token from outside the nucleus, draw again from the likelier ones."""
    tokens = chosen = _draw(weights, keys)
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
        tokens[rows] = chosen = _draw(weights, keys)


def _draw(weights: Tensor, keys: Tensor) -> Tensor:
    """[n, vocabulary] -> [n], by a race among blocks of ids and then one within the winner.

    Rounding, which differs between layouts, changes a race only in a near tie. In a cumulative sum it would move
    every boundary. Two small races need far less noise than one over the vocabulary.
    """
    blocks = _in_blocks(weights, 0)
    count = blocks.shape[1]
    batches = mix(torch.arange(1, count + _BLOCK + 1, dtype=torch.int32, device=keys.device))
    times = mix(keys[:, None] ^ batches).double().add_(2**31 + 0.5).div_(2**32).log_().neg_()
    block = (blocks.sum(dim=2) / times[:, :count]).argmax(dim=1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block] / times[:, count:]).argmax(dim=1)
    return block * _BLOCK + within


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    missing = -values.shape[1] % _BLOCK
    return (F.pad(values, (0, missing), value=padding) if missing else values).unflatten(1, (-1, _BLOCK))
