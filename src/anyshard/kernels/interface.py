"""What each operation takes and returns. `reference.py` says what it computes."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.kernels import drawing, paging, quantized_base
from anyshard.kernels.divergence import PlainDivergence, Shaping
from anyshard.kernels.fp8 import Fp8, Quantized
from anyshard.kernels.logit_blocks import LogitBlocks
from anyshard.kernels.mask import AttentionMask
from anyshard.kernels.sequences import Sequences


class NormWeights(NamedTuple):
    gain: Tensor
    bias: Tensor | None
    """With one it is LayerNorm, and without it RMSNorm."""
    eps: float


class Rotation(NamedTuple):
    """Channel j of a head turns with channel j + rotary_dim / 2."""

    cos: Tensor
    """[tokens, 1, head_dim]; 1 where unrotated."""
    sin: Tensor
    """[tokens, 1, rotary_dim / 2]"""


class AdamStep(NamedTuple):
    number: int
    """1 for the first update."""
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    divisor: Tensor
    """A scalar that undoes the loss scale and clips."""
    skip: Tensor
    """A scalar: 1.0 to leave everything as it is."""


class Products(Protocol):
    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """a: [m, k], b: [n, k], bias: [n] -> a @ b.T + bias: [m, n]. Either matrix may be a transposed view.

        The result is no view, since autograd would refuse to have that changed in place.
        """

    def multiply_wide(self, a: Tensor, b: Tensor) -> Tensor:
        """As `multiply`, but the result stays in float32."""

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, overwrite: bool) -> None:
        """Add gradient.T @ x to out: [n, k], float32. gradient: [m, n], x: [m, k]."""


class Groups(NamedTuple):
    """How rows, sorted by expert, fall to the experts. A group may be empty, and so may all."""

    bounds: Tensor
    """[experts + 1], int32, on the rows' device: from 0 to the number of rows."""
    sizes: list[int] | None = None
    """The groups' rows, if the host knows them without waiting for the device."""

    def spans(self) -> list[slice]:
        bounds = self.bounds.tolist() if self.sizes is None else [0, *itertools.accumulate(self.sizes)]
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


class GroupedProducts(Protocol):
    def multiply(self, a: Tensor, b: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        """a: [m, k], b: [experts, n, k], bias: [experts, n] -> each group's a @ b[expert].T + bias[expert]: [m, n].

        b may be a transposed view. The result is no view.
        """

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, groups: Groups, overwrite: bool) -> None:
        """Add each group's gradient.T @ x to out: [experts, n, k], float32. Overwriting zeroes an empty group's."""

    def sums(self, x: Tensor, groups: Groups) -> Tensor:
        """x: [m, n] -> the sum of each group's rows: [experts, n], float32."""


class GroupedFp8(Protocol):
    """Grouped products in FP8. Each group and each expert's matrix has its own scale, wherever the expert lives.

    So a `Quantized` has scales: [experts] here. How its values lie is up to the implementation.
    """

    def quantize(
        self, x: Tensor, groups: Groups, format: torch.dtype, transpose: bool
    ) -> tuple[Quantized, Quantized | None]:
        """x: [m, k] -> a first factor for `multiply`, and if asked for, a factor for `add_weight_gradient`."""

    def quantize_weights(self, weights: Tensor) -> tuple[Quantized, Quantized]:
        """[experts, n, k] -> second factors for `multiply`: the matrices, and their transposes."""

    def multiply(
        self, a: Quantized, b: Quantized, groups: Groups, bias: Tensor | None, dtype: torch.dtype, coarse: bool
    ) -> Tensor:
        """dtype: the result's. coarse: whether coarser sums will do."""

    def add_weight_gradient(
        self, out: Tensor, gradient: Quantized, x: Quantized, groups: Groups, overwrite: bool
    ) -> None: ...


class Shuffle(NamedTuple):
    """Which row each of the tokens' choices has, once they are sorted by expert."""

    choices: Tensor
    """[rows], int64: each row's token times k, plus which of its k choices it is."""
    rows: Tensor
    """[tokens, k], int64: the reverse; -1 for a choice that has no row on this rank."""


