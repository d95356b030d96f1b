"""Attention a run of equal segments at a time, through `scaled_dot_product_attention` or in blocks."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshard.kernels.eager.blockwise_attention import RunMask, blockwise_attention
from anyshard.kernels.eager.products import prefers_onednn
from anyshard.kernels.interface import QueryKeyValue
from anyshard.kernels.mask import AttentionMask, evenly_shared
from anyshard.kernels.sinks import FusedKernel, with_sinks

# PyTorch's CPU kernel multiplies through MKL. Where oneDNN is faster, its products win once they are this large.
_BLOCKWISE_FROM_TOKENS_PER_THREAD = 256
# cuDNN is left out: it builds a plan for each new length, which takes longer than a step.
_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    runs = RunMask.split(mask)
    if len(runs) == 1:
        return _attend(runs[0], query, key, value)
    queries, sizes = query.split([r.number * len(r.queries) for r in runs]), [r.number * len(r.keys) for r in runs]
    return torch.cat([_attend(*each) for each in zip(runs, queries, key.split(sizes), value.split(sizes))])


def _attend(run: RunMask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    large = len(query) >= _BLOCKWISE_FROM_TOKENS_PER_THREAD * torch.get_num_threads()
    query, key, value = (x.unflatten(0, (run.number, -1)) for x in (query, key, value))
    # PyTorch's causal mask takes the first query to be at the first key.
    shifted = run.is_causal and run.queries.start > 0
    sinks, scale = run.mask.sinks, run.mask.scale
    fits_cpu_kernel = query.is_cpu and query.shape[-1] == value.shape[-1]
    changes_weights = run.mask.dropout or run.mask.cap or (sinks is not None and not fits_cpu_kernel)
    if run.needs_bias or changes_weights or shifted or (large and query.is_cpu and prefers_onednn()):
        return blockwise_attention(query, key, value, run).flatten(0, 1)
    key, value = (evenly_shared(x, run.mask.kv_of_head) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if sinks is None:
        return dense_attention(query, key, value, None, run.is_causal, scale).transpose(1, 2).flatten(0, 1)
    options = {"dropout_p": 0.0, "is_causal": run.is_causal, "scale": scale}
    forward = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, **options)
    backward = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward, **options)
    return with_sinks(FusedKernel(forward, backward), query, key, value, sinks).transpose(1, 2).flatten(0, 1)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float | None = None
) -> Tensor:
    """query: [rows, heads, queries, d], key and value: [rows, kv heads, keys, d] -> like query. For any lengths."""
    if (width := value.shape[-1]) != query.shape[-1]:
        scale = scale or query.shape[-1] ** -0.5
        return dense_attention(*equally_wide(query, key, value), bias, causal, scale)[..., :width]
    group = query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu and not (bias is None and suits_flash(query)):
        # On a GPU only the flash kernel shares heads; they would fall to the one that keeps all scores in memory.
        key, value, group = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1), 1
    with nullcontext() if query.is_cpu else sdpa_kernel(_FOR_ANY_LENGTH):
        return F.scaled_dot_product_attention(
            query, key, value, bias, is_causal=causal, scale=scale, enable_gqa=group > 1
        )


def equally_wide(query: Tensor, key: Tensor, value: Tensor) -> QueryKeyValue:
    """Fill the narrower heads up with zeros, for the kernels that know only one width."""
    width = max(query.shape[-1], value.shape[-1])
    query, key, value = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (query, key, value))
    return query, key, value


def suits_flash(query: Tensor) -> bool:
    too_old = query.is_cuda and torch.cuda.get_device_capability(query.device)[0] < 8
    return not (too_old or query.dtype == torch.float32 or query.shape[-1] % 8 or query.shape[-1] > 256)
