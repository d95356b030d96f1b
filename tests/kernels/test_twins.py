"""Every kernel between the products against its plain twin, on sizes that fill no tile."""

import importlib
from functools import partial

import pytest
import torch

from anyshard.kernels import reference
from anyshard.kernels.cuda.products import CudaProducts
from anyshard.kernels.divergence import PlainDivergence, Shaping
from anyshard.kernels.interface import AdamStep, NormWeights, Rotation
from tests.support.kernels import TOLERANCES, assert_close, assert_twins, normal

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
HOMES = {
    "add_norm": ("triton.norm", "eager.pointwise"),
    "split_heads": ("triton.rotation", "eager.pointwise"),
    "activate": ("triton.activation", "eager.pointwise"),
    "dropout": ("triton.dropout", "eager.pointwise"),
    "Softmax": ("triton.softmax", "eager.softmax"),
    "adamw": ("triton.adamw", "eager.adamw"),
}


@pytest.fixture(params=["triton", "eager"])
def kernel(request):
    def find(name):
        home = next(home for home in HOMES[name] if home.startswith(request.param))
        return getattr(importlib.import_module(f"anyshard.kernels.{home}"), name)

    return find


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "adds", "dtype"),
    [(37, 72, True, F32), (19, 1031, False, F32), (1, 3, True, F32), (0, 24, True, F32), (35, 96, True, BF16),
     (5, 130, True, F16)],
)  # fmt: skip
def test_the_sum_and_its_norm(kernel, device, centred, rows, width, adds, dtype):
    def call(function, x, branch, gain, bias):
        return function(x + 0.5, branch, NormWeights(gain, bias, 1e-2))

    shapes = [(rows, width), (rows, width) if adds else None, (width,), (width,) if centred else None]
    assert_twins(partial(call, kernel("add_norm")), partial(call, reference.add_norm), shapes, dtype, device)


