"""The MLP, gated or plain, split over the tensor-parallel ranks by channels."""

from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.sublayer import Sublayer, Work


class Mlp(Sublayer):
    output_name = "down"

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        prefix, width, specs = f"layers.{layer}.", Dim(a.hidden_size), []
        for name in ("gate", "up") if a.gated else ("up",):
            specs += linear_tensors(a, prefix + name, _channels(a), width, a.mlp_bias)
        return specs + linear_tensors(a, prefix + "down", width, _channels(a), a.mlp_bias)

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        channels = _channels(a).widest(layout)
        activations = channels * (3 if a.gated else 2)
        return Work(activations, also_kept=channels if a.gated and a.activation != "silu" else 0, working=activations)

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        return 0

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        prefix = f"layers.{layer}."
        self._activation, self._gated = builder.architecture.activation, builder.architecture.gated
        self.up = Linear(builder, [prefix + "gate", prefix + "up"] if self._gated else [prefix + "up"], layer)
        self.down = Linear(builder, [prefix + "down"], layer)
        self._activate = builder.kernels.activate

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        # The activation adds the bias, so that its backward pass can sum the bias's gradient on the way.
        activated = self._activate(self.up.product(x, None, context), self.up.bias, self._activation, self._gated)
        return self.down(activated, context)


def _channels(a: Architecture) -> Dim:
    return Dim(a.ffn_hidden_size, "tp", name="MLP channels")
