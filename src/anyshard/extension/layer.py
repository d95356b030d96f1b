"""The base class of users' layers."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import nn

from anyshard.extension.kinds import mistake

# PyTorch's layers draw their starting values from the one generator of the process, and loads run in threads.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class Sizes:
    """What a layer is told of the model."""

    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    head_dim: int
    num_layers: int
    block: int
    """The number of its block, from 0."""


class Layer(nn.Module):
    """A module that takes the place of a block's attention or MLP. The block keeps its norms and residual sums.

    Write `__init__(self, sizes)`, and `forward(self, x)` from [examples, tokens, hidden size] to the same shape.
    """

    replaces: ClassVar[Literal["attention", "mlp"]]
    blocks: ClassVar[slice | Sequence[int]] = slice(None)
    """The blocks that get it."""
    mixes_tokens: ClassVar[bool | None] = None
    """Whether a token's result depends on other tokens. By default, if it replaces attention."""
    splits: ClassVar[Mapping[str, int | tuple[int, int]]] = {}
    """The parameters that tensor parallelism splits, each with its dimension, or (dimension, size of a head).

    The results of all parts must add up to the result of the whole.
    """

    @classmethod
    def _check(cls) -> None:
        if getattr(cls, "replaces", None) not in ("attention", "mlp"):
            raise mistake(cls, "replaces", 'set it to "attention" or "mlp"')
        numbered = isinstance(cls.blocks, tuple | list | range) and all(isinstance(n, int) for n in cls.blocks)
        if not (numbered or isinstance(cls.blocks, slice)):
            raise mistake(cls, "blocks", "give a slice, or a tuple of numbers")
        if not isinstance(cls.splits, Mapping):
            raise mistake(cls, "splits", 'map parameters to dimensions, as in {"up.weight": 0}')
        if cls.forward is Layer.forward:
            raise mistake(cls, "forward", "write that method")


def built(kind: type[Layer], sizes: Sizes, seed: int = 0) -> Layer:
    """Return the whole layer on the CPU. Its values depend on the seed and the block alone."""
    with _DRAWING, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(hash((seed, sizes.block, kind.replaces == "mlp")) % 2**32)
        return kind(sizes)
