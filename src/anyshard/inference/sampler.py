"""From logits to tokens. A draw is a function of the probabilities and a key, whatever the layout and the batch."""

import hashlib

import torch
from torch import Tensor

from anyshard.comm.group import Group
from anyshard.inference.requests import Sampling
from anyshard.kernels.drawing import Draw, draw


def draw_key(seed: int, step: int) -> int:
    """Return the int32 key of a request's draw number `step`."""
    return int.from_bytes(hashlib.blake2b(b"%d,%d" % (seed, step), digest_size=4).digest(), "little", signed=True)


def sample_split(
    logits: Tensor, vocab_size: int, group: Group, keys: Tensor, sampling: Sampling, kernel: Draw = draw
) -> Tensor:
    """As `sample`, for logits: [n, this rank's ids]. Each rank draws for a share of the rows, and all get all."""
    if group.size == 1:
        return sample(logits, keys, sampling, kernel)
    rows = [slice(span.start, span.stop) for span in group.spans(len(logits))]
    own, peers = rows[group.rank], [peer for peer in range(group.size) if peer != group.rank]
    parts = [logits.new_empty((own.stop - own.start, len(ids))) for ids in group.spans(vocab_size)]
    parts[group.rank] = logits[own]
    group.start_exchange([(logits[rows[peer]], peer) for peer in peers], [(parts[peer], peer) for peer in peers])()
    drawn = logits.new_empty((len(logits), 2), dtype=torch.float64)
    if own.stop > own.start:
        drawn[own] = sample(torch.cat(parts, dim=1), keys[own], sampling, kernel)
    group.start_all_gather(drawn)()
    return drawn


def sample(logits: Tensor, keys: Tensor, sampling: Sampling, kernel: Draw = draw) -> Tensor:
    """logits: [n, vocabulary], float32, overwritten. keys: [n], int32 -> [n, 2], float64: id and log-probability."""
    return kernel(logits, keys, sampling.temperature, sampling.top_k or 0, sampling.top_p)
