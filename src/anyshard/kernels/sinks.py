"""Attention sinks: a logit for each head joins the denominator of the softmax, as a key without a value would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """scores: [..., keys], sinks: broadcast to [...] -> the keys' weights: [..., keys], and the sinks': [...]."""
    column = sinks.to(scores.dtype).expand(scores.shape[:-1])[..., None]
    weights = torch.cat([scores, column], dim=-1).softmax(dim=-1)
    return weights[..., :-1], weights[..., -1]


class FusedKernel(NamedTuple):
    """Attention that knows no sinks, but keeps the log of each query's sum of exponentials for its backward pass.

    Queries, keys, values and the result are [..., heads, tokens, d], and the log-sums [..., heads, tokens] or [..., 1].
    """

    forward: Callable[[Tensor, Tensor, Tensor], Sequence[Any]]
    """Query, key and value -> the result, the log-sums, and whatever else `backward` needs."""
    backward: Callable[..., Sequence[Tensor]]
    """The result's gradient, query, key, value and all that `forward` gave -> the gradients of those three."""


def with_sinks(kernel: FusedKernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
    return _WithSinks.apply(query, key, value, sinks, kernel)


class _WithSinks(torch.autograd.Function):
    """A sink shrinks a query's result and raises its log-sum. From those two, the kernel's own gradients are exact."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, kernel: FusedKernel) -> Tensor:
        out, log_sums, *ctx.rest = kernel.forward(query, key, value)
        before = log_sums.view(out.shape[:-1])
        after = torch.logaddexp(before, sinks[:, None])
        out.mul_((before - after).exp_()[..., None])
        before.copy_(after)
        ctx.kernel = kernel
        ctx.save_for_backward(query, key, value, out, log_sums, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, out, log_sums, sinks = ctx.saved_tensors
        of_sinks = None
        if ctx.needs_input_grad[3]:
            deltas = (gradient * out).sum(-1, dtype=torch.float32)
            of_sinks = sink_gradient(sinks, log_sums.view(deltas.shape), deltas)
        return *ctx.kernel.backward(gradient, query, key, value, out, log_sums, *ctx.rest), of_sinks, None


def sink_gradient(sinks: Tensor, log_sums: Tensor, deltas: Tensor) -> Tensor:
    """log_sums, deltas: [..., heads, queries] -> [heads]. A delta is the dot product of a result with its gradient."""
    return -((sinks[:, None] - log_sums).exp_() * deltas).sum(-1).view(-1, len(sinks)).sum(0)
