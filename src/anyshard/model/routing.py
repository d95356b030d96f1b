"""From a router's logits to each token's experts and their weights. All of it is in float32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.config.layers import Experts


class Routing(NamedTuple):
    logits: Tensor
    """[tokens, experts]"""
    scores: Tensor
    """[tokens, experts]"""
    chosen: Tensor
    """[tokens, k], int64"""
    weights: Tensor
    """[tokens, k]"""


def route(experts: Experts, logits: Tensor, expert_bias: Tensor | None, replayed: Tensor | None = None) -> Routing:
    """logits: [tokens, experts]. expert_bias: [experts]. replayed: [tokens, k], the experts to take, or -1.

    The weights of replayed experts still come from `logits`, so the router learns.
    """
    if experts.scores == "softmax":
        scores = logits.softmax(dim=1)
    else:
        scores = logits.sigmoid() if experts.scores == "sigmoid" else F.softplus(logits).sqrt()
    merits = scores.detach() if expert_bias is None else scores.detach() + expert_bias
    if experts.scores == "softmax" and expert_bias is None and (experts.normalized or experts.groups == 1):
        # Far apart logits all have a score of 0, and would tie. Megatron also ranks such a router's groups by logits.
        merits = logits.detach()
    if experts.groups > 1:
        grouped = merits.unflatten(1, (experts.groups, -1))
        of_groups = grouped.topk(experts.group_best, dim=2).values.sum(dim=2)
        kept = of_groups.topk(experts.top_groups, dim=1).indices
        left_out = torch.ones_like(of_groups, dtype=torch.bool).scatter_(1, kept, False)
        merits = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(1)
    chosen = merits.topk(experts.top_k, dim=1).indices
    if replayed is not None:
        chosen = chosen.where(replayed < 0, replayed.long())
    weights = scores.gather(1, chosen)
    if experts.normalized:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return Routing(logits, scores, chosen, weights if experts.scale == 1 else weights * experts.scale)


def count_choices(keys: Tensor, size: int) -> Tensor:
    """keys: [...], below `size` -> [size], int64. `bincount` would make the host wait for the device."""
    keys = keys.flatten()
    return keys.new_zeros(size).index_add_(0, keys, keys.new_ones(1).expand_as(keys))
