"""The attention kernels of PyTorch's CUDA build, each with the masks that it suits."""

import importlib.util
from importlib.machinery import PathFinder

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshard.kernels.eager.attention import suits_flash
from anyshard.kernels.interface import AttentionRoute
from anyshard.kernels.mask import AttentionMask, evenly_shared

_LARGEST_CUDNN_HEAD = 128
_NEWER_FLASH = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}
"""By the card's major version: PyTorch's name for the kernel, and the module that brings it."""


def cudnn_route(row_length: int, or_flash: bool = True) -> AttentionRoute:
    """cuDNN builds a plan for each new shape, so it takes only rows that are one segment of the run's full length.

    or_flash: whether a shape that cuDNN turns down goes to the flash kernel.
    """
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION] if or_flash else [SDPBackend.CUDNN_ATTENTION]

    def suits(query: Tensor, mask: AttentionMask) -> bool:
        runs = mask.packing.segments
        whole_rows = len(runs) == 1 and runs[0].length == row_length and not mask.strip
        small = query.shape[-1] <= _LARGEST_CUDNN_HEAD
        return whole_rows and small and mask.is_banded and not mask.is_windowed and suits_flash(query)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        key, value = evenly_shared(key, mask.kv_of_head), evenly_shared(value, mask.kv_of_head)
        q, k, v = (x.unflatten(0, (-1, row_length)).transpose(1, 2) for x in (query, key, value))
        with sdpa_kernel(backends, set_priority=True):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=mask.causal, enable_gqa=q.shape[1] != k.shape[1])
        return mixed.transpose(1, 2).flatten(0, 1)

    return AttentionRoute("cuDNN", suits, attend)


def flash_route() -> AttentionRoute:
    """The variable-length kernel. PyTorch builds it without ALiBi, and its dropout would depend on the layout."""

    def suits(query: Tensor, mask: AttentionMask) -> bool:
        return mask.is_banded and (mask.causal or not mask.is_windowed) and suits_flash(query)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        key, value = evenly_shared(key, mask.kv_of_head), evenly_shared(value, mask.kv_of_head)
        query_bounds = key_bounds = mask.packing.bounds
        if strip := mask.strip:
            # With more keys than queries, the kernel puts a segment's last query at its last key, as a strip needs.
            bounds = mask.packing.bounds[strip.segments.start : strip.segments.stop + 1]
            query_bounds, key_bounds = (bounds.clamp(r.start, r.stop) - r.start for r in (strip.queries, strip.keys))
        longest = min(mask.packing.longest, len(query)), min(mask.packing.longest, len(key))
        window = {}
        if mask.window and mask.is_windowed:
            window = {"window_size_left": mask.window - 1, "window_size_right": 0}
        # `varlen_attn` ends in this operator, but before torch 2.13 it refuses shared key-value heads.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, query_bounds, key_bounds, *longest, 0.0, mask.causal, False, **window
        )[0]

    return AttentionRoute("flash", suits, attend)


def newer_flash(major: int) -> str | None:
    """Return the name to give `activate_flash_attention_impl`, if the card's own FlashAttention is installed."""
    name, module = _NEWER_FLASH.get(major, (None, ""))
    # Asking for a submodule would import its package, which raises if that was built for another PyTorch.
    package, _, submodule = module.partition(".")
    spec = importlib.util.find_spec(package) if name else None
    if spec and submodule:
        spec = PathFinder.find_spec(submodule, spec.submodule_search_locations or [])
    return name if spec else None
