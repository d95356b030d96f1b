"""A layer's router. Every tensor-parallel rank routes all tokens, and has a part of the gradient."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import ROUTING
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.linear import Linear
from anyshard.model.routing import route


def router_tensors(a: Architecture, layer: int) -> list[TensorSpec]:
    assert a.experts is not None
    name, experts = f"layers.{layer}.router", Dim(a.experts.count)
    specs = [TensorSpec(f"{name}.weight", (experts, Dim(a.hidden_size)), "matrix", partial="always")]
    if a.mlp_bias:
        specs.append(TensorSpec(f"{name}.bias", (experts,), "bias", "zeros", partial="always"))
    if a.experts.bias:
        specs.append(TensorSpec(f"{name}.expert_bias", (experts,), "buffer", "zeros", trainable=False))
    return specs


def routed_layers(a: Architecture) -> list[int]:
    """Return the layers that have experts, without the prediction depths."""
    return [layer for layer in a.expert_layers if layer < a.num_layers]


class _Logits(torch.autograd.Function):
    """Rounded to 16 bits, logits would often tie. Their gradient can bear it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Linear) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.layer = layer
        return layer.products.multiply_wide(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        gradient = gradient.to(weight.dtype)
        if ctx.needs_input_grad[1]:
            layer.submit(lambda: layer.add_weight_gradient(gradient, x))
        return layer.products.multiply(gradient, weight.T) if ctx.needs_input_grad[0] else None, None, None


class Router(nn.Module):
    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__()
        assert builder.architecture.experts is not None
        self._experts, self._layer, self._balancer = builder.architecture.experts, layer, builder.balancer
        routed = routed_layers(builder.architecture)
        self._place = routed.index(layer) if layer in routed else None
        self.linear = Linear(builder, [f"layers.{layer}.router"])
        self._expert_bias = builder.balancer.layers[layer] = builder.optional(f"layers.{layer}.router.expert_bias")

    def forward(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """[tokens, h] -> each token's experts, and their float32 weights: [tokens, k]."""
        logits = _Logits.apply(x, self.linear.param.parameter, self.linear)
        if self.linear.bias is not None:
            logits = logits + self.linear.bias
        replayed = None
        if ROUTING in context.batch.extras and self._place is not None:
            replayed = context.batch.extras[ROUTING][:, self._place]
        routing = route(self._experts, logits, self._expert_bias.parameter if self._expert_bias else None, replayed)
        return routing.chosen, self._balancer.weights_of(self, self._layer, routing, context)
