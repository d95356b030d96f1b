"""Norms, rotation, activations and dropout, with backward passes that keep little and allocate little."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels import reference
from anyshard.kernels.hashing import dropout_factors, mix
from anyshard.kernels.interface import NormWeights, QueryKeyValue, Rotation


class _CpuRmsNorm(torch.autograd.Function):
    """On a CPU, PyTorch composes RMSNorm from a dozen passes. LayerNorm's fused backward kernel does it in two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = lengths.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return torch.mul(x, scale, out=torch.empty_like(x)).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, gain, scale = ctx.saved_tensors
        gradient, width = gradient.contiguous(), x.shape[-1]
        x_gradient, gain_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient,
            x,
            [width],
            torch.zeros_like(scale),
            scale,
            gain.float(),
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        # LayerNorm takes out the gradient's mean, since it centres its input. RMSNorm does not, so put it back.
        return x_gradient.add_(((gradient @ gain)[..., None] * scale / width).to(x.dtype)), gain_gradient, None


def _norm(x: Tensor, weights: NormWeights) -> Tensor:
    if x.is_cpu and weights.bias is None:
        return _CpuRmsNorm.apply(x.contiguous(), weights.gain, weights.eps)
    return reference.norm(x, weights)


def add_norm(x: Tensor, branch: Tensor | None, weights: NormWeights) -> tuple[Tensor, Tensor]:
    total = x if branch is None else x + branch
    return total, _norm(total, weights)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = sin.shape[-1]
    turned = x * cos
    turned[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-sign)
    turned[..., half : 2 * half].addcmul_(x[..., :half], sin, value=sign)
    return turned


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so no activation needs to be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _turn(gradient, cos, sin, -1), None, None


def split_heads(
    fused: Tensor,
    counts: list[int],
    rotation: Rotation | None,
    query_norm: NormWeights | None,
    key_norm: NormWeights | None,
) -> QueryKeyValue:
    query, key, value = fused.split(counts, dim=1)
    if query_norm and key_norm:
        query, key = _norm(query, query_norm), _norm(key, key_norm)
    if rotation is None:
        return query, key, value
    # The copy of the values lets the fused product be freed.
    return _Rotate.apply(query, *rotation), _Rotate.apply(key, *rotation), value.contiguous()


class _SwiGlu(torch.autograd.Function):
    """Keeps only its input, and writes both halves of the gradient where the fused multiply wants them."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (gate_and_up,) = ctx.saved_tensors
        both = torch.empty_like(gate_and_up)
        (gate, up), (gate_gradient, up_gradient) = gate_and_up.chunk(2, dim=1), both.chunk(2, dim=1)
        torch.ops.aten.silu.out(gate, out=up_gradient).mul_(gradient)
        torch.mul(gradient, up, out=gate_gradient)
        torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
        return both


class _Recomputed(torch.autograd.Function):
    """An activation of several operations. It keeps only its input, where autograd would keep four more tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = settings
        return reference.activate(x, None, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            result = reference.activate(x, None, *ctx.settings)
        return *torch.autograd.grad(result, x, gradient), *(None for _ in ctx.settings)


def activate(
    x: Tensor, bias: Tensor | None, name: str, gated: bool, clamp: float | None = None, offset: float = 0.0
) -> Tensor:
    if bias is not None:
        x = x.add_(bias)
    if name == "quick_gelu" or clamp or offset:
        return _Recomputed.apply(x, name, gated, clamp, offset)
    return _SwiGlu.apply(x) if gated and name == "silu" else reference.activate(x, None, name, gated)


class _Dropout(torch.autograd.Function):
    """Keeps no mask: the backward pass derives it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, row_keys: Tensor, columns: range, probability: float) -> Tensor:
        ctx.save_for_backward(row_keys)
        ctx.columns, ctx.probability = columns, probability
        return dropout_factors(row_keys, columns, probability).mul_(x).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        factors = dropout_factors(ctx.saved_tensors[0], ctx.columns, ctx.probability)
        return factors.mul_(gradient).to(gradient.dtype), None, None, None


def dropout(x: Tensor, probability: float, token_keys: Tensor, site: int, first_channel: int) -> Tensor:
    return _Dropout.apply(x, mix(token_keys ^ site), range(first_channel, first_channel + x.shape[1]), probability)
