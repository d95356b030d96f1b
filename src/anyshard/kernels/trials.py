"""What each kernel is made to compute in its check: a function of the kernel and its inputs, for the twin alike."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.layers import Delta
from anyshard.kernels import fp8
from anyshard.kernels.demands import Demands
from anyshard.kernels.divergence import Shaping
from anyshard.kernels.interface import (
    AdamStep,
    AttentionKernel,
    Divergence,
    GroupedFp8,
    GroupedProducts,
    Groups,
    NormWeights,
    Products,
    Rotation,
    Shuffle,
    Shuffling,
    Softmax,
)
from anyshard.kernels.mask import AttentionMask
from anyshard.kernels.quantized_base import quantize
from anyshard.kernels.sequences import Sequences

_TOKENS = 37
CAP = 2.0
_MOST_LOGITS = 20_000
_GROUPED_SHAPES = (((0, 131, 1, 0, 300, 0), 272, 320), ((3, 0, 21), 131, 141))
"""The groups' sizes and the widths: large and aligned as in training, then small and uneven."""


class Inputs:
    """The same values for a kernel, in the run's precision, and for its twin, in float32."""

    def __init__(self, demands: Demands, device: torch.device, twin: bool) -> None:
        self.device, self.rounding, self.dtype = device, demands.dtype, torch.float32 if twin else demands.dtype
        self._architecture, self._leaves = demands.architecture, list[Tensor]()
        self.generates, self.beta = demands.row_length is None, demands.distillation
        self._generator = torch.Generator().manual_seed(0)

    @property
    def model(self) -> Architecture:
        assert self._architecture is not None
        return self._architecture

    def values(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.rounding).to(self.device, self.dtype)

    def integers(self, count: int, stop: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(stop, (count,), generator=self._generator, dtype=dtype).to(self.device)

    def leaf(self, *shape: int) -> Tensor:
        """Return a tensor that may be overwritten, and whose gradient is compared too."""
        self._leaves.append(self.values(*shape).requires_grad_())
        return self._leaves[-1].clone()

    def norm(self, width: int) -> NormWeights:
        return NormWeights(self.leaf(width), self.leaf(width) if self.model.norm == "layernorm" else None, 1e-5)

    def groups(self, sizes: Sequence[int]) -> Groups:
        return Groups(torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=self.device))

    def with_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        leaves, self._leaves = self._leaves, []
        return [*outputs, *torch.autograd.grad(outputs, leaves, [self.values(*each.shape) for each in outputs])]


def _products(kernel: Products, inputs: Inputs) -> list[Tensor]:
    results = []
    for n, k in ((264, 272), (259, 261)):
        x, weight, gradient = inputs.values(257, k), inputs.values(n, k), inputs.values(257, n)
        total = x.new_full((n, k), torch.nan, dtype=torch.float32)
        kernel.add_weight_gradient(total, gradient, x, overwrite=True)
        kernel.add_weight_gradient(total, gradient, x, overwrite=False)
        results += [
            kernel.multiply(x, weight, inputs.values(n)),
            kernel.multiply(gradient, weight.T),
            total.to(x.dtype),
        ]
    return results


def _add_norm(kernel: Any, inputs: Inputs) -> list[Tensor]:
    width = inputs.model.hidden_size
    total, normed = kernel(inputs.leaf(_TOKENS, width), None, inputs.norm(width))
    results = [normed, *kernel(total, inputs.leaf(_TOKENS, width), inputs.norm(width))]
    for inner in _inner_norm_widths(inputs.model):
        results.append(kernel(inputs.leaf(_TOKENS, inner), None, inputs.norm(inner))[1])
    return inputs.with_gradients(results)


def _inner_norm_widths(a: Architecture) -> list[int]:
    """Return the widths of attention's norms, where the rotation's kernel does not take them in."""
    if a.latent and a.latent.norm_eps is not None:
        return [rank for rank in (a.latent.query_rank, a.latent.key_value_rank) if rank]
    if a.qk_norm and a.qk_norm_whole:
        return [heads * a.head_dim for heads in (a.num_heads, a.num_kv_heads)]
    return [a.head_dim] if a.qk_norm and a.clip_qkv else []


