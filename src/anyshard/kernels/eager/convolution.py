"""What comes before and after the delta rule: a short convolution, and a gated norm. Both keep only their inputs."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.kernels.reference_delta import LENGTH_EPS, heads_of
from anyshard.kernels.sequences import Sequences


def _reaches(sequences: Sequences, shape: Delta) -> Iterator[tuple[int, Tensor]]:
    """Yield each distance that a tap looks back, and whether tokens from that one on can: [tokens - distance, 1]."""
    for back in range(1, min(shape.taps, sequences.longest)):
        yield back, (sequences.places[back:, None] >= back).float()


def _filtered(x: Tensor, taps: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
    """taps: [taps, channels], float32, from the token itself backwards."""
    total = x * taps[0]
    spare = torch.empty_like(total)
    for back, reached in _reaches(sequences, shape):
        total[back:].addcmul_(torch.mul(x[:-back], reached, out=spare[back:]), taps[back])
    return total


def _inverse_lengths(x: Tensor, divisor: int, eps: float) -> Tensor:
    return (
        torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        .square_()
        .div_(divisor)
        .add_(eps)
        .rsqrt_()
    )


def _taps(filters: Tensor) -> Tensor:
    return filters[:, 0].T.flip(0).float().contiguous()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
        ctx.save_for_backward(x, filters)
        ctx.sequences, ctx.shape = sequences, shape
        out = F.silu(_filtered(x, _taps(filters), sequences, shape), inplace=True)
        for heads, length in zip(heads_of(out, shape), (shape.key_dim**-0.5, 1.0)):
            heads.mul_(_inverse_lengths(heads, 1, LENGTH_EPS).mul_(length))
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, filters), sequences, shape = ctx.saved_tensors, ctx.sequences, ctx.shape
        taps, gradient = _taps(filters), gradient.to(torch.float32, copy=True)
        total = _filtered(x, taps, sequences, shape)
        spare = F.silu(total)
        for heads, own, length in zip(heads_of(spare, shape), heads_of(gradient, shape), (shape.key_dim**-0.5, 1.0)):
            scale = _inverse_lengths(heads, 1, LENGTH_EPS)
            own.addcmul_(heads, (own * heads).sum(-1, keepdim=True) * scale.square(), value=-1).mul_(scale * length)
        torch.ops.aten.silu_backward(gradient, total, grad_input=gradient)
        of_taps, learns = torch.zeros_like(taps), ctx.needs_input_grad[1]
        if learns:
            of_taps[0] = torch.mul(gradient, x, out=spare).sum(dim=0)
        of_x = torch.mul(gradient, taps[0], out=total)
        for back, reached in _reaches(sequences, shape):
            later = torch.mul(gradient[back:], reached, out=spare[back:])
            of_x[:-back].addcmul_(later, taps[back])
            if learns:
                of_taps[back] = later.mul_(x[:-back]).sum(dim=0)
        return of_x.to(x.dtype), of_taps.flip(0).T[:, None] if learns else None, None, None


def convolve(x: Tensor, filters: Tensor, sequences: Sequences, shape: Delta) -> Tensor:
    return _Convolve.apply(x, filters, sequences, shape)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = _inverse_lengths(x, len(gain), eps)
        ctx.save_for_backward(x, gate, gain, scale)
        out = F.silu(gate.float()).contiguous()
        out.view_as(x).mul_(x).mul_(scale).mul_(gain)
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, gate, gain, scale = ctx.saved_tensors
        unit, gradient, gate = x * scale, gradient.reshape(x.shape), gate.float().reshape(x.shape)
        of_gate = torch.ops.aten.silu_backward((unit * gain).mul_(gradient), gate)
        of_normed = F.silu(gate).mul_(gradient)
        both = of_normed * unit
        of_x = of_normed.mul_(gain).addcmul_(unit, (both @ gain.float())[..., None], value=-1 / len(gain)).mul_(scale)
        return of_x.to(x.dtype), of_gate.flatten(1).to(x.dtype), both.sum(dim=(0, 1)), None


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _GatedNorm.apply(x, gate, gain, eps)
