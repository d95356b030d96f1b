"""Trading memory for a second forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from anyshard.config.parallel import ParallelConfig


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return function(*inputs), keeping only the inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    # Dropout is a function of position, so there is no random state to keep. Ranks that stopped early might stop at
    # different collectives.
    with set_checkpoint_early_stop(False):
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def freed_until_backward(
    result: Tensor, tensors: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]], *inputs: Tensor
) -> Tensor:
    """Free `tensors`, which the operations that led to `result` have saved. Returns the result to go on with.

    When the backward pass reaches it, `compute(*inputs)` fills them again. Until then nothing may read them.
    """
    needed = [tensor.untyped_storage() for tensor in (result, *inputs)]
    if not result.requires_grad or any(t.untyped_storage() is storage for t in tensors for storage in needed):
        return result
    result = _Refill.apply(result, compute, len(tensors), *(tensor.detach() for tensor in (*tensors, *inputs)))
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    return result


class _Refill(torch.autograd.Function):
    """It saves the freed tensors as their users do, and so gets the same ones if a whole block is computed again."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, compute: Callable[..., Sequence[Tensor]], count: int, *kept: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.compute, ctx.sizes = compute, [tensor.untyped_storage().nbytes() for tensor in kept[:count]]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        kept = ctx.saved_tensors
        for tensor, size, values in zip(kept, ctx.sizes, ctx.compute(*kept[len(ctx.sizes) :])):
            tensor.untyped_storage().resize_(size)
            # Through `data`, the write does not count as a change to a saved tensor.
            tensor.data.copy_(values)
        return gradient, None, None, *(None for _ in kept)


def recompute_groups(count: int, config: ParallelConfig) -> list[tuple[slice, bool]]:
    """Return a stage's layers in groups, each with whether it is computed again in the backward pass."""
    size, again = config.recompute_num_layers, count if config.recompute == "full" else 0
    if again and config.recompute_method == "block":
        size, again = 1, min(size, count)
    groups = [(slice(start, start + size), True) for start in range(0, again, size)]
    return groups + [(slice(index, index + 1), False) for index in range(again, count)]