def _rotation(inputs: Inputs) -> Rotation:
    a = inputs.model
    cos, sin = inputs.values(2, _TOKENS, 1, a.rotary_dim // 2)
    return Rotation(torch.cat([cos, cos, cos.new_ones(_TOKENS, 1, a.head_dim - a.rotary_dim)], -1), sin)


def _rotate_last(kernel: Any, inputs: Inputs) -> list[Tensor]:
    a, rotation = inputs.model, _rotation(inputs)
    heads = inputs.leaf(_TOKENS, a.num_heads, a.head_dim), inputs.leaf(_TOKENS, 1, a.rotary_dim)
    return inputs.with_gradients([kernel(x, rotation, bool(a.latent and a.latent.interleaved)) for x in heads])


def _split_heads(kernel: Any, inputs: Inputs) -> list[Tensor]:
    a = inputs.model
    counts, rotation = (
        [a.num_heads, a.num_kv_heads, a.num_kv_heads],
        _rotation(inputs) if a.positions == "rope" else None,
    )
    in_kernel = a.qk_norm and not _inner_norm_widths(a)
    norms = [inputs.norm(a.head_dim) if in_kernel else None for _ in range(2)]
    return inputs.with_gradients(kernel(inputs.leaf(_TOKENS, sum(counts), a.head_dim), counts, rotation, *norms))


def _activate(kernel: Any, inputs: Inputs) -> list[Tensor]:
    a = inputs.model
    width = a.ffn_hidden_size * (1 + a.gated)
    bias = inputs.leaf(width) if a.mlp_bias else None
    results = inputs.with_gradients(
        [kernel(inputs.leaf(_TOKENS, width), bias, a.activation, a.gated, None, a.glu_offset)]
    )
    if a.activation_clamp:
        # Random values must reach the clamp. With a bias, rounding would move some of them across it.
        results += inputs.with_gradients(
            [kernel(inputs.leaf(_TOKENS, width), None, a.activation, True, 1.0, a.glu_offset)]
        )
    return results


def _dropout(kernel: Any, inputs: Inputs) -> list[Tensor]:
    keys = inputs.integers(_TOKENS, 2**31, torch.int32)
    return inputs.with_gradients([kernel(inputs.leaf(_TOKENS, inputs.model.hidden_size), 0.25, keys, -12345, 3)])


def _softmax(kernel: Callable[..., Softmax], inputs: Inputs) -> list[Tensor]:
    rows = min(inputs.model.vocab_size, _MOST_LOGITS)
    logits, labels = inputs.values(_TOKENS, rows), inputs.integers(_TOKENS, 2 * rows, torch.int64)
    softmax = kernel(logits, labels, rows // 2, 0.5, 1.5 if inputs.model.logit_cap else None)
    results = [*softmax.sums, softmax.gradient(softmax.sums[0] + 0.5, inputs.values(_TOKENS).float())]
    softmax = kernel(inputs.values(_TOKENS, rows), labels, rows // 2, 0.5, 1.5 if inputs.model.logit_cap else None)
    return [*results, softmax.entropy(), softmax.gradient(softmax.sums[0] + 0.5, *inputs.values(3, _TOKENS).float())]


def _divergence(kernel: Callable[..., Divergence], inputs: Inputs) -> list[Tensor]:
    shape = _TOKENS, min(inputs.model.vocab_size, _MOST_LOGITS)
    shapings = Shaping(0.5, 1.5 if inputs.model.logit_cap else None), Shaping(0.7, CAP)
    divergence = kernel(inputs.values(*shape), inputs.values(*shape), shapings, inputs.beta)
    terms = divergence.terms(divergence.log_sums + 0.5)
    return [*divergence.log_sums, *terms, divergence.gradient(terms[1], inputs.values(_TOKENS).float())]


def _few_delta_heads(inputs: Inputs) -> tuple[Delta, Sequences]:
    """The twin goes token by token, and the kernels are the same for any number of heads."""
    d = inputs.model.delta
    assert d is not None
    return dataclasses.replace(d, key_heads=2, value_heads=4), Sequences([2, 135, 19], inputs.device)


def _convolve(kernel: Any, inputs: Inputs) -> list[Tensor]:
    shape, sequences = _few_delta_heads(inputs)
    x, filters = inputs.leaf(len(sequences.places), sum(shape.widths)), inputs.leaf(sum(shape.widths), 1, shape.taps)
    return inputs.with_gradients(kernel(x, filters, sequences, shape).split(shape.widths, dim=1))


def _delta_rule(kernel: Any, inputs: Inputs) -> list[Tensor]:
    shape, sequences = _few_delta_heads(inputs)
    tokens = len(sequences.places)
    # A power of two rounds nothing, and this one keeps the keys short enough for the recurrence to be stable.
    qkv = inputs.leaf(tokens, sum(shape.widths)) * 2.0 ** -((shape.key_dim.bit_length() + 1) // 2)
    log_decays, writes = (inputs.leaf(tokens, shape.value_heads).float().sigmoid() for _ in range(2))
    log_decays = log_decays * -(4.0 ** -torch.arange(shape.value_heads, device=inputs.device))
    if not inputs.generates:
        out = kernel(qkv, log_decays, writes, sequences, shape, None)
        return [result.to(inputs.dtype) for result in inputs.with_gradients([out])]
    with torch.no_grad():
        states, steps = inputs.values(len(sequences), *shape.state).float(), Sequences([1, 1, 1], inputs.device)
        prompts = kernel(qkv, log_decays, writes, sequences, shape, states)
        return [prompts, kernel(qkv[:3], log_decays[:3], writes[:3], steps, shape, states), states.to(inputs.dtype)]


def _gated_norm(kernel: Any, inputs: Inputs) -> list[Tensor]:
    heads, _, width = _few_delta_heads(inputs)[0].state
    x, gate = inputs.leaf(_TOKENS, heads, width), inputs.leaf(_TOKENS, heads * width)
    return inputs.with_gradients([kernel(x, gate, inputs.leaf(width), 1e-5)])


def _adamw(kernel: Any, inputs: Inputs) -> list[Tensor]:
    master, mean, square = (inputs.values(4160).float().abs() for _ in range(3))
    weights = None if inputs.rounding == torch.float32 else master.to(inputs.dtype, copy=True)
    for number, skip in ((1, 0.0), (2, 1.0), (2, 0.0)):
        step = AdamStep(number, 0.5, 0.1, 0.9, 0.95, 0.1, master.new_full((), 2.0), master.new_full((), skip))
        kernel(master, inputs.values(4160).float(), mean, square, weights, step)
    return [master, mean, square, master if weights is None else weights]


def attention_trial(masks: Sequence[AttentionMask], kernel: AttentionKernel, inputs: Inputs) -> list[Tensor]:
    a, results = inputs.model, []
    for mask in masks:
        fused = inputs.leaf(len(mask.packing.spans), a.num_heads + 2 * a.num_kv_heads, a.head_dim)
        query, key, value = fused.split([a.num_heads, a.num_kv_heads, a.num_kv_heads], dim=1)
        if a.latent:
            query, key, value = query.contiguous(), key.contiguous(), inputs.leaf(len(fused), a.num_heads, a.value_dim)
        if a.sinks:
            mask = mask._replace(sinks=inputs.leaf(a.num_heads).float() + 2)
        if a.score_scale:
            # Scores stay near 1, where the tolerance holds. A power of two rounds nothing.
            query = query * 2.0 ** -round(math.log2(a.score_scale * a.head_dim**0.5))
        queries, keys = (slice(tokens.start, tokens.stop) for tokens in (mask.queries, mask.keys))
        results += inputs.with_gradients([kernel(query[queries], key[keys], value[keys], mask)])
    return results


def fp8_trial(kernel: fp8.Fp8, inputs: Inputs) -> list[Tensor]:
    results = []
    for n, k in ((256, 144), (131, 70)):
        x, x_turned = kernel.quantize(inputs.values(150, k), transpose=True)
        weight, weight_turned = kernel.quantize(inputs.values(n, k), transpose=True)
        gradient, gradient_turned = kernel.quantize(inputs.values(150, n), transpose=True, gradient=True)
        assert x_turned and weight_turned and gradient_turned
        results.append(kernel.multiply(x, weight, inputs.values(n), inputs.dtype, True))
        results.append(kernel.multiply(gradient, weight_turned, None, inputs.dtype, False))
        results.append(kernel.multiply(gradient_turned, x_turned, None, fp8.wide_type(inputs.dtype), False))
    # A card sums FP8 products more coarsely than float32 would.
    return [result.bfloat16() for result in results]


def _grouped(kernel: GroupedProducts, inputs: Inputs) -> list[Tensor]:
    results = []
    for sizes, n, k in _GROUPED_SHAPES:
        groups, rows, experts = inputs.groups(sizes), sum(sizes), len(sizes)
        x, weights, gradient = inputs.values(rows, k), inputs.values(experts, n, k), inputs.values(rows, n)
        total = x.new_full(weights.shape, torch.nan, dtype=torch.float32)
        for overwrite in (True, False):
            kernel.add_weight_gradient(total, gradient, x, groups, overwrite)
        results += [
            kernel.multiply(x, weights, groups),
            kernel.multiply(x, weights, groups, inputs.values(experts, n)),
            kernel.multiply(gradient, weights.mT, groups),
            kernel.sums(gradient, groups),
            total.to(x.dtype),
        ]
    return results


def grouped_fp8_trial(format: torch.dtype, kernel: GroupedFp8, inputs: Inputs) -> list[Tensor]:
    results = []
    for sizes, n, k in _GROUPED_SHAPES:
        groups, rows, experts = inputs.groups(sizes), sum(sizes), len(sizes)
        x, x_turned = kernel.quantize(inputs.values(rows, k), groups, fp8.E4M3, transpose=True)
        gradient, gradient_turned = kernel.quantize(inputs.values(rows, n), groups, format, transpose=True)
        weights, weights_turned = kernel.quantize_weights(inputs.values(experts, n, k))
        assert x_turned and gradient_turned
        total = torch.full((experts, n, k), torch.nan, device=inputs.device)
        for overwrite in (True, False):
            kernel.add_weight_gradient(total, gradient_turned, x_turned, groups, overwrite)
        results.append(kernel.multiply(x, weights, groups, inputs.values(experts, n), inputs.dtype, True))
        results += [kernel.multiply(gradient, weights_turned, groups, None, inputs.dtype, False), total]
    return [result.bfloat16() for result in results]


def _shuffling(kernel: Shuffling, inputs: Inputs) -> list[Tensor]:
    a = inputs.model
    assert a.experts is not None
    count = _TOKENS * a.experts.top_k
    # A quarter of the choices have no row.
    choices = inputs.integers(count, 2**31, torch.int64).argsort()[count // 4 :]
    rows = choices.new_full((count,), -1).scatter_(0, choices, torch.arange(len(choices), device=inputs.device))
    shuffle = Shuffle(choices, rows.view(_TOKENS, -1))
    permuted = kernel.permute(inputs.leaf(_TOKENS, a.hidden_size), shuffle)
    combined = kernel.combine(inputs.leaf(*permuted.shape), inputs.leaf(*shuffle.rows.shape).float(), shuffle)
    return inputs.with_gradients([permuted, combined])


def _dequantize(kernel: Any, inputs: Inputs) -> list[Tensor]:
    bits = inputs.model.lora.base_bits if inputs.model.lora else None
    matrices = inputs.values(_TOKENS, inputs.model.hidden_size), inputs.values(3, 5, 131)
    return [kernel(quantize(each, bits or 4), bits or 4, each.shape[-1], inputs.dtype) for each in matrices]


TRIALS: dict[str, Callable[[Any, Inputs], list[Tensor]]] = {
    "products": _products,
    "add_norm": _add_norm,
    "split_heads": _split_heads,
    "rotate_last": _rotate_last,
    "activate": _activate,
    "dropout": _dropout,
    "softmax": _softmax,
    "divergence": _divergence,
    "convolve": _convolve,
    "delta_rule": _delta_rule,
    "gated_norm": _gated_norm,
    "adamw": _adamw,
    "dequantize": _dequantize,
    "grouped": _grouped,
    "shuffling": _shuffling,
}
