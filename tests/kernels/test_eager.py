"""The CPU's products, the chunked loss and the dropout hash, each against the plain formula in float64."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anyshard.comm.group import Group
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import collate
from anyshard.data.sample import Row, Sample
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.kernels.eager import products
from anyshard.kernels.eager.pointwise import dropout
from anyshard.kernels.hashing import site_key
from anyshard.kernels.logit_blocks import LogitBlocks
from anyshard.layout.boxes import Box
from anyshard.layout.specs import Dim, Slot, TensorSpec
from anyshard.model.vocabulary import VocabParallelHead
from anyshard.state.param import Param
from tests.support.kernels import LLAMA

multiply, add_weight_gradient = products.CpuProducts().multiply, products.CpuProducts().add_weight_gradient


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def close(got, expected, tolerance=2e-5):
    assert (got.double() - expected).abs().max() <= tolerance * expected.abs().max()


@given(st.integers(1, 400), st.integers(1, 400), st.integers(1, 400))
def test_products_keep_float32_precision_on_every_route(m, k, n):
    x, weight, gradient, out = normal(m, k), normal(n, k, seed=1), normal(m, n, seed=2), torch.full((n, k), torch.nan)
    close(multiply(x, weight), x.double() @ weight.double().T, 1e-4 if m * n < 9 else 5e-6)
    add_weight_gradient(out, gradient, x, overwrite=True)
    add_weight_gradient(out, gradient, x, overwrite=False)
    close(out, 2 * gradient.double().T @ x.double(), 1e-4 if k * n < 9 else 5e-6)
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@pytest.mark.parametrize("lacking", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_are_rounded_once_with_or_without_the_processors_help(monkeypatch, dtype, lacking):
    monkeypatch.setattr(products, "cpu_lacks", lambda asked: lacking and asked == dtype)
    x, weight, bias, gradient = (normal(*shape).to(dtype) for shape in ((33, 70), (41, 70), (41,), (33, 41)))
    product, out, rounding = multiply(x, weight, bias), torch.full((41, 70), torch.nan), torch.finfo(dtype).eps
    assert product.dtype == dtype
    close(product, x.double() @ weight.double().T + bias.double(), rounding)
    add_weight_gradient(out, gradient, x, overwrite=True)
    close(out, gradient.double().T @ x.double(), 5e-6 if lacking else rounding)


@given(st.integers(0, 5000), st.integers(1, 5000), st.integers(1, 10**6), st.integers(1, 300), st.sampled_from([1, 16]))
def test_logit_blocks_cover_everything_once_within_their_limits(tokens, rows, most_bytes, sixteens, alignment):
    blocks = LogitBlocks(most_bytes, most_rows=16 * sixteens, alignment=alignment)
    chunks = [range(tokens)[chunk] for chunk in blocks.chunks(tokens, rows, 2)]
    assert [token for chunk in chunks for token in chunk] == list(range(tokens))
    assert all(len(chunk) == 1 or 0 < 2 * rows * len(chunk) <= most_bytes for chunk in chunks)
    parts = [range(rows)[part] for part in blocks.blocks(rows)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert all(0 < len(part) <= 16 * sixteens and (len(part) % alignment == 0 or len(part) < 16) for part in parts)


@pytest.mark.parametrize("kernels", ["auto", "reference", "triton"])
@pytest.mark.parametrize("fused", [True, False])
def test_the_chunked_loss_is_cross_entropy(fused, kernels):
    tokens, rows, temperature = 1100, 4500, 1.0 if fused else 0.7
    hidden, labels, weights = normal(tokens, 8).requires_grad_(), torch.arange(tokens) * 37 % rows, normal(tokens)
    shards = []
    for values in (normal(rows, 8), normal(rows)):
        slot = Slot(
            TensorSpec("w", tuple(map(Dim, values.shape)), "embedding"), Box.whole(values.shape), range(values.numel())
        )
        shards.append(Param(torch.nn.Parameter(values), (slot,), buffer=torch.full_like(values, torch.nan)))
    chosen = choose_kernels(Demands(LLAMA, torch.float32, 8), torch.device("cpu"), ParallelConfig(kernels=kernels))
    vocabulary = VocabParallelHead(*shards, Group(), chosen)
    if fused:
        got = vocabulary.cross_entropy(hidden, labels, weights, loss_scale=4.0)
    else:
        got = -(vocabulary.log_probs(hidden, labels, temperature) * weights).sum()
    (4 * got).backward()

    inputs = [hidden, *(shard.parameter for shard in shards)]
    logits = F.linear(*(x.double() for x in inputs)) / temperature
    expected = (F.cross_entropy(logits, labels, reduction="none") * weights).sum()
    close(got, expected)
    for ours, theirs in zip([hidden.grad, *(s.gradient for s in shards)], torch.autograd.grad(4 * expected, inputs)):
        close(ours, theirs.double())
    assert torch.equal(vocabulary.most_likely(hidden), logits.argmax(dim=1))


def keys_of(numbers, seed=1, step=0, length=500):
    row = Row(*[np.ones(length, dtype=int)] * 6)
    return collate([Sample((row,))] * len(numbers), numbers, seed, step).dropout_keys


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_masks_look_like_independent_coins(probability):
    ones = torch.ones(500, 500)
    variants = [([0], 1, 0, "a"), ([1], 1, 0, "a"), ([0], 2, 0, "a"), ([0], 1, 1, "a"), ([0], 1, 0, "b")]
    masks = [dropout(ones, probability, keys_of(n, seed, step), site_key(site), 0) for n, seed, step, site in variants]
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    centred = [((mask == 0).float() - probability) / (probability * (1 - probability)) ** 0.5 for mask in masks]
    # Each mean below has a standard deviation of 1 / 500 for true coins.
    assert all(abs(mask.mean()) < 0.008 for mask in centred)
    assert all(abs((a * b).mean()) < 0.008 for a, b in itertools.combinations(centred, 2))
    for mask in (centred[0], centred[0].T):
        between_rows = (mask @ mask.T / 500).fill_diagonal_(0)
        assert between_rows.std() == pytest.approx(500**-0.5, rel=0.1)
        assert between_rows.abs().max() < 0.4
