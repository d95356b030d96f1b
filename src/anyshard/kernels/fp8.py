"""FP8 products with one scale a tensor, taken from the tensor itself, so that there is no state to keep or to save."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
SMALLEST_MAXIMUM = 1e-12


class Quantized(NamedTuple):
    """A matrix of `rows` rows that stands for values times scale."""

    values: Tensor
    """Padded with zeros to multiples of ALIGNMENT both ways."""
    scale: Tensor
    """A float32 scalar."""
    rows: int


Cast = Callable[[Tensor, torch.dtype, torch.dtype, bool], tuple[Quantized, Quantized | None]]
"""x: [m, k], the format to round to, the type to store, whether to transpose too -> x, and x.T if asked for."""
Multiply = Callable[[Quantized, Quantized, Tensor | None, torch.dtype, bool], Tensor]
"""a: [m, k], b: [n, k], bias: [n], the result's type, whether coarser sums will do -> a @ b.T + bias."""


@dataclass(frozen=True)
class Fp8:
    cast: Cast
    multiply: Multiply
    storage: torch.dtype | None
    """The wider type that holds the rounded values where FP8 is emulated."""
    gradient_format: torch.dtype = E5M2
    weight_gradients: bool = True
    """Whether their products are in FP8 too."""
    first_layers_kept: int = 0
    last_layers_kept: int = 0
    narrowest: int = 0
    """A matrix with a shorter side stays in the run's precision: its casts would cost more than its product saves."""

    def covers(self, layer: int, layers: int, shape: tuple[int, int]) -> bool:
        """shape: of the whole matrix, so that the layout has no say. A prediction depth follows the last layer."""
        layer = min(layer, layers - 1)
        return self.first_layers_kept <= layer < layers - self.last_layers_kept and min(shape) >= self.narrowest

    def quantize(self, x: Tensor, transpose: bool, gradient: bool = False) -> tuple[Quantized, Quantized | None]:
        """FP8 products want both factors contiguous along the summed axis, hence the transposed copy."""
        format = self.gradient_format if gradient else E4M3
        return self.cast(x, format, self.storage or format, transpose)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Return a type as narrow as the run's, but with float32's range, for sums that are not yet unscaled."""
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


def scale_for(largest: Tensor, format: torch.dtype) -> Tensor:
    """Return the scale under which this magnitude becomes the format's largest value."""
    return largest.float().clamp(min=SMALLEST_MAXIMUM) * (1 / torch.finfo(format).max)


def cast(x: Tensor, format: torch.dtype, storage: torch.dtype, transpose: bool) -> tuple[Quantized, Quantized | None]:
    """The plain twin of the cast."""
    (rows, width), x = x.shape, x.detach()
    scale = scale_for(x.abs().amax(), format)
    padded = F.pad(x.float() * scale.reciprocal(), (0, -width % ALIGNMENT, 0, -rows % ALIGNMENT))
    values = padded.to(format).to(storage).contiguous()
    return Quantized(values, scale, rows), Quantized(values.T.contiguous(), scale, width) if transpose else None


def emulated_multiply(a: Quantized, b: Quantized, bias: Tensor | None, dtype: torch.dtype, coarse: bool) -> Tensor:
    """The plain twin of the product, on values that are stored in float32 or bfloat16."""
    product = F.linear(a.values[: a.rows], b.values[: b.rows]).float() * (a.scale * b.scale)
    return (product if bias is None else product + bias).to(dtype)
