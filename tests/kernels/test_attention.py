"""Every attention route against the twin, and the twin against a mask that is written out pair by pair."""

import itertools
import random
from functools import partial

import pytest
import torch

from anyshard.data.microbatch import Segments
from anyshard.kernels import reference
from anyshard.kernels.checks import packing_of
from anyshard.kernels.choice import card_capability
from anyshard.kernels.cuda.attention import cudnn_route, flash_route
from anyshard.kernels.eager import attention as eager
from anyshard.kernels.hashing import dropout_factors
from anyshard.kernels.interface import Rotation
from anyshard.kernels.mask import AttentionMask, ScoreDropout, Tree
from anyshard.kernels.strips import balanced_strips
from tests.support.kernels import assert_twins, normal

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PACKED = [(1, 1, 0), (1, 131, 0), (3, 5, 0), (1, 20, 0)]
# Name: runs of segments as (number, length, prefix), and what else differs from plain causal attention.
CASES = {
    "whole rows": ([(2, 70, 0)], {}),
    "one token": ([(1, 1, 0)], {}),
    "packed": (PACKED, {}),
    "window": (PACKED, {"window": 70}),
    "narrow window": (PACKED, {"window": 3, "alibi": True}),
    "both ways": (PACKED, {"causal": False}),
    "prefixes": ([(1, 100, 70), (2, 9, 9), (1, 30, 1)], {"alibi": True}),
    "prefixes and a window": ([(1, 100, 70), (1, 30, 4)], {"window": 20}),
    "dropout": (PACKED, {"dropout": 0.3}),
    "uneven heads": ([(2, 20, 0)], {"kv_of_head": [0, 0, 0, 1], "dropout": 0.1}),
    "trees": ([(2, 40, 0), (1, 75, 0)], {"tree": True}),
    "trees, a window and ALiBi": ([(1, 9, 0), (1, 75, 0)], {"tree": True, "window": 6, "alibi": True}),
    "sinks": ([(1, 1, 0), (1, 37, 0), (2, 5, 0)], {"sinks": True, "scale": 0.4}),
    "narrow values and sinks": ([(1, 70, 0)], {"values": 0.5, "sinks": True}),
    "wide values, sinks and a window": (
        [(2, 20, 0)],
        {"values": 2, "sinks": True, "window": 7, "kv_of_head": [0, 1, 1, 1]},
    ),
    "a cap, sinks, prefixes and dropout": ([(1, 40, 9), (1, 3, 0)], {"cap": 1.5, "sinks": True, "dropout": 0.3}),
    "a cap, sinks, trees and ALiBi": ([(1, 40, 0)], {"cap": 0.05, "sinks": True, "tree": True, "alibi": True}),
}
HEADS, KV_HEADS = 4, 2


def random_parents(runs):
    """Return each token's parent in random trees that are listed depth first, and -1 for a root."""
    draw, parents = random.Random(0), []
    for length in (length for number, length, _ in runs for _ in range(number)):
        path = []
        for _ in range(length):
            path = path[: draw.randint(1, len(path))] if path and draw.random() < 0.1 else path
            parents.append(path[-1] if path else -1)
            path.append(len(parents) - 1)
    return parents


def ancestors(parents, token):
    return [] if token < 0 else [*ancestors(parents, parents[token]), token]


def make_mask(runs, device, causal=True, window=None, alibi=False, dropout=0, kv_of_head=None, tree=False, **more):
    """more: `scale`, `cap` and `sinks`; and `values`, which is for `compare`."""
    packing = packing_of([Segments(*run) for run in runs], device)
    tokens = len(packing.spans)
    if tree:
        parents = random_parents(runs)
        paths = [ancestors(parents, token) for token in range(tokens)]
        until = [1 + max(i for i, path in enumerate(paths) if j in path) for j in range(tokens)]
        tensors = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([len(p) - 1 for p in paths], until))
        packing = packing._replace(tree=Tree(*tensors))
    keys = torch.arange(tokens, dtype=torch.int32, device=device) * 7919
    return AttentionMask(
        packing,
        causal,
        window,
        torch.linspace(0.01, 0.1, HEADS, device=device) if alibi else None,
        ScoreDropout(dropout, keys, 2**31 - 3, range(1, 1 + HEADS)) if dropout else None,
        kv_of_head and torch.tensor(kv_of_head, device=device),
        scale=more.get("scale"),
        cap=more.get("cap"),
        sinks=torch.zeros(HEADS, device=device) if more.get("sinks") else None,
    )


def written_out(runs, query, key, value, mask):
    tokens, parents = len(query), random_parents(runs) if mask.packing.tree else None
    back, factors, start = torch.full((tokens, tokens), torch.inf), torch.ones(tokens, HEADS, tokens), 0
    for length, prefix in ((length, prefix) for number, length, prefix in runs for _ in range(number)):
        own = slice(start, start + length)
        for i, j in itertools.product(range(length), repeat=2) if parents is None else ():
            if j <= i or j < prefix or not mask.causal:
                back[start + i, start + j] = i - j
        if mask.dropout:
            factors[own, :, own] = dropout_factors(
                mask.dropout.row_keys()[own], range(length), mask.dropout.probability
            )
        start += length
    for i in range(tokens) if parents else ():
        for distance, j in enumerate(reversed(ancestors(parents, i))):
            back[i, j] = distance
    hidden = back >= (mask.window or torch.inf)
    shared = torch.arange(HEADS) // (HEADS // KV_HEADS) if mask.kv_of_head is None else mask.kv_of_head
    scores = torch.einsum("qhd,khd->qhk", query.double(), key.double()[:, shared])
    scores = scores * (mask.scale or query.shape[-1] ** -0.5)
    if mask.cap:
        scores = mask.cap * torch.tanh(scores / mask.cap)
    if mask.slopes is not None:
        scores = scores - mask.slopes[:, None] * back.masked_fill(hidden, 0)[:, None]
    powers = scores.masked_fill(hidden[:, None], -torch.inf).exp()
    sunk = 0 if mask.sinks is None else mask.sinks.double().exp()[:, None]
    weights = powers / (powers.sum(-1, keepdim=True) + sunk) * factors
    return torch.einsum("qhk,khd->qhd", weights, value.double()[:, shared]).float()


