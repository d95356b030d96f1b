"""Trading memory for a second forward pass."""

from collections.abc import Callable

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


def recompute_groups(count: int, config: ParallelConfig) -> list[tuple[slice, bool]]:
    """Return a stage's layers in groups, each with whether it is computed again in the backward pass."""
    size = config.recompute_num_layers
    if config.recompute != "full":
        return [(slice(0, count), False)]
    if config.recompute_method != "block":
        return [(slice(start, start + size), True) for start in range(0, count, size)]
    groups = [(slice(index, index + 1), True) for index in range(min(size, count))]
    return [*groups, (slice(size, count), False)] if size < count else groups
