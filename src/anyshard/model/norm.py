"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.kernels.interface import NormWeights
from anyshard.layout.specs import Dim, Partial, TensorSpec
from anyshard.model.builder import StageBuilder


def norm_tensors(a: Architecture, name: str, width: int, partial: Partial = "sequence_parallel") -> list[TensorSpec]:
    gain = TensorSpec(f"{name}.weight", (Dim(width),), "gain", "zeros" if a.norm_plus_one else "ones", partial=partial)
    bias = TensorSpec(f"{name}.bias", (Dim(width),), "bias", "zeros", partial=partial)
    return [gain, bias] if a.norm == "layernorm" else [gain]


class Norm(nn.Module):
    def __init__(self, builder: StageBuilder, name: str) -> None:
        super().__init__()
        self._eps, self._plus_one = builder.architecture.norm_eps, builder.architecture.norm_plus_one
        self._gain, self._bias = builder.param(f"{name}.weight"), builder.optional(f"{name}.bias")
        self._add_norm = builder.kernels.add_norm

    def weights(self) -> NormWeights:
        gain = self._gain.parameter + 1 if self._plus_one else self._gain.parameter
        return NormWeights(gain, self._bias.parameter if self._bias else None, self._eps)

    def of_sum(self, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """x, branch: [tokens, h] -> their sum, and its norm."""
        return self._add_norm(x, branch, self.weights())

    def forward(self, x: Tensor, branch: Tensor | None = None) -> Tensor:
        return self.of_sum(x, branch)[1]


def optional_norm(builder: StageBuilder, name: str) -> Norm | None:
    return Norm(builder, name) if f"{name}.weight" in builder.specs else None