@pytest.mark.parametrize("used", [0, 1])
def test_a_frozen_norm_of_which_one_output_is_used(kernel, device, used):
    weights = NormWeights(normal(24).to(device), normal(24, seed=1).to(device), 1e-5)

    def call(function, x, branch):
        return function(x, branch, weights)[used]

    assert_twins(partial(call, kernel("add_norm")), partial(call, reference.add_norm), [(9, 24)] * 2, F32, device)


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dim", "turning", "norm", "dtype"),
    [
        (37, 6, 2, 16, 16, None, F32),
        (5, 9, 3, 64, 64, None, BF16),
        (1, 1, 1, 2, 2, None, F32),
        (11, 5, 5, 24, 6, None, F32),
        (11, 3, 1, 13, 4, "layer", F32),
        (21, 6, 2, 12, 12, "rms", F32),
        (3, 7, 1, 80, 20, "rms", F16),
        (9, 4, 3, 7, 0, "layer", F32),
        (9, 4, 3, 8, 0, None, F32),
    ],
)
def test_norming_and_rotating_heads(kernel, device, tokens, heads, kv_heads, dim, turning, norm, dtype):
    angles = normal(tokens, 1, turning // 2)
    cos, sin = torch.cat([angles.cos(), angles.cos(), torch.ones(tokens, 1, dim - turning)], -1), angles.sin()

    def call(function, fused, *weights):
        rotation = Rotation(*(x.to(dtype).to(device, fused.dtype) for x in (cos, sin))) if turning else None
        norms = [NormWeights(*weights[at : at + 2], 1e-2) if norm else None for at in (0, 2)]
        # Heads come first in an attention kernel's gradients.
        return [x.transpose(0, 1) for x in function(fused, [heads, kv_heads, kv_heads], rotation, *norms)]

    shapes = [(tokens, heads + 2 * kv_heads, dim), *[(dim,) if norm else None, (dim,) if norm == "layer" else None] * 2]
    assert_twins(partial(call, kernel("split_heads")), partial(call, reference.split_heads), shapes, dtype, device)


def test_triton_rotates_within_the_fused_product(device):
    from anyshard.kernels.triton.rotation import split_heads

    fused, angles = normal(5, 4, 8).to(device), normal(5, 1, 4).to(device)
    rotation, norm = Rotation(angles.cos().repeat(1, 1, 2), angles.sin()), NormWeights(normal(8).to(device), None, 1e-5)
    expected = torch.cat(reference.split_heads(fused, [2, 1, 1], rotation, norm, norm), dim=1)
    heads = split_heads(fused, [2, 1, 1], rotation, norm, norm)
    assert {x.untyped_storage().data_ptr() for x in heads} == {fused.untyped_storage().data_ptr()}
    assert_close(fused, expected, 1e-5)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
@pytest.mark.parametrize(
    ("rows", "width", "gated", "biased", "dtype"),
    [(35, 37, True, True, F32), (3, 523, True, False, F32), (33, 131, False, True, F16), (5, 40, False, False, BF16)],
)
def test_activations(kernel, device, name, rows, width, gated, biased, dtype):
    shapes = [(rows, width * (1 + gated)), (width * (1 + gated),) if biased else None]
    ours, twin = (partial(function, name=name, gated=gated) for function in (kernel("activate"), reference.activate))
    assert_twins(ours, twin, shapes, dtype, device)


@pytest.mark.parametrize(
    ("name", "clamp", "offset", "biased", "dtype"),
    [("quick_gelu", 0.75, 1.0, True, F32), ("silu", 1, 0.0, False, BF16), ("gelu", None, 0.5, False, F32)],
)
def test_clamped_gates(kernel, device, name, clamp, offset, biased, dtype):
    settings = {"name": name, "gated": True, "clamp": clamp, "offset": offset}
    ours, twin = (partial(function, **settings) for function in (kernel("activate"), reference.activate))
    assert_twins(ours, twin, [(35, 74), (74,) if biased else None], dtype, device)
    assert ours(torch.tensor([[torch.nan, 1.0], [1.0, torch.nan]], device=device), None).isnan().all()


@pytest.mark.parametrize(("cap", "temperature"), [(3.0, 0.7), (30, 1.0)])
def test_the_softmax_of_capped_logits(kernel, device, cap, temperature):
    logits, weights = (8 * normal(7, 131)).to(device), normal(7).to(device)
    logits[0, :2], labels = torch.tensor([-3e4, 3e4]), torch.arange(0, 131, 20, device=device)
    exact = logits.double().requires_grad_()
    losses = torch.nn.functional.cross_entropy(cap * torch.tanh(exact / cap) / temperature, labels, reduction="none")
    losses.backward(weights.double())
    for kind in (kernel("Softmax"), reference.Softmax):
        softmax = kind(logits.clone(), labels, 0, temperature, cap)
        assert_close(softmax.sums[0] - softmax.sums[1], losses.float(), 1e-6)
        assert_close(softmax.gradient(softmax.sums[0], weights), exact.grad.float(), 1e-5)


@pytest.mark.parametrize(("cap", "temperature"), [(3.0, 0.7), (None, 1.0)])
def test_the_entropy_and_the_log_sum_of_a_softmax(kernel, device, cap, temperature):
    logits, (weights, of_sum, of_entropy) = (4 * normal(7, 131)).to(device), normal(3, 7).to(device)
    logits[0, :2], labels = torch.tensor([-300, 300]), torch.arange(0, 131, 20, device=device)
    exact = logits.double().requires_grad_()
    scaled = (cap * torch.tanh(exact / cap) if cap else exact) / temperature
    expected = torch.distributions.Categorical(logits=scaled)
    loss = -weights * expected.log_prob(labels) + of_sum * scaled.logsumexp(1) + of_entropy * expected.entropy()
    loss.sum().backward()
    for kind in (kernel("Softmax"), reference.Softmax):
        softmax = kind(logits.clone(), labels, 0, temperature, cap)
        assert_close(entropy := softmax.entropy(), expected.entropy().float(), 1e-5)
        gradient = softmax.gradient(softmax.sums[0], weights, weights + of_sum - of_entropy * entropy, -of_entropy)
        assert_close(gradient, exact.grad.float(), 2e-5)


@pytest.mark.parametrize(("beta", "cap"), [(0.0, None), (0.3, 3.0), (0.5, None), (1.0, 30.0)])
def test_the_divergences_of_two_softmaxes(device, beta, cap):
    from anyshard.kernels.triton.divergence import Divergence

    (student, teacher), weights = (4 * normal(2, 7, 131)).to(device), normal(7).to(device)
    student[0, :2], teacher[1, :2] = torch.tensor([-90, 90]), torch.tensor([-90, 90])
    exact = student.double().requires_grad_()
    q = torch.distributions.Categorical(logits=(cap * torch.tanh(exact / cap) if cap else exact) / 0.7)
    p, kl = torch.distributions.Categorical(logits=teacher.double() / 1.5), torch.distributions.kl_divergence
    mixture = torch.distributions.Categorical(logits=(beta * p.probs + (1 - beta) * q.probs).log())
    expected = {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, mixture) + (1 - beta) * kl(q, mixture))
    expected.backward(weights.double())
    for kind in (Divergence, PlainDivergence):
        divergence = kind(student.clone(), teacher.clone(), (Shaping(0.7, cap), Shaping(1.5, None)), beta)
        values, means = divergence.terms(divergence.log_sums)
        assert_close(values, expected.float(), 1e-5)
        assert_close(divergence.gradient(means, weights), exact.grad.float(), 2e-5)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activations_of_extreme_values_are_finite_and_pass_on_a_nan(kernel, device, name):
    x = torch.tensor([[-3e4, -200.0, -20.0, 0.0, 20.0, 3e4, torch.nan]], device=device)
    torch.testing.assert_close(
        kernel("activate")(x.clone(), None, name, False), reference.activate(x, None, name, False), equal_nan=True
    )


