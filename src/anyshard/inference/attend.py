"""One call of attention over cached positions: for one token of each of several rows, or several tokens of one row."""

import torch
from torch import Tensor

from anyshard.kernels.eager.attention import dense_attention
from anyshard.kernels.sinks import softmax_with_sinks
from anyshard.kernels.soft_cap import soft_capped
from anyshard.model.context import HeadLayout


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, layout: HeadLayout) -> Tensor:
    """query: [tokens, heads, d], keys and values: [rows, kv heads, positions, d] -> [tokens, heads, d].

    Without `bias`, one token sees all positions, and a row's several tokens are causal from position 0.
    """
    if layout.needs_scores:
        return _by_scores(query, keys, values, bias, layout, query.shape[2])
    if len(query) == len(keys):
        # The heads that share a key-value head go as its queries, so that it is read once.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        return dense_attention(grouped, keys, values, bias, False, layout.scale).flatten(1, 2)
    query = query.transpose(0, 1)[None]
    return dense_attention(query, keys, values, bias, bias is None, layout.scale)[0].transpose(0, 1)


def attend_to_latents(query: Tensor, latents: Tensor, up: Tensor, bias: Tensor | None, layout: HeadLayout) -> Tensor:
    """As `attend`, with N plain and R rotated channels in a query, W in a value, and K in a latent.

    query: [tokens, heads, N + R], latents: [rows, 1, positions, K + R], up: [heads, N + W, K] -> [tokens, heads, W].
    """
    heads, expanded_width, rank = up.shape
    plain = query.shape[2] - (latents.shape[3] - rank)
    # For each position, expanding takes a fixed number of products, and absorbing takes more for each query.
    expanding_pays = bias is None or len(query) * (2 * rank - expanded_width) > rank * expanded_width
    if len(query) > len(latents) and expanding_pays:
        expanded = (latents[0, 0, :, :rank] @ up.flatten(0, 1).T).unflatten(1, (heads, -1)).transpose(0, 1)[None]
        keys = torch.cat([expanded[..., :plain], latents[..., rank:].expand(-1, heads, -1, -1)], dim=3)
        return attend(query, keys, expanded[..., plain:], bias, layout)
    mixed = _by_scores(absorbed_query(query, up, plain), latents, latents[..., :rank], bias, layout, query.shape[2])
    return expanded_result(mixed, up, plain)


def absorbed_query(query: Tensor, up: Tensor, plain: int) -> Tensor:
    """-> [tokens, heads, K + R]. With the expansion moved onto it, all heads read the latents as their one key."""
    return torch.cat([(query[..., :plain].transpose(0, 1) @ up[:, :plain]).transpose(0, 1), query[..., plain:]], 2)


def expanded_result(mixed: Tensor, up: Tensor, plain: int) -> Tensor:
    """mixed: [tokens, heads, K], the latents as an `absorbed_query` has weighed them -> [tokens, heads, W]."""
    return (mixed.transpose(0, 1) @ up[:, plain:].mT).transpose(0, 1)


def _by_scores(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, layout: HeadLayout, head_dim: int
) -> Tensor:
    """As `attend`, from plain products. A row's several tokens need a bias."""
    (rows, kv_heads, positions, width), heads = keys.shape, query.shape[1]
    by_head = query.unflatten(0, (rows, -1)).transpose(1, 2) * (layout.scale or head_dim**-0.5)
    scores = (by_head.reshape(rows, kv_heads, -1, width) @ keys.mT).float().view(rows, heads, -1, positions)
    if layout.cap:
        scores = soft_capped(scores, layout.cap)
    if bias is not None:
        scores += bias.reshape(rows, -1, *scores.shape[2:])
    weights = scores.softmax(dim=-1) if layout.sinks is None else softmax_with_sinks(scores, layout.sinks[:, None])[0]
    mixed = weights.to(values.dtype).reshape(rows, kv_heads, -1, positions) @ values
    return mixed.view(rows, heads, -1, values.shape[3]).transpose(1, 2).flatten(0, 1)
