"""The attention kernels of PyTorch's CUDA build, each with the masks that it suits."""

import importlib.util
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshard.kernels.eager.attention import equally_wide, suits_flash
from anyshard.kernels.interface import AttentionRoute
from anyshard.kernels.mask import AttentionMask, evenly_shared
from anyshard.kernels.sinks import FusedKernel, with_sinks

_LARGEST_CUDNN_HEAD = 128
_WIDER_CUDNN_HEADS = {9: ((192, 128), (192, 192), (256, 256)), 10: ((192, 128),)}
"""By the card's major version: the channels of keys and of values."""
_NEWER_FLASH = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}
"""By the card's major version: PyTorch's name for the kernel, and the module that brings it."""


def cudnn_route(row_length: int, major: int, or_flash: bool = True) -> AttentionRoute:
    """cuDNN builds a plan for each new shape, so it takes only rows that are one segment of the run's full length.

    major: the card's compute capability. or_flash: whether a shape that cuDNN turns down goes to another fused kernel.
    """
    backends = [SDPBackend.CUDNN_ATTENTION]
    if or_flash:
        backends += [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    def suits(query: Tensor, value: Tensor, mask: AttentionMask) -> bool:
        runs, widths = mask.packing.segments, (query.shape[-1], value.shape[-1])
        whole_rows = len(runs) == 1 and runs[0].length == row_length and not mask.strip
        known = max(widths) <= _LARGEST_CUDNN_HEAD or widths in _WIDER_CUDNN_HEADS.get(major, ())
        plain = mask.is_banded and not mask.is_windowed
        return whole_rows and known and plain and suits_flash(query) and suits_flash(value)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        key, value = evenly_shared(key, mask.kv_of_head), evenly_shared(value, mask.kv_of_head)
        q, k, v = (x.unflatten(0, (-1, row_length)).transpose(1, 2) for x in (query, key, value))
        if mask.sinks is not None:
            return with_sinks(_cudnn_kernel(mask.causal, mask.scale), q, k, v, mask.sinks).transpose(1, 2).flatten(0, 1)
        with sdpa_kernel(backends, set_priority=True):
            shared = q.shape[1] != k.shape[1]
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=mask.causal, scale=mask.scale, enable_gqa=shared)
        return mixed.transpose(1, 2).flatten(0, 1)

    return AttentionRoute("cuDNN", suits, attend)


def _cudnn_kernel(causal: bool, scale: float | None) -> FusedKernel:
    def forward(query: Tensor, key: Tensor, value: Tensor) -> Sequence[Any]:
        out, log_sums, *lengths, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            query, key, value, None, True, 0.0, causal, scale=scale
        )
        return out, log_sums, seed, offset, None, *lengths

    def backward(*arguments: Any) -> Sequence[Tensor]:
        return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(*arguments, 0.0, causal, scale=scale)

    return FusedKernel(forward, backward)


def flash_route() -> AttentionRoute:
    """The variable-length kernel. PyTorch's has no ALiBi and no cap, and its dropout would depend on the layout."""

    def suits(query: Tensor, value: Tensor, mask: AttentionMask) -> bool:
        return mask.is_banded and (mask.causal or not mask.is_windowed) and suits_flash(query) and suits_flash(value)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        if (width := value.shape[-1]) != query.shape[-1]:
            mask = mask._replace(scale=mask.scale or query.shape[-1] ** -0.5)
            return attend(*equally_wide(query, key, value), mask)[..., :width]
        key, value = evenly_shared(key, mask.kv_of_head), evenly_shared(value, mask.kv_of_head)
        query_bounds = key_bounds = mask.packing.bounds
        if strip := mask.strip:
            # With more keys than queries, the kernel puts a segment's last query at its last key, as a strip needs.
            bounds = mask.packing.bounds[strip.segments.start : strip.segments.stop + 1]
            query_bounds, key_bounds = (bounds.clamp(r.start, r.stop) - r.start for r in (strip.queries, strip.keys))
        longest = min(mask.packing.longest, len(query)), min(mask.packing.longest, len(key))
        arguments, options = (query_bounds, key_bounds, *longest, 0.0, mask.causal), {"scale": mask.scale}
        if mask.window and mask.is_windowed:
            options |= {"window_size_left": mask.window - 1, "window_size_right": 0}
        if mask.sinks is not None:
            q, k, v = _swapped(query, key, value)
            return with_sinks(_flash_kernel(arguments, options), q, k, v, mask.sinks).transpose(0, 1)
        # `varlen_attn` ends in this operator, but before torch 2.13 it refuses shared key-value heads.
        return torch.ops.aten._flash_attention_forward(query, key, value, *arguments, False, **options)[0]

    return AttentionRoute("flash", suits, attend)


def _flash_kernel(arguments: Sequence[Any], options: Mapping[str, Any]) -> FusedKernel:
    def forward(*inputs: Tensor) -> Sequence[Any]:
        out, log_sums, *state, _ = torch.ops.aten._flash_attention_forward(
            *_swapped(*inputs), *arguments, False, **options
        )
        return out.transpose(0, 1), log_sums, *state

    def backward(*given: Tensor) -> Sequence[Tensor]:
        *by_token, log_sums, random_state, unused = given
        gradients = torch.ops.aten._flash_attention_backward(
            *_swapped(*by_token), log_sums, *arguments, random_state, unused, **options
        )
        return _swapped(*gradients)

    return FusedKernel(forward, backward)


def _swapped(*tensors: Tensor) -> list[Tensor]:
    """Between [tokens, heads, d] and [heads, tokens, d]."""
    return [x.transpose(0, 1) for x in tensors]


def newer_flash(major: int) -> str | None:
    """Return the name to give `activate_flash_attention_impl`, if the card's own FlashAttention is installed."""
    name, module = _NEWER_FLASH.get(major, (None, ""))
    # Asking for a submodule would import its package, which raises if that was built for another PyTorch.
    package, _, submodule = module.partition(".")
    spec = importlib.util.find_spec(package) if name else None
    if spec and submodule:
        spec = PathFinder.find_spec(submodule, spec.submodule_search_locations or [])
    return name if spec else None
