"""--compile: torch.compile fuses what lies between the products.

The products, attention and communication stay outside it, so weight gradients can still be put off and overlapped.
"""

from collections.abc import Callable
from typing import Any

import torch

from anyshard.kernels.reference import REFERENCE

# Not dropout: its hash relies on 32-bit products that wrap, and the compiler may widen them.
OPERATIONS = ("add_norm", "split_heads", "rotate_last", "activate")
# One function serves every layer and model, with and without gradients, and each of those uses is a graph.
_MOST_GRAPHS = 256


def compiled(operation: str) -> Callable[..., Any]:
    function = torch.compile(getattr(REFERENCE, operation), fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(function)
