"""The gated delta rule, a chunk of tokens at a time, in float32.

Within a chunk, let S be the state before it, and `between[i, j]` the decay from token j to token i. Each token adds
k uᵀ to the state, and its update u depends on those before it, which makes a triangular system:

    U = inverse @ (writes * (V - from_start * K @ S)),  inverse = between * (I + below_diagonal(writes * K @ Kᵀ))⁻¹
    O = from_start * Q @ S + (between * Q @ Kᵀ) @ U
    S' = decay of the chunk * S + (to_end * K)ᵀ @ U

Only the inverses are kept for the backward pass, which first works out the states again.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.kernels.eager.products import fast_products
from anyshard.kernels.reference_delta import heads_of
from anyshard.kernels.sequences import Round, Sequences

# Stronger decays count as this one, which is far below rounding. Subnormal numbers would slow a CPU down.
_LEAST_LOG = -30.0


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(_LEAST_LOG, 0).exp_()


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-1, keepdim=True)


class _Chunks:
    """The chunks of one round. Each tensor is [chunks * value heads, tokens, ...]."""

    def __init__(self, inputs: Sequence[Tensor], at: Round, shape: Delta, inverse: Tensor | None = None) -> None:
        qkv, log_decays, writes = inputs
        self._at, self._heads = at, shape.value_heads
        self._query, key, value = heads_of(self._rows(qkv), shape)
        self.key, self.value = self._by_head(key), self._by_head(value)
        self.writes = self.take(writes[..., None])
        sums = self.take(log_decays[..., None]).cumsum(dim=1)
        self.from_start, self.to_end, self._sums = _decay(sums), _decay(sums[:, -1:] - sums), sums
        self.inverse = self._inverse() if inverse is None else inverse

    def take(self, x: Tensor) -> Tensor:
        """x: [all tokens, heads, d]. Padding is zero, so that it neither writes nor decays nor has a gradient."""
        return self._by_head(self._rows(x).masked_fill_(~self._at.real[..., None, None], 0))

    def put(self, out: Tensor, x: Tensor) -> None:
        """out: [all tokens + 1, heads, d], whose last row takes the padding. Heads that `take` repeats are added up."""
        x = x.unflatten(0, (len(self._at.real), out.shape[1], -1))
        x = x.sum(dim=2) if x.shape[2] > 1 else x.squeeze(2)
        out[self._at.tokens.where(self._at.real, len(out) - 1)] = x.transpose(1, 2).to(out.dtype)

    @cached_property
    def query(self) -> Tensor:
        return self._by_head(self._query)

    @cached_property
    def between(self) -> Tensor:
        return _decay(self._sums - self._sums.mT).tril_()

    @cached_property
    def scores(self) -> Tensor:
        return torch.bmm(self.query, self.key.mT).mul_(self.between)

    def _inverse(self) -> Tensor:
        system = torch.bmm(self.key, self.key.mT).mul_(self.writes)
        identity = torch.eye(system.shape[1], device=system.device)
        return self.between * torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)

    def _rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._at.tokens.flatten()).unflatten(0, self._at.tokens.shape)

    def _by_head(self, x: Tensor) -> Tensor:
        chunks, tokens, heads, width = x.shape
        out = x.new_empty((chunks, heads, self._heads // heads, tokens, width), dtype=torch.float32)
        return out.copy_(x.transpose(1, 2)[:, :, None]).flatten(0, 2)


def _scan(rounds: Iterator[_Chunks], state: Tensor) -> Iterator[tuple[_Chunks, Tensor, Tensor]]:
    """Yield each round with the states before it and its updates, and then advance `state` in place."""
    for c in rounds:
        live = state[: len(c.key)]
        updates = torch.bmm(c.inverse, c.value.addcmul(torch.bmm(c.key, live), c.from_start, value=-1).mul_(c.writes))
        yield c, live, updates
        live.mul_(c.from_start[:, -1:]).baddbmm_(c.key.mT, updates * c.to_end)


@fast_products()
def _forward(
    inputs: Sequence[Tensor], sequences: Sequences, shape: Delta, state: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """state: [sequences * heads, key_dim, value_dim], longest sequence first."""
    qkv, inverses = inputs[0], []
    out = qkv.new_empty(len(qkv) + 1, shape.value_heads, shape.value_dim)
    for c, before, updates in _scan((_Chunks(inputs, at, shape) for at in sequences.rounds), state):
        c.put(out, torch.bmm(c.query, before).mul_(c.from_start).baddbmm_(c.scores, updates))
        inverses.append(c.inverse)
    return out[:-1], inverses


def _backward(c: _Chunks, state: Tensor, updates: Tensor, of_out: Tensor, of_state: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of queries, keys, values, log decays and writes. Takes `of_state` back over the round."""
    of_updates = torch.bmm(c.key, of_state).mul_(c.to_end).baddbmm_(c.scores.mT, of_out)
    of_errors = torch.bmm(c.inverse.mT, of_updates)
    of_value = of_errors * c.writes
    of_scores = torch.bmm(of_out, updates.mT)
    of_system = torch.bmm(of_errors, updates.mT).mul_(c.between).tril_(-1).neg_()
    by_reading = torch.bmm(of_out, state.mT).mul_(c.from_start)
    by_erasing = torch.bmm(of_errors, state.mT).mul_(c.from_start)
    by_writing = torch.bmm(updates, of_state.mT).mul_(c.to_end)

    pairs, erased = torch.bmm(c.key, c.key.mT).mul_(of_system), _dots(by_erasing, c.key)
    of_writes = _dots(of_errors, c.value) - erased + pairs.sum(dim=2, keepdim=True)
    pairs = pairs.mul_(c.writes).addcmul_(of_scores, c.scores).tril_(-1)
    # A token's decay is part of `from_start` from that token on, and of `to_end` for the tokens before it.
    onward = _dots(by_reading, c.query) - erased * c.writes + (pairs.sum(dim=2) - pairs.sum(dim=1))[..., None]
    of_decays = onward.flip(1).cumsum(dim=1).flip(1) + c.from_start[:, -1:] * _dots(state, of_state).sum(1, True)
    of_decays[:, 1:] += _dots(by_writing, c.key)[:, :-1].cumsum(dim=1)

    of_scores, of_system = of_scores.mul_(c.between), of_system.mul_(c.writes)
    of_query = by_reading.baddbmm_(of_scores, c.key)
    of_key = by_writing.addcmul_(by_erasing, c.writes, value=-1).baddbmm_(of_scores.mT, c.query)
    of_key.baddbmm_(of_system + of_system.mT, c.key)
    of_state.mul_(c.from_start[:, -1:]).baddbmm_(c.query.mT, of_out * c.from_start)
    of_state.baddbmm_(c.key.mT, of_value * c.from_start, alpha=-1)
    return of_query, of_key, of_value, of_decays, of_writes


