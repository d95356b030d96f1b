"""One projection of all of a rank's experts, as a grouped product."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.kernels.fp8 import E4M3, Fp8, Quantized
from anyshard.kernels.hashing import site_key
from anyshard.kernels.interface import GroupedFp8, GroupedProducts, Groups
from anyshard.layout.specs import Dim, Init, Partial, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.lora import adapter_tensors, base_bits
from anyshard.model.quantized_base import QuantizedMatrix
from anyshard.state.param import Param

_TARGETS = {"gate_up": ("gate", "up"), "up": ("up",), "down": ("down",)}
"""The LoRA targets that give a projection adapters. Gate and up have theirs together."""


def expert_linear_tensors(a: Architecture, name: str, outputs: tuple[Dim, ...], inputs: Dim) -> list[TensorSpec]:
    assert a.experts is not None
    experts = Dim(a.experts.count, "ep", name="experts")
    init: Init = "residual" if inputs.over else "projection"
    weight = f"{name}.weight"
    specs = [TensorSpec(weight, (experts, *outputs, inputs), "matrix", init, bits=base_bits(a, weight))]
    if a.mlp_bias:
        partial: Partial = "always" if inputs.over else None
        specs.append(TensorSpec(f"{name}.bias", (experts, *outputs), "bias", "zeros", partial=partial))
    if a.lora:
        adapter = a.lora.adapter(name, a.lora.aims_at(_TARGETS[name.rpartition(".")[2]]))
        specs += adapter_tensors(adapter, outputs, inputs, (experts,))
    return specs


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, param: Param, groups: Groups, layer: "ExpertLinear"
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.param, ctx.groups, ctx.layer = param, groups, layer
        return layer.grouped.multiply(x, weight.flatten(1, -2), groups, _flat(bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), param, groups, layer = ctx.saved_tensors, ctx.param, ctx.groups, ctx.layer
        of_x, of_weight, of_bias = ctx.needs_input_grad[:3]
        x_gradient = layer.grouped.multiply(gradient, weight.flatten(1, -2).mT, groups) if of_x else None
        if of_weight:
            layer.submit_weight_gradient(layer.grouped, param, gradient, x, groups)
        if of_bias:
            layer.add_bias_gradient(gradient, groups)
        return x_gradient, None, None, None, None, None


class _QuantizedMultiply(torch.autograd.Function):
    """Expands the matrices in each pass, and keeps nothing between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, groups: Groups, layer: "ExpertLinear") -> Tensor:
        ctx.groups, ctx.layer = groups, layer
        return layer.grouped.multiply(x, layer.matrices(x.dtype), groups, _flat(bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        groups, layer, (of_x, of_bias, _, _) = ctx.groups, ctx.layer, ctx.needs_input_grad
        x_gradient = layer.grouped.multiply(gradient, layer.matrices(gradient.dtype).mT, groups) if of_x else None
        if of_bias:
            layer.add_bias_gradient(gradient, groups)
        return x_gradient, None, None, None


class _Fp8Multiply(torch.autograd.Function):
    """Keeps its input in FP8, as the weight gradient's product wants it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, bias: Tensor | None, groups: Groups, layer: "ExpertLinear", learns: bool
    ) -> Tensor:
        settings, fp8 = ctx.fp8 = layer.fp8_products()
        narrow, turned = fp8.quantize(x, groups, E4M3, transpose=learns and settings.weight_gradients)
        ctx.save_for_backward(turned.values if turned else x if learns else None, narrow.scale)
        ctx.groups, ctx.layer, ctx.width = groups, layer, x.shape[1]
        return fp8.multiply(narrow, layer.fp8_weights()[0], groups, _flat(bias), x.dtype, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (kept, scales), (settings, fp8), groups, layer = ctx.saved_tensors, ctx.fp8, ctx.groups, ctx.layer
        (of_x, of_weight, of_bias), dtype = ctx.needs_input_grad[:3], gradient.dtype
        transpose = of_weight and settings.weight_gradients
        narrow, turned = fp8.quantize(gradient, groups, settings.gradient_format, transpose)
        x_gradient = fp8.multiply(narrow, layer.fp8_weights()[1], groups, None, dtype, False) if of_x else None
        if turned:
            layer.submit_weight_gradient(fp8, layer.weight, turned, Quantized(kept, scales, ctx.width), groups)
        elif of_weight:
            layer.submit_weight_gradient(layer.grouped, layer.weight, gradient, kept, groups)
        if of_bias:
            layer.add_bias_gradient(gradient, groups)
        return x_gradient, None, None, None, None, None


class ExpertLinear(nn.Module):
    def __init__(self, builder: StageBuilder, name: str, layer: int) -> None:
        super().__init__()
        a, kernels = builder.architecture, builder.kernels
        self.grouped, self._queue = kernels.grouped, builder.weight_gradients
        self.weight, self._bias = builder.param(f"{name}.weight"), builder.optional(f"{name}.bias")
        spec = builder.specs[f"{name}.weight"]
        self._quantized = QuantizedMatrix(self.weight, spec, kernels) if spec.bits else None
        self._first_input = spec.box(builder.mesh.layout, builder.mesh.at).offset[-1]
        if self._first_input:
            # The ranks that split the input add up their results, so only the first adds the bias.
            self._bias = None
        self._down, self._up = builder.optional(f"{name}.lora_a"), builder.optional(f"{name}.lora_b")
        self._lora, self._dropout, self._site = a.lora, kernels.dropout, site_key(f"{name}.lora")
        adapter = a.lora.adapter(name) if a.lora else None
        self._scale = a.lora.scale(adapter) if a.lora and adapter else 0.0
        _, *outputs, inputs = spec.shape
        covered = kernels.fp8 and kernels.fp8.covers(layer, a.num_layers, (math.prod(outputs), inputs))
        self._fp8, self._grouped_fp8 = kernels.fp8 if covered else None, kernels.grouped_fp8

    def drops(self, context: ForwardContext) -> bool:
        """Whether `forward` needs dropout keys."""
        return bool(self._down and self._lora and self._lora.dropout and context.training and context.adapters)

    def forward(self, x: Tensor, groups: Groups, keys: Tensor | None, context: ForwardContext) -> Tensor:
        """x: [rows, in], sorted by expert, and their tokens' dropout keys: [rows] -> [rows, out]."""
        weight, bias = self.weight.parameter, self._bias.parameter if self._bias else None
        if self.weight.packed is not None:
            return self.grouped.multiply(x, self.weight.packed, groups, _flat(bias))
        if self._quantized:
            y = _QuantizedMultiply.apply(x, bias, groups, self)
        elif self._fp8:
            y = _Fp8Multiply.apply(x, weight, bias, groups, self, weight.requires_grad and torch.is_grad_enabled())
        else:
            y = _Multiply.apply(x, weight, bias, self.weight, groups, self)
        if self._lora and self._down and self._up and context.adapters:
            if keys is not None and len(x):
                x = self._dropout(x, self._lora.dropout, keys, self._site, self._first_input)
            low = _Multiply.apply(x, self._down.parameter, None, self._down, groups, self)
            low = low * self._scale
            y = y.add_(_Multiply.apply(low, self._up.parameter, None, self._up, groups, self))
        return y

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """-> [experts, out, in]."""
        return (self._quantized.values(dtype) if self._quantized else self.weight.parameter).flatten(1, -2)

    def submit_weight_gradient(
        self, products: GroupedProducts | GroupedFp8, param: Param, gradient: Any, x: Any, groups: Groups
    ) -> None:
        """gradient and x: as `products` takes them."""

        def add() -> None:
            assert param.gradient is not None
            products.add_weight_gradient(param.gradient.flatten(1, -2), gradient, x, groups, not param.written)
            param.gradient_added()

        self._queue.submit(add)

    def add_bias_gradient(self, gradient: Tensor, groups: Groups) -> None:
        assert self._bias is not None
        self._bias.add_gradient(self.grouped.sums(gradient, groups).view(self._bias.shape))

    def fp8_products(self) -> tuple[Fp8, GroupedFp8]:
        assert self._fp8 and self._grouped_fp8
        return self._fp8, self._grouped_fp8

    def fp8_weights(self) -> tuple[Quantized, Quantized]:
        """Return the matrices and their transposes in FP8. They are cast at the first use after an update."""
        if self.weight.quantized is None:
            matrices = self.weight.parameter.detach().flatten(1, -2)
            self.weight.quantized = self.fp8_products()[1].quantize_weights(matrices)
        return self.weight.quantized

    def pack(self, packed: Callable[[Tensor], Any]) -> None:
        """Multiply by a packed copy from now on, with the adapters merged in. For inference in float32."""
        matrices = self.matrices(torch.float32).contiguous()
        if self._down and self._up:
            up, down = self._up.parameter.flatten(1, -2), self._down.parameter
            matrices = torch.baddbmm(matrices, up, down, alpha=self._scale)
        self.weight.packed = packed(matrices)


def _flat(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.flatten(1)
