"""Putting anyshard's fused norm behind a class's RMSNorms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.kernels.interface import NormWeights

AddNorm = Callable[[Tensor, Tensor | None, NormWeights], tuple[Tensor, Tensor]]


def swap_norms(module: nn.Module, width: int, add_norm: AddNorm) -> None:
    """Replace each RMSNorm of the hidden state, which as written keeps two copies of it for the backward pass."""
    for part in module.modules():
        if found := _as_rms_norm(part, width):
            part.forward = partial(_rms_norm, add_norm, part, part.forward, *found)


def _rms_norm(
    add_norm: AddNorm, part: Any, own: Callable[..., Tensor], eps: float, offset: int, *args: Any, **kwargs: Any
) -> Tensor:
    gain = part.weight
    if kwargs or len(args) != 1 or args[0].dtype != gain.dtype or args[0].shape[-1] != len(gain):
        return own(*args, **kwargs)
    weights = NormWeights(gain + offset if offset else gain, None, eps)
    return add_norm(args[0].reshape(-1, len(gain)), None, weights)[1].view(args[0].shape)


def _as_rms_norm(part: Any, width: int) -> tuple[float, int] | None:
    """Return the epsilon, and what is added to the gain, of a module that proves to compute an RMSNorm."""
    gain, eps = part._parameters.get("weight"), getattr(part, "variance_epsilon", getattr(part, "eps", None))
    others = sum(tensor is not None for tensor in (*part._parameters.values(), *part._buffers.values())) > 1
    if gain is None or gain.shape != (width,) or not isinstance(eps, float) or others or part._modules:
        return None
    if "rmsnorm" not in type(part).__name__.lower():
        return None
    # The second token is small enough for the epsilon to matter.
    x = torch.linspace(-1, 2, width, device="cpu") * torch.tensor([[[1.0], [eps**0.5]]], device="cpu")
    part._parameters["weight"] = trial = torch.linspace(0.5, 1.5, width, device="cpu")
    try:
        found = part.forward(x)
    except (TypeError, RuntimeError):
        return None
    finally:
        part._parameters["weight"] = gain
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    fits = (n for n in (0, 1) if isinstance(found, Tensor) and torch.allclose(found, normed * (trial + n), atol=1e-5))
    return next(((eps, offset) for offset in fits), None)
