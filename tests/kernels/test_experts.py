"""The kernels of the expert layer, against sums that are written out row by row in float64."""

import dataclasses
import itertools
import random

import pytest
import torch

from anyshard import Generator, Request, Sampling
from anyshard.comm.group import Group
from anyshard.config.architecture import pattern_of
from anyshard.config.layers import Experts
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels import choice, fp8
from anyshard.kernels.checks import Checker
from anyshard.kernels.cuda.grouped import CutlassProducts
from anyshard.kernels.eager.experts import CpuGroupedProducts, CpuShuffling, padded_rows
from anyshard.kernels.eager.products import can_pack, packed
from anyshard.kernels.interface import Groups, Shuffle
from anyshard.kernels.reference import REFERENCE
from anyshard.kernels.reference_experts import EmulatedFp8, LoopedProducts, Shuffling
from benchmarks.meta_step import META, training
from tests.support.kernels import LLAMA, TOLERANCES, assert_close, assert_twins, normal
from tests.support.runs import AWKWARD, run

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MIXTURE = dataclasses.replace(LLAMA, experts=Experts(5, 3, 24), block_pattern=pattern_of(["attention"], ["experts"]))


def groups_of(sizes, device):
    return Groups(torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=device))


def membership(sizes, device):
    """[rows, experts]: 1 where a row is that expert's."""
    return torch.eye(len(sizes), dtype=torch.float64).repeat_interleave(torch.tensor(sizes), dim=0).to(device)


def card(device):
    return choice.card_capability(device) if device.type == "cuda" else (9, 0)


@pytest.fixture(params=["triton", "eager", "reference"])
def kernels(request, device):
    if request.param == "triton":
        from anyshard.kernels.triton import grouped, shuffling

        return grouped.GroupedProducts(card(device)[0], steady=False), shuffling.Shuffling()
    if request.param == "eager" and device.type != "cpu":
        pytest.skip("these are for a CPU")
    return (CpuGroupedProducts(), CpuShuffling()) if request.param == "eager" else (REFERENCE.grouped, Shuffling())


def assert_products(kernel, sizes, n, k, dtype, device):
    groups, member, rows, experts = groups_of(sizes, device), membership(sizes, device), sum(sizes), len(sizes)
    shapes = (rows, k), (experts, n, k), (experts, n), (rows, n)
    x, weights, bias, gradient = (normal(*shape, seed=seed).to(device, dtype) for seed, shape in enumerate(shapes))
    exact = torch.einsum("re,enk,rk->rn", member, weights.double(), x.double())
    for own, expected in ((None, exact), (bias, exact + member @ bias.double())):
        product = kernel.multiply(x, weights, groups, own)
        assert product.dtype == dtype and product.is_contiguous() and product._base is None
        assert_close(product, expected, TOLERANCES[dtype])
    expected = torch.einsum("re,enk,rn->rk", member, weights.double(), gradient.double())
    assert_close(kernel.multiply(gradient, weights.mT, groups), expected, TOLERANCES[dtype])
    assert_close(kernel.sums(gradient, groups), member.T @ gradient.double(), 1e-5)
    total = torch.full((experts, n, k), torch.nan, device=device)
    expected = torch.einsum("re,rn,rk->enk", member, gradient.double(), x.double())
    for times in (1, 2):
        kernel.add_weight_gradient(total, gradient, x, groups, overwrite=times == 1)
        assert_close(total, times * expected, TOLERANCES[dtype])
    assert not total[torch.tensor(sizes) == 0].any()


@pytest.mark.parametrize(
    ("sizes", "n", "k", "dtype"),
    [
        ([0, 67, 1, 0, 19], 67, 35, F32),
        ([129, 0, 17], 261, 72, BF16),
        ([1, 0, 0, 17, 2], 70, 131, F16),
        ([64], 1, 3, F32),
        ([0, 0], 8, 8, BF16),
        ([3, 2], 0, 5, F32),
    ],
)
def test_grouped_products(kernels, device, sizes, n, k, dtype):
    assert_products(kernels[0], sizes, n, k, dtype, device)