def _no_state(like: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
    return like.new_zeros((len(sequences), *shape.state), dtype=torch.float32).flatten(0, 1)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequences: Sequences, shape: Delta, *inputs: Tensor) -> Tensor:
        out, inverses = _forward(inputs, sequences, shape, _no_state(inputs[0], sequences, shape))
        ctx.save_for_backward(*inputs, *(inverse.to(out.dtype) for inverse in inverses))
        ctx.sequences, ctx.shape = sequences, shape
        return out

    @staticmethod
    @fast_products()
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved, sequences, shape = ctx.saved_tensors, ctx.sequences, ctx.shape
        inputs, inverses = saved[:3], saved[3:]

        def chunks(number: int) -> _Chunks:
            return _Chunks(inputs, sequences.rounds[number], shape, inverses[number].float())

        state = _no_state(gradient, sequences, shape)
        steps = [(before.clone(), updates) for _, before, updates in _scan(map(chunks, range(len(inverses))), state)]
        of_qkv, of_decays, of_writes = (x.new_empty(len(x) + 1, x.shape[1]) for x in inputs)
        outs, of_state = (*heads_of(of_qkv, shape), of_decays[..., None], of_writes[..., None]), state.zero_()
        while steps:
            before, updates = steps.pop()
            c = chunks(len(steps))
            for out, part in zip(outs, _backward(c, before, updates, c.take(gradient), of_state[: len(before)])):
                c.put(out, part)
        return None, None, of_qkv[:-1], of_decays[:-1], of_writes[:-1]


def _step(qkv: Tensor, log_decays: Tensor, writes: Tensor, shape: Delta, states: Tensor) -> Tensor:
    """Take one token of each sequence."""
    query, key, value = heads_of(qkv.float(), shape)
    both = torch.stack([query, key], dim=2).repeat_interleave(shape.group, dim=1)
    read, held = torch.matmul(both, states.mul_(_decay(log_decays)[..., None, None])).unbind(dim=2)
    (query, key), update = both.unbind(dim=2), (value - held).mul_(writes[..., None])
    states.addcmul_(key[..., None], update[:, :, None])
    return read.addcmul(_dots(query, key), update).to(qkv.dtype)


def delta_rule(
    qkv: Tensor, log_decays: Tensor, writes: Tensor, sequences: Sequences, shape: Delta, states: Tensor | None = None
) -> Tensor:
    if states is None:
        return _DeltaRule.apply(sequences, shape, qkv, log_decays, writes)
    if sequences.longest == 1:
        return _step(qkv, log_decays, writes, shape, states)
    ordered = states[sequences.longest_first]
    out, _ = _forward((qkv, log_decays, writes), sequences, shape, ordered.flatten(0, 1))
    states[sequences.longest_first] = ordered
    return out
