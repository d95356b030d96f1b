"""One projection of all of a rank's experts, as a grouped product."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.kernels.hashing import site_key
from anyshard.kernels.interface import Groups
from anyshard.layout.specs import Dim, Partial, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.state.param import Param

_TARGETS = {"gate_up": {"gate", "up"}, "up": {"up"}, "down": {"down"}}
"""The LoRA targets that give a projection adapters. Gate and up have theirs together."""


def expert_linear_tensors(a: Architecture, name: str, outputs: tuple[Dim, ...], inputs: Dim) -> list[TensorSpec]:
    assert a.experts is not None
    experts = Dim(a.experts.count, "ep", name="experts")
    specs = [
        TensorSpec(f"{name}.weight", (experts, *outputs, inputs), "matrix", "residual" if inputs.over else "projection")
    ]
    if a.mlp_bias:
        partial: Partial = "always" if inputs.over else None
        specs.append(TensorSpec(f"{name}.bias", (experts, *outputs), "bias", "zeros", partial=partial))
    if a.lora and _TARGETS[name.rpartition(".")[2]] & set(a.lora.targets):
        rank = Dim(a.lora.rank)
        specs.append(TensorSpec(f"{name}.lora_a", (experts, rank, inputs), "adapter", "adapter", partial="always"))
        specs.append(TensorSpec(f"{name}.lora_b", (experts, *outputs, rank), "adapter", "zeros", partial="always"))
    return specs


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, param: Param, groups: Groups, layer: "ExpertLinear") -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.param, ctx.groups, ctx.layer = param, groups, layer
        return layer.grouped.multiply(x, weight.flatten(1, -2), groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), param, groups, layer = ctx.saved_tensors, ctx.param, ctx.groups, ctx.layer
        of_x, of_weight = ctx.needs_input_grad[:2]
        x_gradient = layer.grouped.multiply(gradient, weight.flatten(1, -2).mT, groups) if of_x else None
        if of_weight:
            layer.queue.submit(lambda: layer.add_weight_gradient(param, gradient, x, groups))
        return x_gradient, None, None, None, None


class _AddBias(torch.autograd.Function):
    """A bias is a matrix that multiplies a column of ones, so its gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor, param: Param, groups: Groups, layer: "ExpertLinear") -> Tensor:
        ctx.param, ctx.groups, ctx.layer = param, groups, layer
        ctx.mark_dirty(y)
        return y.add_(bias.flatten(1).repeat_interleave(groups.bounds.diff(), dim=0, output_size=len(y)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.needs_input_grad[1]:
            ctx.layer.add_weight_gradient(ctx.param, gradient, gradient.new_ones(len(gradient), 1), ctx.groups)
        return gradient, None, None, None, None


class ExpertLinear(nn.Module):
    def __init__(self, builder: StageBuilder, name: str, layer: int) -> None:
        super().__init__()
        self.grouped, self.queue = builder.kernels.grouped, builder.weight_gradients
        self._weight, self._bias = builder.param(f"{name}.weight"), builder.optional(f"{name}.bias")
        self._first_input = self._weight.slots[0].box.offset[-1]
        if self._first_input:
            # The ranks that split the input add up their results, so only the first adds the bias.
            self._bias = None
        self._down, self._up = builder.optional(f"{name}.lora_a"), builder.optional(f"{name}.lora_b")
        self._lora, self._dropout, self._site = (
            builder.architecture.lora,
            builder.kernels.dropout,
            site_key(f"{name}.lora"),
        )

    def drops(self, context: ForwardContext) -> bool:
        """Whether `forward` needs dropout keys."""
        return bool(self._down and self._lora and self._lora.dropout and context.training and context.adapters)

    def forward(self, x: Tensor, groups: Groups, keys: Tensor | None, context: ForwardContext) -> Tensor:
        """x: [rows, in], sorted by expert, and their tokens' dropout keys: [rows] -> [rows, out]."""
        y = self._product(x, self._weight, groups)
        if self._bias:
            y = _AddBias.apply(y, self._bias.parameter, self._bias, groups, self)
        if self._lora and self._down and self._up and context.adapters:
            if keys is not None and len(x):
                x = self._dropout(x, self._lora.dropout, keys, self._site, self._first_input)
            low = self._product(x, self._down, groups) * (self._lora.alpha / self._lora.rank)
            y = y.add_(self._product(low, self._up, groups))
        return y

    def add_weight_gradient(self, param: Param, gradient: Tensor, x: Tensor, groups: Groups) -> None:
        assert param.gradient is not None
        out = param.gradient.view(len(param.gradient), gradient.shape[1], x.shape[1])
        self.grouped.add_weight_gradient(out, gradient, x, groups, overwrite=not param.written)
        param.gradient_added()

    def _product(self, x: Tensor, param: Param, groups: Groups) -> Tensor:
        return _Multiply.apply(x, param.parameter, param, groups, self)