def test_tiles_cover_groups_and_matrices_that_are_higher_than_a_band(device):
    from anyshard.kernels.triton.grouped import GroupedProducts

    kernel, sizes = GroupedProducts(card(device)[0], steady=True), [1, 64 * 9 + 1]
    groups, x, weights = groups_of(sizes, device), normal(sum(sizes), 4).to(device), normal(2, 65, 4).to(device)
    assert_close(kernel.multiply(x, weights, groups), REFERENCE.grouped.multiply(x, weights, groups), 1e-5)
    total, gradient, x = torch.empty(1, 577, 65, device=device), normal(3, 577).to(device), normal(3, 65).to(device)
    kernel.add_weight_gradient(total, gradient, x, groups_of([3], device), overwrite=True)
    assert_close(total[0], gradient.double().T @ x.double(), 1e-5)


def test_the_grid_has_room_however_the_rows_fall():
    from anyshard.kernels.triton.grouped import most_tiles

    for experts, rows in itertools.product(range(1, 4), range(14)):
        splits = [sizes for sizes in itertools.product(range(rows + 1), repeat=experts) if sum(sizes) == rows]
        assert most_tiles(rows, experts, 4) == max(sum(-(-size // 4) for size in sizes) for sizes in splits)


def test_a_cpu_meets_few_shapes_and_pads_little():
    assert all(rows <= padded_rows(rows) <= max(rows + 7, rows * 17 / 16) for rows in range(4097))
    assert 6 * len({padded_rows(rows) for rows in range(4097)}) < 1024


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_groups_bits_on_a_cpu_do_not_depend_on_its_neighbours(dtype):
    draw, kernel = random.Random(0), CpuGroupedProducts()
    for _ in range(5):
        sizes = [draw.choice([0, 1, 17, 35, 90]) for _ in range(4)]
        x, gradient, weights = (normal(*shape).to(dtype) for shape in ((sum(sizes), 40), (sum(sizes), 72), (4, 72, 40)))
        groups, total, own = groups_of(sizes, "cpu"), torch.empty(4, 72, 40), torch.empty(1, 72, 40)
        product = kernel.multiply(x, weights, groups)
        kernel.add_weight_gradient(total, gradient, x, groups, overwrite=True)
        for expert, rows in enumerate(groups.spans()):
            alone = groups_of([sizes[expert]], "cpu")
            kernel.add_weight_gradient(own, gradient[rows], x[rows], alone, overwrite=True)
            assert torch.equal(own[0], total[expert])
            assert torch.equal(kernel.multiply(x[rows], weights[expert, None], alone), product[rows])


@pytest.mark.skipif(not can_pack(F32), reason="this processor packs no weights")
@pytest.mark.parametrize("sizes", [[0, 1, 0, 19], [0, 0, 0, 0]])
def test_packed_matrices_give_the_same_product(sizes):
    x, weights, bias, member = normal(sum(sizes), 35), normal(4, 21, 35), normal(4, 21), membership(sizes, "cpu")
    expected = torch.einsum("re,enk,rk->rn", member, weights.double(), x.double()) + member @ bias.double()
    assert_close(CpuGroupedProducts().multiply(x, packed(weights), groups_of(sizes, "cpu"), bias), expected, 1e-5)


@pytest.mark.skipif(not can_pack(F32), reason="this processor packs no weights")
def test_packing_merges_the_experts_adapters(tmp_path, monkeypatch):
    flags = AWKWARD | {"num_layers": 1, "num_experts": 3, "disable_bias_linear": False, "lora_rank": 2, "lora_alpha": 6}
    run(flags | {"train_iters": 2, "lr": 0.1, "save": tmp_path})
    found = []
    for passes in (1, 10**9):
        monkeypatch.setattr("anyshard.inference.generator._PASSES_WORTH_PACKING", passes)
        with Generator.from_flags({"load": tmp_path}) as generator:
            found.append(generator.generate([Request([5, 9, 3], 0, 4)], Sampling(temperature=0))[0].log_probs)
            assert any(isinstance(param.packed, list) for param in generator._parameters.params) == (passes == 1)
    assert found[0] == pytest.approx(found[1], abs=1e-4)


class Refusing(LoopedProducts):
    def multiply(self, a, b, groups, bias=None):
        raise LookupError


def test_pytorchs_grouped_product_takes_only_large_aligned_bf16(device):
    """PyTorch has the same operator for a CPU."""
    if card(device)[0] not in (9, 10):
        pytest.skip("this card has no grouped product")
    assert_products(CutlassProducts(REFERENCE.grouped), [0, 190, 3], 128, 136, BF16, device)
    kernel, groups = CutlassProducts(Refusing(REFERENCE.products)), groups_of([128, 0], device)
    x, weights = torch.ones(128, 128, dtype=BF16, device=device), torch.ones(2, 137, 128, dtype=BF16, device=device)
    aligned, shifted = (weights.flatten()[start:][: 2 * 128 * 128].view(2, 128, 128) for start in (0, 1))
    assert kernel.multiply(x, aligned, groups).eq(128).all() and kernel.multiply(x, aligned.mT, groups).eq(128).all()
    for a, b in ((x.half(), aligned.half()), (x[:127], aligned), (x, weights), (x, shifted), (x.T, aligned)):
        with pytest.raises(LookupError):
            kernel.multiply(a, b, groups)


@pytest.mark.parametrize(
    ("tokens", "k", "width", "kept", "dtype"),
    [(37, 3, 70, 111, F32), (5, 8, 2051, 17, BF16), (9, 1, 24, 4, F16), (4, 2, 8, 0, F32), (0, 2, 8, 0, F32)],
)
def test_permuting_and_combining(kernels, device, tokens, k, width, kept, dtype):
    choices = normal(tokens * k).argsort()[:kept]
    rows = torch.full((tokens * k,), -1).index_put_((choices,), torch.arange(kept))
    shuffle = Shuffle(choices.to(device), rows.view(tokens, k).to(device))
    is_choice = torch.eye(tokens * k)[choices].view(kept, tokens, k).to(device)

    def ours(x, y, weights):
        return kernels[1].permute(x, shuffle), kernels[1].combine(y, weights.float(), shuffle)

    def written_out(x, y, weights):
        return is_choice.sum(2) @ x, (is_choice * weights).sum(2).T @ y

    assert_twins(ours, written_out, [(tokens, width), (kept, width), (tokens, k)], dtype, device)
    frozen = normal(tokens, k).to(device)
    assert_twins(
        lambda y: kernels[1].combine(y, frozen, shuffle),
        lambda y: (is_choice * frozen).sum(2).T @ y,
        [(kept, width)],
        dtype,
        device,
    )


@pytest.fixture(params=["triton", "emulated"])
def narrow(request, device):
    if request.param == "emulated":
        return EmulatedFp8(REFERENCE.grouped, F32)
    if card(device) < (8, 9):
        pytest.skip("this card has no FP8")
    from anyshard.kernels.triton.grouped_fp8 import GroupedFp8

    return GroupedFp8(card(device)[0])


def rounded(parts, format):
    """Round each part as a dense layer's cast would."""
    casts = [fp8.cast(x, format, F32, False)[0] if x.numel() else None for x in parts]
    return [(c.values.double() * c.scale)[: len(x), : x.shape[1]] if c else x.double() for c, x in zip(casts, parts)]


@pytest.mark.parametrize(
    ("sizes", "n", "k", "format"),
    [([0, 131, 1, 0, 9], 133, 141, fp8.E5M2), ([2], 3, 16, fp8.E4M3), ([0, 0], 5, 7, fp8.E5M2)],
)
def test_fp8_products_scale_each_expert_on_its_own(narrow, device, sizes, n, k, format):
    groups, member, rows, experts = groups_of(sizes, device), membership(sizes, device), sum(sizes), len(sizes)
    shapes = (rows, k), (experts, n, k), (experts, n), (rows, n)
    x, weights, bias, gradient = (normal(*shape, seed=seed).to(device) for seed, shape in enumerate(shapes))
    (x8, x_turned), (weights8, weights_turned) = (
        narrow.quantize(x, groups, fp8.E4M3, True),
        narrow.quantize_weights(weights),
    )
    gradient8, gradient_turned = narrow.quantize(gradient, groups, format, True)
    x, gradient = torch.cat(rounded(x.split(sizes), fp8.E4M3)), torch.cat(rounded(gradient.split(sizes), format))
    # Another scale would round differently, by a few percent.
    weights, tolerance = torch.stack(rounded(weights, fp8.E4M3)), 1e-5 if device.type == "cpu" else 3e-3
    expected = torch.einsum("re,enk,rk->rn", member, weights, x) + member @ bias.double()
    assert_close(narrow.multiply(x8, weights8, groups, bias, F32, True), expected, tolerance)
    expected = torch.einsum("re,enk,rn->rk", member, weights, gradient)
    assert_close(narrow.multiply(gradient8, weights_turned, groups, None, F32, False), expected, tolerance)
    total = torch.full((experts, n, k), torch.nan, device=device)
    for times in (1, 2):
        narrow.add_weight_gradient(total, gradient_turned, x_turned, groups, overwrite=times == 1)
        assert_close(total, times * torch.einsum("re,rn,rk->enk", member, gradient, x), tolerance)


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_in_fp8_zeros_stay_zeros_and_an_overflow_shows(narrow, device, value):
    groups, x = groups_of([2, 1], device), torch.zeros(3, 5, device=device)
    x[1, 2] = value
    weights, _ = narrow.quantize_weights(torch.ones(2, 4, 5, device=device))
    product = narrow.multiply(narrow.quantize(x, groups, fp8.E5M2, False)[0], weights, groups, None, F32, False)
    assert not product.any() if value == 0 else not product[:2].isfinite().any() and not product[2].any()


class SkippingIdleExperts(LoopedProducts):
    def add_weight_gradient(self, out, gradient, x, groups, overwrite):
        for matrix, rows in zip(out, groups.spans()):
            if rows.start < rows.stop:
                self._products.add_weight_gradient(matrix, gradient[rows], x[rows], overwrite)


class ReadingAbsentRows(Shuffling):
    def combine(self, y, weights, shuffle):
        return super().combine(y, weights, shuffle._replace(rows=shuffle.rows.clamp(min=0)))


class OneFormat(EmulatedFp8):
    def quantize(self, x, groups, format, transpose):
        return super().quantize(x, groups, fp8.E4M3, transpose)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_check_passes_sound_kernels_and_finds_broken_ones(dtype):
    checker, wrong = Checker(training(MIXTURE, dtype, 64), torch.device("cpu")), "differs from plain PyTorch by"
    assert checker.operation("grouped", CpuGroupedProducts()) is None
    assert checker.operation("grouped", SkippingIdleExperts(REFERENCE.products)).startswith(wrong)
    assert checker.operation("shuffling", CpuShuffling()) is None
    assert checker.operation("shuffling", ReadingAbsentRows()).startswith(wrong)
    assert checker.grouped_fp8(EmulatedFp8(CpuGroupedProducts(), dtype), fp8.E5M2) is None
    assert checker.grouped_fp8(OneFormat(REFERENCE.grouped, F32), fp8.E5M2).startswith(wrong)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_tritons_kernels_pass_the_check(dtype):
    kernels = choice.choose_kernels(
        training(MIXTURE, dtype, None, fp8=True), torch.device("cpu"), ParallelConfig(kernels="triton"), Group()
    )
    assert kernels.warnings == ()
    assert {kernels.names[name] for name in ("grouped", "grouped_fp8", "shuffling")} == {"Triton"}


@pytest.mark.parametrize(
    ("capability", "dtype", "flags", "products", "narrow_products"),
    [
        ((9, 0), BF16, {}, "CUTLASS and Triton", "Triton"),
        ((9, 0), BF16, {"deterministic_mode": True}, "Triton", "Triton"),
        ((9, 0), F16, {}, "Triton", "Triton"),
        ((8, 0), BF16, {}, "Triton", "emulation"),
        ((9, 0), BF16, {"kernels": "reference"}, "reference", "emulation"),
    ],
)
def test_what_each_card_gets(monkeypatch, capability, dtype, flags, products, narrow_products):
    monkeypatch.setattr(choice, "card_capability", lambda device: capability)
    names = choice.choose_kernels(training(MIXTURE, dtype, 64, fp8=True), META, ParallelConfig(**flags)).names
    assert (names["grouped"], names["grouped_fp8"], names["shuffling"]) == (
        products,
        narrow_products,
        products.split()[-1],
    )
