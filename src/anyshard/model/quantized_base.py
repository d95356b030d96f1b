"""A frozen matrix that a device holds as codes, and expands for each product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.kernels.interface import Kernels
from anyshard.layout.codes import block_width, is_turned
from anyshard.layout.specs import TensorSpec
from anyshard.state.param import Param


@dataclass(frozen=True)
class QuantizedMatrix:
    param: Param
    spec: TensorSpec
    """Of the matrix, or of the first of several that are stacked."""
    kernels: Kernels

    def values(self, dtype: torch.dtype) -> Tensor:
        """-> this rank's box of the matrix, in new memory. A row-parallel one is a transposed view."""
        assert self.spec.bits
        values = self.kernels.dequantize(self.param.parameter, self.spec.bits, block_width(self.spec), dtype)
        return values.mT if is_turned(self.spec) else values
