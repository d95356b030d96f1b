"""Linear layers, whose weight gradient goes straight into the flat buffer and can be put off."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.kernels.fp8 import Fp8, Quantized, wide_type
from anyshard.layout.specs import Dim, Init, Partial, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.lora import Adapters, adapter_tensors, base_bits
from anyshard.model.quantized_base import QuantizedMatrix


def linear_tensors(
    a: Architecture, name: str, outputs: Dim, inputs: Dim, bias: bool, targets: Sequence[str] = ()
) -> list[TensorSpec]:
    """Return a block's projection: column-parallel if `outputs` is split, and row-parallel if `inputs` is.

    targets: those of LoRA that give it an adapter, if not the last part of its name.
    """
    init: Init = "residual" if inputs.over else "projection"
    specs = [TensorSpec(f"{name}.weight", (outputs, inputs), "matrix", init, bits=base_bits(a, f"{name}.weight"))]
    if bias:
        partial: Partial = "sequence_parallel" if inputs.over else None
        specs.append(TensorSpec(f"{name}.bias", (outputs,), "bias", "zeros", partial=partial))
    if a.lora:
        adapter = a.lora.adapter(name, a.lora.aims_at(targets or [name.rpartition(".")[2]]))
        specs += adapter_tensors(adapter, (outputs,), inputs)
    return specs


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "Linear") -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.layer = layer
        return layer.products.multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), layer, (of_x, of_weight, of_bias, _) = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        x_gradient = layer.products.multiply(gradient, weight.T) if of_x else None
        if of_weight:
            layer.submit(lambda: layer.add_weight_gradient(gradient, x))
        return x_gradient, None, gradient.sum(0) if of_bias else None, None


class _QuantizedMultiply(torch.autograd.Function):
    """Expands the matrix in each pass, and keeps nothing between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, matrix: QuantizedMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix.kernels.products.multiply(x, matrix.values(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        matrix, (of_x, of_bias, _) = ctx.matrix, ctx.needs_input_grad
        x_gradient = matrix.kernels.products.multiply(gradient, matrix.values(gradient.dtype).T) if of_x else None
        return x_gradient, gradient.sum(0) if of_bias else None, None


class _Fp8Multiply(torch.autograd.Function):
    """Keeps its input in FP8, transposed as the weight gradient's product wants it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, bias: Tensor | None, layer: "Linear", fp8: Fp8, learns: bool) -> Tensor:
        narrow, turned = fp8.quantize(x, transpose=learns and fp8.weight_gradients)
        ctx.save_for_backward(turned.values if turned else x if learns else None, narrow.scale)
        ctx.layer, ctx.fp8, ctx.width = layer, fp8, x.shape[1]
        return fp8.multiply(narrow, layer.fp8_weight(fp8)[0], bias, x.dtype, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (kept, scale), layer, fp8, dtype = ctx.saved_tensors, ctx.layer, ctx.fp8, gradient.dtype
        of_x, of_weight, of_bias = ctx.needs_input_grad[:3]
        narrow, turned = fp8.quantize(gradient, transpose=of_weight and fp8.weight_gradients, gradient=True)
        x_gradient = fp8.multiply(narrow, layer.fp8_weight(fp8)[1], None, dtype, False) if of_x else None
        if turned:
            x = Quantized(kept, scale, ctx.width)
            layer.submit(lambda: layer.param.add_gradient(fp8.multiply(turned, x, None, wide_type(dtype), False)))
        elif of_weight:
            layer.submit(lambda: layer.add_weight_gradient(gradient, kept))
        return x_gradient, None, gradient.sum(0) if of_bias else None, None, None, None


class Linear(nn.Module):
    """This rank's part of one logical projection, or of several that read the same input and are multiplied as one."""

    def __init__(self, builder: StageBuilder, names: Sequence[str], layer: int | None = None) -> None:
        """layer: the block that it is part of, if any."""
        super().__init__()
        specs = [builder.specs[f"{name}.weight"] for name in names]
        self._tp = builder.tp
        self.sums_over_ranks = specs[0].split_axis == 1 and builder.tp.group.size > 1
        self._queue = builder.weight_gradients
        self._beside_communication = (
            builder.config.tp_comm_overlap and builder.mesh.tp.size > 1 and specs[0].split_axis == 0
        )
        self.param = builder.param(*(spec.name for spec in specs))
        self._bias = builder.optional(*(f"{name}.bias" for name in names))
        self.widths = [spec.box(builder.mesh.layout, builder.mesh.at).size[0] for spec in specs]
        if len({spec.bits for spec in specs}) > 1:
            raise InputError(f"{', '.join(names)} are one product, and only some train whole; drop --lora-base-bits.")
        self._quantized = QuantizedMatrix(self.param, specs[0], builder.kernels) if specs[0].bits else None
        adapted = any(f"{name}.lora_b" in builder.specs for name in names)
        self._adapters = Adapters(builder, names, self.widths) if adapted else None
        self.products, fp8 = builder.kernels.products, builder.kernels.fp8
        shape = sum(spec.shape[0] for spec in specs), specs[0].shape[1]
        covered = fp8 and layer is not None and fp8.covers(layer, builder.architecture.num_layers, shape)
        self._fp8 = fp8 if covered else None

    @property
    def bias(self) -> Tensor | None:
        return self._bias.parameter if self._bias else None

    def forward(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        """[tokens, in] -> [tokens, out]. A row-parallel layer ends its region, and returns [own tokens, out]."""
        if not self.sums_over_ranks:
            return self.product(x, self.bias, context)
        y = self._tp.reduce_from_region(self.product(x, None, context))
        return y if self.bias is None else y + self.bias

    def product(self, x: Tensor, bias: Tensor | None, context: ForwardContext | None) -> Tensor:
        """Return this rank's own product, with its adapters' terms."""
        if self.param.packed is not None:
            return self.products.multiply(x, self.param.packed, bias)
        weight = self.param.parameter
        if self._quantized:
            y = _QuantizedMultiply.apply(x, bias, self._quantized)
        elif self._fp8 and x.shape[0]:
            y = _Fp8Multiply.apply(x, weight, bias, self, self._fp8, weight.requires_grad and torch.is_grad_enabled())
        else:
            y = _Multiply.apply(x, weight, bias, self)
        return self._adapters.add(x, y, context) if self._adapters and context and context.adapters else y

    def submit(self, weight_gradient: Callable[[], None]) -> None:
        self._queue.submit(weight_gradient, self._beside_communication)

    def add_weight_gradient(self, gradient: Tensor, x: Tensor) -> None:
        assert self.param.gradient is not None
        self.products.add_weight_gradient(self.param.gradient, gradient, x, overwrite=not self.param.written)
        self.param.gradient_added()

    def fp8_weight(self, fp8: Fp8) -> tuple[Quantized, Quantized]:
        """Return the weight and its transpose in FP8. They are cast at the first use after an update."""
        if self.param.quantized is None:
            self.param.quantized = fp8.quantize(self.param.parameter.detach(), transpose=True)
        return self.param.quantized

    def pack(self, packed: Callable[[Tensor], Tensor]) -> None:
        """Multiply by a packed copy from now on, with the adapters merged in. For inference in float32."""
        self.param.packed = packed(self.merged_weight(torch.float32))

    def merged_weight(self, dtype: torch.dtype) -> Tensor:
        """Return the weight, or a copy of it with the adapters added. For inference. dtype: the model's."""
        weight = self._quantized.values(dtype).contiguous() if self._quantized else self.param.parameter
        if self._adapters:
            self._adapters.merge_into(weight := weight.clone())
        return weight
