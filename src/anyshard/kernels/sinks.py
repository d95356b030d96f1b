"""Attention sinks: a logit for each head joins the denominator of the softmax, as a key without a value would."""

import torch
from torch import Tensor


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """scores: [..., keys], sinks: broadcast to [...] -> the keys' weights: [..., keys], and the sinks': [...]."""
    column = sinks.to(scores.dtype).expand(scores.shape[:-1])[..., None]
    weights = torch.cat([scores, column], dim=-1).softmax(dim=-1)
    return weights[..., :-1], weights[..., -1]
