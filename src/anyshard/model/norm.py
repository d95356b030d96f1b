"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from anyshard.kernels.interface import NormWeights
from anyshard.model.placement import Placement


class Norm(nn.Module):
    def __init__(self, placement: Placement, name: str, partial: bool | None = None) -> None:
        """partial: whether a rank applies it to only some tokens or heads. Default: under sequence parallelism."""
        super().__init__()
        partial = placement.tp.sequence_parallel if partial is None else partial
        self._eps, self._plus_one = placement.architecture.norm_eps, placement.architecture.norm_plus_one
        self._gain, self._bias = (
            placement.shard([f"{name}.weight"], partial),
            placement.optional([f"{name}.bias"], partial),
        )
        self._add_norm = placement.kernels.add_norm

    def weights(self) -> NormWeights:
        gain = self._gain.parameter + 1 if self._plus_one else self._gain.parameter
        return NormWeights(gain, self._bias.parameter if self._bias else None, self._eps)

    def of_sum(self, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """x, branch: [tokens, h] -> their sum, and its norm."""
        return self._add_norm(x, branch, self.weights())

    def forward(self, x: Tensor, branch: Tensor | None = None) -> Tensor:
        return self.of_sum(x, branch)[1]


def optional_norm(placement: Placement, name: str, partial: bool | None = None) -> Norm | None:
    return Norm(placement, name, partial) if f"{name}.weight" in placement.specs else None
