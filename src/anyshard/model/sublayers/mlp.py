"""The MLP, gated or plain, split over the tensor-parallel ranks by channels."""

from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.recompute import freed_until_backward
from anyshard.model.sublayer import Sublayer, Work


class Mlp(Sublayer):
    output_name, context_parallel = "down", True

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
        also_kept = channels if a.gated and a.activation not in ("silu", "quick_gelu") else 0
        return Work(activations, also_kept, working=activations, recomputable=channels)

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        return 0

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        prefix = f"layers.{layer}."
        gated = builder.architecture.gated
        self.up = Linear(builder, [prefix + "gate", prefix + "up"] if gated else [prefix + "up"], layer)
        self.down = Linear(builder, [prefix + "down"], layer)
        self._activate, self._selective = builder.activate, builder.config.recompute == "selective"

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        # The activation adds the bias, so that its backward pass can sum the bias's gradient on the way.
        product, bias = self.up.product(x, None, context), self.up.bias
        version = product._version if self._selective else 0
        activated = self._activate(product, bias)
        result = self.down(activated, context)
        if not self._selective:
            return result
        # A kernel that wrote to the product has added the bias to it.
        bias = bias if product._version == version else None
        return freed_until_backward(result, [activated], lambda kept: [self._activate(kept, bias)], product)


def _channels(a: Architecture) -> Dim:
    return Dim(a.ffn_hidden_size, "tp", name="MLP channels")
