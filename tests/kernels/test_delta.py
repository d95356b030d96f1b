"""The kernels of a gated-delta layer against their twins, which go token by token."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.architecture import pattern_of
from anyshard.config.layers import Delta
from anyshard.kernels import reference_delta as reference
from anyshard.kernels.checks import Checker
from anyshard.kernels.demands import Demands
from anyshard.kernels.eager import convolution, delta
from anyshard.kernels.sequences import CHUNK, Sequences
from anyshard.kernels.triton import convolution as triton_convolution
from anyshard.kernels.triton import delta as triton_delta
from tests.support.kernels import LLAMA, assert_close, assert_twins, normal

ODD, REAL = Delta(1, 2, 6, 10, 3), Delta(1, 2, 128, 128)
SLOW = pytest.mark.slow
RULES = pytest.mark.parametrize("kernels", [delta, triton_delta], ids=["eager", "triton"])
AROUND = pytest.mark.parametrize("kernels", [convolution, triton_convolution], ids=["eager", "triton"])
CASES = pytest.mark.parametrize(
    ("shape", "lengths", "dtype"),
    [
        (ODD, [1, 130, 2], torch.float32),
        pytest.param(Delta(2, 2, 16, 8, 1), [64, 65, 3], torch.float32, marks=SLOW),
        pytest.param(Delta(2, 6, 40, 72, 5), [3, 3], torch.float32, marks=SLOW),
        *(pytest.param(REAL, [70, 200], dtype, marks=SLOW) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
    ],
)


def rule_inputs(qkv, decays, writes, shape):
    """Give keys their length, and the heads memories from a few tokens to hundreds."""
    query, key, value = reference.heads_of(qkv.float(), shape)
    # Keys that point much the same way make the triangular system hardest.
    key = torch.nn.functional.normalize(key + 1, dim=-1)
    rates = 0.02 ** torch.linspace(0, 1, shape.value_heads, device=qkv.device)
    joined = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1).to(qkv.dtype)
    return joined, -rates * decays.float().sigmoid(), writes.float().sigmoid()


@RULES
@CASES
def test_the_chunked_rule_and_its_gradients(kernels, shape, lengths, dtype, device):
    sequences, tokens = Sequences(lengths, device), sum(lengths)

    def with_rule(rule):
        return lambda *leaves: rule(*rule_inputs(*leaves, shape), sequences, shape)

    shapes = [(tokens, sum(shape.widths)), *[(tokens, shape.value_heads)] * 2]
    assert_twins(with_rule(kernels.delta_rule), with_rule(reference.delta_rule), shapes, dtype, device)


@RULES
def test_states_carry_a_sequence_on_by_runs_and_by_single_tokens(kernels, device):
    inputs = rule_inputs(*(normal(150, n, seed=seed).to(device) for seed, n in enumerate((32, 2, 2))), ODD)
    expected, states = reference.delta_rule(*inputs, Sequences([75, 75], device), ODD), torch.zeros(2, *ODD.state)
    states, done = states.to(device), [0, 75]
    for lengths in ([4, 70], [1, 1], [70, 4]):
        tokens = [start + place for start, length in zip(done, lengths) for place in range(length)]
        got = kernels.delta_rule(*(x[tokens] for x in inputs), Sequences(lengths, device), ODD, states)
        assert_close(got, expected[tokens], 1e-5)
        done = [start + length for start, length in zip(done, lengths)]


@RULES
def test_a_decay_that_forgets_everything_stays_finite(kernels, device):
    qkv, log_decays, writes = rule_inputs(*(normal(70, n).to(device) for n in (32, 2, 2)), ODD)
    leaves, results = [x.requires_grad_() for x in (qkv, log_decays * 0 - 200, writes)], []
    for rule in (kernels.delta_rule, reference.delta_rule):
        out = rule(*leaves, Sequences([70], device), ODD)
        results.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    for got, expected in zip(*results):
        assert_close(got, expected, 1e-5)


@AROUND
@CASES
def test_the_convolution_and_the_gated_norm(kernels, shape, lengths, dtype, device):
    sequences, tokens, channels = Sequences(lengths, device), sum(lengths), sum(shape.widths)

    def with_operations(own):
        def both(product, filters, x, gain):
            qkv, gate = product.split([channels, shape.widths[2]], dim=1)
            return *own.convolve(qkv, filters, sequences, shape).split(shape.widths, 1), own.gated_norm(
                x, gate, gain, 0.1
            )

        return both

    heads = (tokens, shape.value_heads, shape.value_dim)
    shapes = [(tokens, channels + shape.widths[2]), (channels, 1, shape.taps), heads, (shape.value_dim,)]
    assert_twins(with_operations(kernels), with_operations(reference), shapes, dtype, device)


def test_the_twins_are_those_of_transformers_on_each_sequence_alone():
    from transformers.models.qwen3_next import modeling_qwen3_next as theirs

    shape, lengths = Delta(2, 4, 6, 10), [2, 70]
    x, filters, sequences = normal(72, 64), normal(64, 1, 4), Sequences(lengths, torch.device("cpu"))
    log_decays, writes = -0.1 * normal(72, 4).abs(), normal(72, 4, seed=1).sigmoid()
    got = reference.delta_rule(reference.convolve(x, filters, sequences, shape), log_decays, writes, sequences, shape)
    for own, *inputs, mixed in zip(*(each[None].split(lengths, 1) for each in (x, log_decays, writes, got))):
        heads = reference.heads_of(theirs.causal_conv1d_fn(own.mT, filters[:, 0], activation="silu").mT, shape)
        expected, _ = theirs.torch_recurrent_gated_delta_rule(*heads, *inputs, use_qk_l2norm_in_kernel=True)
        assert_close(mixed, expected, 1e-5)


@given(st.lists(st.integers(1, 3 * CHUNK), min_size=1, max_size=6))
def test_chunks_and_rounds_cover_each_sequence_in_order(lengths):
    sequences = Sequences(lengths, torch.device("cpu"))
    expected = [own.tolist() for own in torch.arange(sum(lengths)).split(lengths)]
    chunks, bounds = sequences.chunks.tolist(), sequences.chunk_bounds.tolist()
    by_chunk = [list(range(start, min(start + CHUNK, stop))) for start, stop in chunks]
    assert [[token for own in by_chunk[a:b] for token in own] for a, b in itertools.pairwise(bounds)] == expected
    by_round = [[] for _ in lengths]
    for tokens, real in sequences.rounds:
        for number, own, kept in zip(sequences.longest_first.tolist(), tokens, real):
            by_round[number] += own[kept].tolist()
    assert by_round == expected
    assert sequences.places.tolist() == [place for length in lengths for place in range(length)]


def checker(shape, dtype, row_length, device):
    model = dataclasses.replace(LLAMA, delta=shape, block_pattern=pattern_of(["delta"], ["mlp"]))
    return Checker(Demands(model, dtype, row_length), device)


@pytest.mark.parametrize("row_length", [64, None], ids=["training", "generation"])
def test_the_start_up_check_notices_a_state_that_crosses_a_bound_or_is_not_kept(row_length):
    def one_sequence(qkv, log_decays, writes, sequences, shape, states):
        if states is None:
            return delta.delta_rule(qkv, log_decays, writes, Sequences([len(qkv)], qkv.device), shape)
        return delta.delta_rule(qkv, log_decays, writes, sequences, shape, states.clone())

    check = checker(ODD, torch.bfloat16, row_length, torch.device("cpu"))
    assert check.operation("delta_rule", delta.delta_rule) is None
    assert "differs" in check.operation("delta_rule", one_sequence)


@SLOW
@pytest.mark.parametrize("row_length", [64, None], ids=["training", "generation"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_triton_kernels_pass_that_check_at_real_widths(dtype, row_length, device):
    check = checker(REAL, dtype, row_length, device)
    for name, module in (
        ("convolve", triton_convolution),
        ("gated_norm", triton_convolution),
        ("delta_rule", triton_delta),
    ):
        assert check.operation(name, getattr(module, name)) is None
