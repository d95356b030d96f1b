"""The starting values of a user's layer: those that its own constructor draws."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Piece
from anyshard.config.architecture import Architecture
from anyshard.extension.layer import Layer, built
from anyshard.layout.boxes import Box
from anyshard.layout.specs import TensorSpec
from anyshard.model.sublayers.extension import sizes_of

# A rank reads the tensors of one layer after another.
_built: Callable[..., Layer] = functools.lru_cache(maxsize=1)(built)


def constructed_piece(architecture: Architecture, spec: TensorSpec, seed: int) -> Piece:
    _, layer, kind, name = spec.name.split(".", 3)
    whole = Box.whole(spec.shape)

    def copy_to(box: Box, out: Tensor) -> None:
        module = _built(architecture.extensions.layer(kind), sizes_of(architecture, int(layer)), seed)
        out.copy_(module.get_parameter(name).detach().reshape(spec.shape)[box.within(whole)])

    return Piece(spec.name, whole, torch.float32, copy_to)
