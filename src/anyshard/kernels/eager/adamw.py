"""AdamW through PyTorch's fused kernel, which unscales and skips but leaves the 16-bit weights to a second pass."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from anyshard.kernels.interface import AdamStep


def adamw(
    master: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, weights: Tensor | None, step: AdamStep
) -> None:
    torch_adamw(
        [master],
        [gradient],
        [mean],
        [square],
        [],
        [torch.full_like(step.divisor, step.number - 1)],  # It counts this update itself.
        fused=True,
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        weight_decay=step.weight_decay,
        eps=step.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=step.divisor,
        found_inf=step.skip,
    )
    if weights is not None:
        weights.copy_(master)