@pytest.mark.parametrize(
    ("rows", "width", "probability", "first", "dtype"),
    [(37, 261, 0.1, 0, F32), (9, 24, 0.5, 1, BF16), (1, 1000, 0.999, 77, F32), (0, 8, 0.1, 0, F32)],
)
def test_dropout_has_the_same_mask(kernel, device, rows, width, probability, first, dtype):
    keys = (normal(rows + 1) * 2**29).int().to(device)[1:]
    ours, twin = (
        lambda x, function=function: function(x, probability, keys, -(2**31) + 5, first)
        for function in (kernel("dropout"), reference.dropout)
    )
    assert_twins(ours, twin, [(rows, width)], dtype, device)
    ones = torch.ones(rows, width, device=device)
    assert torch.equal(ours(ones) == 0, twin(ones) == 0)


def test_dropout_masks_are_those_of_the_first_release():
    keys = torch.tensor([0, 1, -7, 2**31 - 1], dtype=torch.int32)
    kept = reference.dropout(torch.ones(4, 16), 0.5, keys, -123456, 3) != 0
    released = ["1000010100001001", "0100001100100011", "1011000011011101", "0001101000110100"]
    assert ["".join(str(int(bit)) for bit in row) for row in kept] == released


@pytest.mark.parametrize(
    ("tokens", "rows", "first", "temperature", "dtype"),
    [
        (5, 9001, 0, 1.0, F32),
        (7, 131, 70, 0.7, F32),
        (3, 1, 2, 1.0, F32),
        (4, 4100, 9, 2.0, BF16),
        (6, 50, 0, 1.0, F16),
    ],
)
def test_the_softmax_of_a_block_of_the_vocabulary(kernel, device, tokens, rows, first, temperature, dtype):
    logits, weights = (8 * normal(tokens, rows)).to(device, dtype), normal(tokens).to(device)
    labels = torch.linspace(first - 1, first + rows, tokens).long().to(device)
    labels[1:3] = torch.tensor([first, first + rows - 1])
    twin = reference.Softmax(logits.float(), labels, first, temperature)
    ours = kernel("Softmax")(logits.clone(), labels, first, temperature)
    assert_close(ours.sums, twin.sums, 1e-6)
    gradient = ours.gradient(twin.sums[0] + 0.25, weights)
    assert gradient.dtype == dtype
    assert_close(gradient, twin.gradient(twin.sums[0] + 0.25, weights), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [None, BF16, F16])
@pytest.mark.parametrize("twin", [False, True])
def test_adamw_is_that_of_torch_optim(kernel, device, dtype, twin):
    size, update = 2051, reference.adamw if twin else kernel("adamw")
    master, oracle = normal(size).to(device), torch.nn.Parameter(normal(size).double())
    optimizer = torch.optim.AdamW([oracle], 0.1, (0.9, 0.999), 1e-3, 0.2)
    mean, square, weights = torch.zeros_like(master), torch.zeros_like(master), dtype and master.to(dtype)
    for number in (1, 2, 3):
        oracle.grad = normal(size, seed=number).double()
        optimizer.step()
        for skip, gradient in ((1.0, torch.full((size,), torch.nan)), (0.0, 8 * normal(size, seed=number))):
            step = AdamStep(number, 0.1, 0.2, 0.9, 0.999, 1e-3, *torch.tensor([8.0, skip], device=device))
            update(master, gradient.to(device), mean, square, weights, step)
    assert_close(master, oracle, 1e-6)
    assert_close(square, optimizer.state[oracle]["exp_avg_sq"], 1e-6)
    assert dtype is None or torch.equal(weights, master.to(dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(257, 259, 264), (256, 264, 261), (3, 5, 7)])
def test_padded_products_are_the_plain_ones(device, m, n, k):
    x, weight, bias, gradient = (normal(*shape).to(device, F16) for shape in ((m, k), (n, k), (n,), (m, n)))
    product = CudaProducts().multiply(x, weight, bias)
    assert product.is_contiguous() and product._base is None
    assert_close(product, x.float() @ weight.float().T + bias, TOLERANCES[F16])
    assert_close(CudaProducts().multiply(gradient, weight.T), gradient.float() @ weight.float(), TOLERANCES[F16])
    if device.type == "cuda":
        total = torch.full((n, k), torch.nan, device=device)
        for overwrite in (True, False):
            CudaProducts().add_weight_gradient(total, gradient, x, overwrite)
        assert_close(total, 2 * gradient.double().T @ x.double(), 1e-5)
