"""The logical tensor of bytes that holds a quantised matrix.

A block of 64 weights becomes their codes and then one float32 scale. Blocks run along a dimension that no layout
splits, so every layout has the same blocks, and the bytes are sharded, gathered and moved like any other tensor.
"""

import dataclasses

from anyshard.layout.specs import Dim, TensorSpec

BLOCK = 64
_SUFFIX = ".codes"


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + 4


def is_turned(spec: TensorSpec) -> bool:
    """Whether the codes are those of the transposed matrix, since tensor parallelism would cut its rows."""
    return spec.dims[-1].over is not None


def block_width(spec: TensorSpec) -> int:
    """Return the length of the dimension that the blocks run along."""
    return spec.shape[-2 if is_turned(spec) else -1]


def held_form(spec: TensorSpec) -> TensorSpec:
    """Return the tensor that devices hold for this one: itself, or its codes."""
    if not spec.bits:
        return spec
    across = spec.dims[-1 if is_turned(spec) else -2]
    row = Dim(-(-block_width(spec) // BLOCK) * block_bytes(spec.bits))
    return dataclasses.replace(spec, name=codes_name(spec.name), dims=(*spec.dims[:-2], across, row), partial=None)


def codes_name(name: str) -> str:
    return name + _SUFFIX


def matrix_name(name: str) -> str:
    """Return the tensor that a held one stands for."""
    return name.removesuffix(_SUFFIX)


def is_codes(name: str) -> bool:
    return name.endswith(_SUFFIX)
