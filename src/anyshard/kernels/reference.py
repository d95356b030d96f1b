"""The plain PyTorch twin of every operation: its definition, its test oracle, and `--kernels reference`."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anyshard.kernels import reference_delta
from anyshard.kernels.hashing import element_hashes, keep_threshold, mix
from anyshard.kernels.interface import (
    AdamStep,
    AttentionRoute,
    Kernels,
    NormWeights,
    QueryKeyValue,
    Rotation,
    suits_everything,
)
from anyshard.kernels.logit_blocks import COPIED
from anyshard.kernels.mask import AttentionMask, evenly_shared
from anyshard.kernels.reference_experts import LoopedProducts, Shuffling
from anyshard.kernels.sinks import softmax_with_sinks
from anyshard.kernels.soft_cap import soft_capped

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "identity": lambda x: x,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_QUERIES_AT_ONCE = 256


class Products:
    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(a, b, bias)

    def multiply_wide(self, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(a.float(), b.float())

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, overwrite: bool) -> None:
        (out.copy_ if overwrite else out.add_)(gradient.T @ x)


def norm(x: Tensor, weights: NormWeights) -> Tensor:
    gain, bias, eps = weights
    return F.rms_norm(x, gain.shape, gain, eps) if bias is None else F.layer_norm(x, gain.shape, gain, bias, eps)


def add_norm(x: Tensor, branch: Tensor | None, weights: NormWeights) -> tuple[Tensor, Tensor]:
    total = x if branch is None else x + branch
    return total, norm(total, weights)


def split_heads(
    fused: Tensor,
    counts: list[int],
    rotation: Rotation | None,
    query_norm: NormWeights | None,
    key_norm: NormWeights | None,
) -> QueryKeyValue:
    def prepared(x: Tensor, weights: NormWeights | None) -> Tensor:
        x = x if weights is None else norm(x, weights)
        if rotation is None:
            return x
        cos, sin = rotation
        half = sin.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return x * cos + torch.cat([-second * sin, first * sin, torch.zeros_like(rest)], dim=-1)

    query, key, value = fused.split(counts, dim=1)
    return prepared(query, query_norm), prepared(key, key_norm), value


def rotate_last(x: Tensor, rotation: Rotation, interleaved: bool) -> Tensor:
    half = rotation.sin.shape[-1]
    (cos, sin), pair = (rotation.cos[..., :half], rotation.sin), -1 if interleaved else -2
    rest, turning = x.split([x.shape[-1] - 2 * half, 2 * half], dim=-1)
    first, second = turning.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(pair)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=pair)
    return torch.cat([rest, turned.flatten(-2)], dim=-1)


def activate(
    x: Tensor, bias: Tensor | None, name: str, gated: bool, clamp: float | None = None, offset: float = 0.0
) -> Tensor:
    x = x if bias is None else x + bias
    if not gated:
        return ACTIVATIONS[name](x)
    gate, up = x.chunk(2, dim=1)
    if clamp:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    return ACTIVATIONS[name](gate) * (up + offset if offset else up)


def dropout(x: Tensor, probability: float, token_keys: Tensor, site: int, first_channel: int) -> Tensor:
    channels = first_channel + torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    kept = element_hashes(mix(token_keys ^ site)[:, None], channels) >= keep_threshold(probability)
    return x * kept * (1 / (1 - probability))


class Softmax:
    def __init__(
        self, logits: Tensor, labels: Tensor, first_id: int, temperature: float, cap: float | None = None
    ) -> None:
        self._dtype, self._temperature = logits.dtype, temperature
        logits, self._slope = logits.float(), None
        if cap:
            squashed = torch.tanh(logits / cap)
            logits, self._slope = cap * squashed, 1 - squashed.square()
        self._logits = logits / temperature
        self._is_label = labels[:, None] == first_id + torch.arange(logits.shape[1], device=logits.device)
        self.sums = torch.stack([self._logits.logsumexp(dim=1), self._logits.where(self._is_label, 0).sum(dim=1)])

    def entropy(self) -> Tensor:
        log_probs = self._logits.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1)

    def gradient(
        self, log_sums: Tensor, weights: Tensor, mass: Tensor | None = None, tilt: Tensor | None = None
    ) -> Tensor:
        log_probs, slope = self._logits - log_sums[:, None], 1 if self._slope is None else self._slope
        probs = log_probs.exp()
        gradient = (probs - self._is_label.float()) * slope * (weights[:, None] / self._temperature)
        if mass is not None:
            gradient += probs * slope * ((mass - weights)[:, None] / self._temperature)
        if tilt is not None:
            gradient += probs * log_probs * slope * (tilt[:, None] / self._temperature)
        return gradient.to(self._dtype)


def adamw(
    master: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, weights: Tensor | None, step: AdamStep
) -> None:
    gradient = gradient / step.divisor
    new_mean = step.beta1 * mean + (1 - step.beta1) * gradient
    new_square = step.beta2 * square + (1 - step.beta2) * gradient.square()
    root = new_square.sqrt() / math.sqrt(1 - step.beta2**step.number) + step.eps
    direction = new_mean / (1 - step.beta1**step.number) / root
    new_master = master * (1 - step.lr * step.weight_decay) - step.lr * direction
    for old, new in ((mean, new_mean), (square, new_square), (master, new_master)):
        old.copy_(old.where(step.skip != 0, new))
    if weights is not None:
        weights.copy_(master)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    """Goes a block of queries at a time, and computes each again in the backward pass, so that no scores are kept."""
    key, value = (evenly_shared(x, mask.kv_of_head) for x in (key, value))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    given, reach, mixed = mask.keys, mask.packing.longest, []
    if len(query) <= _QUERIES_AT_ONCE:
        return _attend(
            query, key, value, mask, slice(mask.queries.start, mask.queries.stop), slice(given.start, given.stop)
        )
    for start, block in zip(mask.queries[::_QUERIES_AT_ONCE], query.split(_QUERIES_AT_ONCE)):
        queries = slice(start, start + len(block))
        keys = slice(max(start - reach, given.start), min(queries.stop + reach, given.stop))
        near = slice(keys.start - given.start, keys.stop - given.start)
        inputs = block, key[near], value[near], mask, queries, keys
        mixed.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(mixed)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, queries: slice, keys: slice) -> Tensor:
    places = torch.arange(len(mask.packing.spans), dtype=torch.int32, device=query.device)
    i, j, tree = places[queries, None], places[keys], mask.packing.tree
    start, prefix_stop, stop = mask.packing.spans[queries].split(1, dim=1)
    back = tree.depths[queries, None] - tree.depths[keys] if tree else i - j
    seen = (start <= j) & (j < stop)
    if mask.causal:
        seen &= (j <= i) | (j < prefix_stop)
    if mask.window:
        seen &= back < mask.window
    if tree:
        seen &= i < tree.seen_until[keys]
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float())
    scores = scores * mask.scale if mask.scale else scores / math.sqrt(query.shape[-1])
    if mask.cap:
        scores = soft_capped(scores, mask.cap)
    if mask.slopes is not None:
        scores = scores - mask.slopes[:, None, None] * back
    scores = scores.masked_fill(~seen, -torch.inf)
    weights = scores.softmax(dim=-1) if mask.sinks is None else softmax_with_sinks(scores, mask.sinks[:, None])[0]
    if mask.dropout:
        hashes = element_hashes(mask.dropout.row_keys()[queries].T[..., None], j - start)
        weights = weights * (hashes >= keep_threshold(mask.dropout.probability)) / (1 - mask.dropout.probability)
    return torch.einsum("hqk,khd->qhd", weights, value.float()).to(query.dtype).contiguous()


REFERENCE = Kernels(
    products=Products(),
    add_norm=add_norm,
    split_heads=split_heads,
    rotate_last=rotate_last,
    activate=activate,
    dropout=dropout,
    softmax=Softmax,
    logit_blocks=COPIED,
    adamw=adamw,
    attention_routes=(AttentionRoute("reference", suits_everything, attention),),
    grouped=LoopedProducts(Products()),
    shuffling=Shuffling(),
    convolve=reference_delta.convolve,
    delta_rule=reference_delta.delta_rule,
    gated_norm=reference_delta.gated_norm,
)
