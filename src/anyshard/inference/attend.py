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
    if len(query) == len(keys):
        # The heads that share a key-value head go as its queries, so that it is read once.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        if layout.needs_scores:
            return _by_scores(grouped, keys, values, bias, layout, query.shape[2]).flatten(1, 2)
        return dense_attention(grouped, keys, values, bias, False, layout.scale).flatten(1, 2)
    query = query.transpose(0, 1)[None]
    if not layout.needs_scores:
        return dense_attention(query, keys, values, bias, bias is None, layout.scale)[0].transpose(0, 1)
    assert bias is not None
    (_, heads, tokens, width), kv_heads = query.shape, keys.shape[1]
    bias = bias.expand(1, heads, -1, -1).reshape(1, kv_heads, -1, bias.shape[3])
    mixed = _by_scores(query.reshape(1, kv_heads, -1, width), keys, values, bias, layout, width)
    return mixed.view(heads, tokens, -1).transpose(0, 1)


def attend_to_latents(query: Tensor, latents: Tensor, up: Tensor, bias: Tensor | None, layout: HeadLayout) -> Tensor:
    """As `attend`, with N plain and R rotated channels in a query, W in a value, and K in a latent.

    query: [tokens, heads, N + R], latents: [rows, 1, positions, K + R], up: [heads, N + W, K] -> [tokens, heads, W].
    """
    heads, rank = len(up), up.shape[2]
    plain = query.shape[2] - (latents.shape[3] - rank)
    if len(query) > len(latents):
        # A prompt has enough queries to pay for expanding the keys and values, whose heads are narrower.
        expanded = (latents[0, 0, :, :rank] @ up.flatten(0, 1).T).unflatten(1, (heads, -1)).transpose(0, 1)[None]
        keys = torch.cat([expanded[..., :plain], latents[..., rank:].expand(-1, heads, -1, -1)], dim=3)
        return attend(query, keys, expanded[..., plain:], bias, layout)
    # The expansion moves onto the query and the result, and all heads read the latents as their one key and value.
    absorbed = torch.cat([(query[..., :plain].transpose(0, 1) @ up[:, :plain]).transpose(0, 1), query[..., plain:]], 2)
    mixed = _by_scores(absorbed[:, None], latents, latents[..., :rank], bias, layout, query.shape[2])[:, 0]
    return (mixed.transpose(0, 1) @ up[:, plain:].mT).transpose(0, 1)


def _by_scores(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, layout: HeadLayout, head_dim: int
) -> Tensor:
    """query: [rows, kv heads, its heads x tokens, d] -> the same, with the values' channels."""
    scores = ((query * (layout.scale or head_dim**-0.5)) @ keys.mT).float()
    if layout.cap:
        scores = soft_capped(scores, layout.cap)
    if bias is not None:
        scores += bias
    if layout.sinks is None:
        return scores.softmax(dim=-1).to(values.dtype) @ values
    by_head = scores.view(len(scores), len(layout.sinks), -1, scores.shape[3])
    return softmax_with_sinks(by_head, layout.sinks[:, None])[0].to(values.dtype).reshape(scores.shape) @ values
