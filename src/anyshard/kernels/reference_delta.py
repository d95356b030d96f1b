"""The plain PyTorch twins of the operations of a gated-delta layer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anyshard.config.layers import Delta
from anyshard.kernels.interface import QueryKeyValue
from anyshard.kernels.sequences import Sequences

LENGTH_EPS = 1e-6
"""Is added to the squared length of a query or key."""
_TOKENS_AT_ONCE = 64


def heads_of(qkv: Tensor, shape: Delta) -> QueryKeyValue:
    """[..., channels] -> views of the queries, keys and values, each [..., heads, d]."""
    query, key, value = qkv.split(shape.widths, dim=-1)
    keys = (shape.key_heads, shape.key_dim)
    return query.unflatten(-1, keys), key.unflatten(-1, keys), value.unflatten(-1, (shape.value_heads, -1))


def convolve(x: Tensor, filters: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for back in range(shape.taps):
        earlier = x.float().roll(back, dims=0).where(sequences.places[:, None] >= back, 0)
        total = total + earlier * filters[:, 0, -1 - back]
    query, key, value = heads_of(F.silu(total), shape)
    query, key = (each * (each.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt() for each in (query, key))
    return torch.cat([query.flatten(1) / shape.key_dim**0.5, key.flatten(1), value.flatten(1)], dim=1).to(x.dtype)


def delta_rule(
    qkv: Tensor, log_decays: Tensor, writes: Tensor, sequences: Sequences, shape: Delta, states: Tensor | None = None
) -> Tensor:
    """Goes token by token. A long sequence's states are computed again in the backward pass, a run at a time."""
    query, key, value = heads_of(qkv.float(), shape)
    query, key = (x.repeat_interleave(shape.group, dim=1) for x in (query, key))
    results = []
    for number, (start, stop) in enumerate(zip(sequences.starts.tolist(), sequences.stops.tolist())):
        state = value.new_zeros(shape.state) if states is None else states[number]
        for run in zip(*(x[start:stop].split(_TOKENS_AT_ONCE) for x in (query, key, value, log_decays, writes))):
            if stop - start > _TOKENS_AT_ONCE and torch.is_grad_enabled():
                result, state = checkpoint(_run, state, *run, use_reentrant=False, preserve_rng_state=False)
            else:
                result, state = _run(state, *run)
            results.append(result)
        if states is not None:
            states[number] = state
    return torch.cat(results).to(qkv.dtype)


def _run(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """state: [heads, key_dim, value_dim]."""
    results = []
    for query, key, value, log_decay, write in zip(*inputs):
        state = state * log_decay.exp()[:, None, None]
        update = write[:, None] * (value - (key[..., None] * state).sum(dim=1))
        state = state + key[..., None] * update[:, None]
        results.append((query[..., None] * state).sum(dim=1))
    return torch.stack(results), state


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float(), gain.shape, gain.float(), eps)
    return (normed.flatten(1) * F.silu(gate.float())).to(x.dtype)