class Shuffling(Protocol):
    """Both are differentiable, and add in the order of a token's choices, so that runs repeat."""

    def permute(self, x: Tensor, shuffle: Shuffle) -> Tensor:
        """[tokens, h] -> [rows, h]."""

    def combine(self, y: Tensor, weights: Tensor, shuffle: Shuffle) -> Tensor:
        """y: [rows, h], weights: [tokens, k], float32 -> each token's weighted sum: [tokens, h], of y's type."""


class Activate(Protocol):
    def __call__(
        self, x: Tensor, bias: Tensor | None, name: str, gated: bool, clamp: float | None = None, offset: float = 0.0
    ) -> Tensor:
        """-> [tokens, ffn]. May add the bias to x in place.

        A gated x is gate and up side by side. `clamp` bounds the gate from above and up both ways. Then `offset`
        is added to up.
        """


class GatedNorm(Protocol):
    def __call__(self, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        """x: [tokens, heads, d], gate: [tokens, heads * d], gain: [d] -> each head's RMSNorm times SiLU(gate)."""


class Softmax(Protocol):
    """A block of the vocabulary, for a chunk of n tokens."""

    sums: Tensor
    """[2, n], float32: the log of the sum of exponentials, and the label's logit (0 if in another block)."""

    def entropy(self) -> Tensor:
        """-> [n], float32: that of the softmax over this block alone. Call it before `gradient`."""

    def gradient(
        self, log_sums: Tensor, weights: Tensor, mass: Tensor | None = None, tilt: Tensor | None = None
    ) -> Tensor:
        """Return the logits' gradient for the sum of weights: [n] times cross-entropies. Call it once.

        log_sums: [n], over the whole vocabulary. With mass and tilt: [n], the gradient before the cap and the
        temperature is p x (mass + tilt x log p), less the weight at the label. That covers log-sums and entropies.
        """


class Divergence(Protocol):
    """A student's and a teacher's block of the vocabulary, for a chunk of n tokens. Call each method once, in order."""

    log_sums: Tensor
    """[2, n], float32: the student's and the teacher's log of the sum of exponentials."""

    def terms(self, log_sums: Tensor) -> Tensor:
        """log_sums: over the whole vocabulary -> [2, n], float32: the block's part of the divergence, and of a mean."""

    def gradient(self, means: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of the student's logits, for the sum of weights: [n] times divergences.

        means: [n], the second of the `terms`, summed over the whole vocabulary.
        """


QueryKeyValue = tuple[Tensor, Tensor, Tensor]
AttentionKernel = Callable[[Tensor, Tensor, Tensor, AttentionMask], Tensor]


class AttentionRoute(NamedTuple):
    name: str
    suits: Callable[[Tensor, Tensor, AttentionMask], bool]
    """Asked with the queries and the values."""
    attend: AttentionKernel


@dataclass(frozen=True)
class Kernels:
    products: Products
    add_norm: Callable[[Tensor, Tensor | None, NormWeights], tuple[Tensor, Tensor]]
    """x, branch: [tokens, h] -> their sum, and its norm."""
    split_heads: Callable[[Tensor, list[int], Rotation | None, NormWeights | None, NormWeights | None], QueryKeyValue]
    """The fused product: [tokens, all heads, d], the three counts of heads, the rotation, and the norms of queries and
    of keys -> queries, keys and values. May overwrite the product."""
    rotate_last: Callable[[Tensor, Rotation, bool], Tensor]
    """x: [tokens, heads, d], the rotation, and whether neighbours pair -> x with the last channels of each head turned,
    as latent attention has them. May overwrite x."""
    activate: Activate
    dropout: Callable[[Tensor, float, Tensor, int, int], Tensor]
    """x: [tokens, channels], the probability, token keys: [tokens], the site, and the number of x's first channel."""
    softmax: Callable[[Tensor, Tensor, int, float, float | None], Softmax]
    """Logits: [n, rows], labels: [n], the id of the first row, the temperature, and a soft cap that acts before it.
    May overwrite the logits."""
    logit_blocks: LogitBlocks
    adamw: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, AdamStep], None]
    """Flat master weights, their gradient, the two moments, and any 16-bit weights to write. May spoil the gradient."""
    attention_routes: tuple[AttentionRoute, ...]
    """In order of preference. The last suits everything."""
    grouped: GroupedProducts
    shuffling: Shuffling
    convolve: Callable[[Tensor, Tensor, Sequences, Delta], Tensor]
    """Queries, keys and values side by side: [tokens, channels], and filters: [channels, 1, taps] -> the same after a
    causal convolution and SiLU. Each key then gets the length 1, and each query 1 / sqrt(key_dim)."""
    delta_rule: Callable[[Tensor, Tensor, Tensor, Sequences, Delta, Tensor | None], Tensor]
    """That result, then the logs of the decays and the strengths of the writes, both [tokens, value heads] in float32
    -> [tokens, value heads, value_dim]. Generation also gives states: [sequences, *Delta.state], float32, to start
    from. They are advanced in place, and there is no gradient."""
    gated_norm: GatedNorm
    dequantize: Callable[[Tensor, int, int, torch.dtype], Tensor] = quantized_base.dequantize
    """The codes of a frozen matrix, their bits, and the width and type of the result; see `quantized_base.py`."""
    divergence: Callable[[Tensor, Tensor, tuple[Shaping, Shaping], float], Divergence] = PlainDivergence
    """A student's and a teacher's logits: [n, rows], which it may overwrite, their shapings, and `Target.beta`."""
    paged_attention: paging.PagedAttention = field(default=paging.paged_attention, kw_only=True)
    """See `paging.py`. Unless it is Triton's, a generator gathers just the blocks that its rows have."""
    draw: drawing.Draw = field(default=drawing.draw, kw_only=True)
    """Logits, keys, the temperature, top-k and top-p -> tokens and their log-probabilities; see `drawing.py`."""
    fp8: Fp8 | None = None
    grouped_fp8: GroupedFp8 | None = None
    """Given with `fp8`, whose settings it follows."""
    pack: Callable[[Tensor], Any] | None = None
    """Returns an opaque copy of a `b` for `products` or `grouped`, which they read faster for a few rows."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The implementation of each operation that the run uses."""
    attention_names: Mapping[str, str] = field(default_factory=dict)
    """The route of each kind of mask that the run can meet."""
    warnings: tuple[str, ...] = ()
    """One for each kernel that failed its check."""

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        """query: [tokens, heads, d], key and value: [tokens, kv heads, d] -> [tokens, heads, d].

        The values may have a d of their own, which the result then has.
        """
        route = next(route for route in self.attention_routes if route.suits(query, value, mask))
        return route.attend(query, key, value, mask)

    def describe(self) -> str:
        """Such as "cuBLAS for products; Triton for norms, loss; attention by cuDNN for whole rows"."""
        operations = _grouped({TITLES[operation]: name for operation, name in self.names.items()})
        attention = " and ".join(_grouped(self.attention_names))
        return "; ".join([*operations, f"attention by {attention}"] if attention else operations) or "none"


TITLES = {
    "products": "products",
    "add_norm": "norms",
    "split_heads": "rotation",
    "rotate_last": "rotation",
    "activate": "activations",
    "dropout": "dropout",
    "softmax": "loss",
    "divergence": "distillation",
    "convolve": "convolutions",
    "delta_rule": "the delta rule",
    "gated_norm": "gated norms",
    "adamw": "AdamW",
    "dequantize": "the quantised base",
    "paged_attention": "paged attention",
    "draw": "sampling",
    "grouped": "expert products",
    "shuffling": "permutation",
    "fp8": "FP8 products",
    "grouped_fp8": "FP8 expert products",
    "fp8_cast": "FP8 casts",
}
"""What people call each operation."""


def _grouped(names: Mapping[str, str]) -> list[str]:
    uses: dict[str, list[str]] = {}
    for use, name in names.items():
        uses.setdefault(name, []).append(use)
    return [f"{name} for {', '.join(own)}" for name, own in uses.items()]


def suits_everything(query: Tensor, value: Tensor, mask: AttentionMask) -> bool:
    return True