def compare(attend, twin, mask, dim, dtype, device, values=1, **_):
    """The three inputs are views of one product, as in the model. values: their channels, as a multiple of `dim`."""

    def call(function, fused, own_values, sinks):
        query, key, value = fused.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        value, sinks = value if own_values is None else own_values, None if sinks is None else sinks.float()
        return function(query, key, value, mask._replace(sinks=sinks))

    tokens = len(mask.packing.spans)
    own_values, sinks = (
        None if values == 1 else (tokens, KV_HEADS, round(values * dim)),
        getattr(mask.sinks, "shape", None),
    )
    shapes = [(tokens, HEADS + 2 * KV_HEADS, dim), own_values, sinks]
    assert_twins(partial(call, attend), partial(call, twin), shapes, dtype, device)


@pytest.mark.parametrize("case", CASES)
def test_the_twin_and_the_cpu_route_attend_as_the_mask_says(case, monkeypatch):
    monkeypatch.setattr(reference, "_QUERIES_AT_ONCE", 50)
    (runs, options), device = CASES[case], torch.device("cpu")
    mask = make_mask(runs, device, **options)
    compare(reference.attention, partial(written_out, runs), mask, 12, F32, device, **options)
    compare(eager.attention, reference.attention, mask, 12, F32, device, **options)


def triton_attention(device, major=9):
    from anyshard.kernels.triton.attention import triton_route

    return triton_route(card_capability(device)[0] or major).attend


@pytest.mark.parametrize("case", CASES)
def test_triton_attends_as_its_twin(case, device):
    runs, options = CASES[case]
    compare(
        triton_attention(device), reference.attention, make_mask(runs, device, **options), 12, F32, device, **options
    )


def in_strips(attend, count=3):
    """Attend a strip at a time, each given only its own queries and keys."""

    def whole(query, key, value, mask):
        results = []
        for strip in (strip for strip in balanced_strips(mask, count) if strip.queries):
            queries, keys = (slice(tokens.start, tokens.stop) for tokens in (strip.queries, strip.keys))
            results.append(attend(query[queries], key[keys], value[keys], mask._replace(strip=strip)))
        return torch.cat(results)

    return whole


@pytest.mark.parametrize("case", CASES)
def test_strips_add_up_to_the_whole(case, device, monkeypatch):
    monkeypatch.setattr(reference, "_QUERIES_AT_ONCE", 20)
    runs, options = CASES[case]
    mask = make_mask(runs, device, **options)
    for attend in (reference.attention, eager.attention, triton_attention(device)):
        compare(in_strips(attend), reference.attention, mask, 12, F32, device, **options)


@pytest.mark.parametrize("window", [None, 1000])
def test_strips_of_a_long_causal_row_have_equal_work(window):
    strips = balanced_strips(make_mask([(1, 8000, 0)], torch.device("cpu"), window=window), 8)
    work = [sum(min(query + 1, window or 8000) for query in strip.queries) for strip in strips]
    assert max(work) < 1.01 * min(work)
    assert all(len(strip.keys) < len(strip.queries) + (window or 8000) for strip in strips)


@pytest.mark.parametrize(("dim", "dtype", "major"), [(64, BF16, 9), (80, F16, 8), (136, BF16, 9)])
def test_triton_attends_in_16_bits(device, dim, dtype, major):
    mask = make_mask([(1, 3, 0), (1, 270 if dim < 128 else 70, 9)], device, dropout=0.1)
    compare(triton_attention(device, major), reference.attention, mask, dim, dtype, device)


@pytest.mark.parametrize(
    ("dim", "options"),
    [(192, {"values": 2 / 3}), pytest.param(256, {"cap": 2.0, "sinks": True}, marks=pytest.mark.slow)],
)
def test_triton_attends_with_wide_heads(device, dim, options):
    mask = make_mask([(1, 3, 0), (1, 140, 0)], device, **options)
    compare(triton_attention(device), reference.attention, mask, dim, BF16, device, **options)


@pytest.mark.parametrize(("dim", "pairs", "interleaved"), [(192, 32, True), (11, 3, False), (6, 3, True)])
def test_triton_rotates_the_last_channels_as_its_twin(device, dim, pairs, interleaved):
    from anyshard.kernels.triton.latent_rotation import rotate_last

    rotation = Rotation(*(normal(13, 1, width).to(device) for width in (dim + 2, pairs)))
    ours, twin = (partial(f, rotation=rotation, interleaved=interleaved) for f in (rotate_last, reference.rotate_last))
    assert_twins(ours, twin, [(13, 3, dim)], F32, device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("route", [cudnn_route(70, 9), flash_route()], ids=lambda route: route.name)
def test_the_libraries_attend_as_the_twin_wherever_they_are_used(case, route):
    (runs, options), device = CASES[case], torch.device("cuda")
    mask = make_mask(runs, device, **options)
    query, value = (
        torch.empty(1, HEADS, int(64 * n), dtype=BF16, device=device) for n in (1, options.get("values", 1))
    )
    if not route.suits(query, value, mask):
        pytest.skip("another route takes this mask")
    compare(route.attend, reference.attention, mask, 64, BF16, device, **options)
    if route.name == "flash":
        compare(in_strips(route.attend), reference.attention, mask, 64, BF16, device, **options)
