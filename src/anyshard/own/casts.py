"""Under ZeRO stage 3 and autocast, autograd would keep a 16-bit copy of every weight until the backward pass."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def casting_again(weights: Collection[Tensor]) -> AbstractContextManager[Any]:
    """Within it, a cast of one of these weights is not kept, but made anew when the backward pass needs it."""
    known = {id(weight) for weight in weights}

    def pack(tensor: Tensor) -> Any:
        cast = tensor if tensor._base is None else tensor._base
        if (node := cast.grad_fn) is not None and node.name() == "ToCopyBackward0" and cast.is_contiguous():
            weight = getattr(node.next_functions[0][0], "variable", None)
            if id(weight) in known:
                return weight, cast.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()

    def unpack(kept: Any) -> Tensor:
        return kept if isinstance(kept, Tensor) else kept[0].detach().to(kept[1], copy=True).as_strided(*kept[2:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
