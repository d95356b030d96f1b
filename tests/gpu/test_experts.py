"""Mixtures of experts on a GPU, against the same runs on the CPU. tests/kernels/test_experts.py has their kernels."""

import pytest
import torch

from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.interface import Groups, Shuffle
from benchmarks.meta_step import training
from tests.gpu.test_training import CPU, FUSED, GPU, SHORT, assert_never_waits
from tests.kernels.test_experts import MIXTURE as ARCHITECTURE
from tests.support.kernels import TOLERANCES, assert_close
from tests.support.ranks import train_as_hosts
from tests.support.runs import assert_identical, assert_same_steps, run, run_all
from tests.training.test_experts import MIXTURE, PLAIN

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_fallback")]
BF16 = torch.bfloat16
# Large and aligned enough for CUTLASS.
WIDE = FUSED | {"num_layers": 2, "hidden_size": 192, "num_experts": 8, "moe_ffn_hidden_size": 128}
WIDE |= {"init_method_std": 0.02, "lr": 1e-4, "moe_aux_loss_coeff": 0.01, "moe_aux_loss_samples": 1}


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "lora_dropout": 0.1}, {"recompute_activations": True}], ids=str)
@pytest.mark.parametrize("model", [MIXTURE, PLAIN], ids=["every balancing term", "biases"])
def test_float32(model, more):
    assert_same_steps(run(model | SHORT | more | GPU).steps, run(model | SHORT | more | CPU).steps)


@pytest.mark.parametrize(
    "more", [{}, {"kernels": "triton"}, {"bf16": False, "fp16": True, "initial_loss_scale": 1024}], ids=str
)
def test_16_bits_follow_float32(more):
    ours, expected = run(WIDE | more | GPU), run(WIDE | CPU | {"bf16": False})
    assert ours.column("loss") == pytest.approx(expected.column("loss"), rel=5e-3)
    assert ours.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=5e-2)


def test_fp8_follows_bf16():
    flags = WIDE | GPU | {"hidden_size": 1024, "moe_ffn_hidden_size": 1030}
    narrow, wide = (run(flags | {"fp8": choice}) for choice in (True, False))
    assert narrow.column("loss") == pytest.approx(wide.column("loss"), rel=0.02)
    assert narrow.column("grad_norm") == pytest.approx(wide.column("grad_norm"), rel=0.1)
    assert narrow.column("loss") != wide.column("loss")


@pytest.mark.parametrize("layout", [{"ep": 2}, {"ep": 2, "tp": 2}, {"tp": 2}], ids=str)
def test_ranks_that_share_a_gpu_over_gloo(layout):
    flags = MIXTURE | SHORT
    assert_same_steps(run(flags | GPU | layout | {"distributed_backend": "gloo"}, 2).steps, run(flags).steps)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, {"ep": 3}),
        (2, {"ep": 2, "fsdp": True, "recompute_granularity": "full"}),
        (4, {"ep": 2, "pp": 2, "pipeline_schedule": "zero-bubble"}),
        (4, {"ep": 4, "tp": 2, "sequence_parallel": True, "use_distributed_optimizer": True}),
    ],
    ids=str,
)
def test_real_nccl(ranks, layout, tmp_path):
    flags = MIXTURE | SHORT | {"micro_batch_size": 2}
    steps = train_as_hosts(flags | GPU | layout | {"distributed_backend": "nccl"}, ranks, tmp_path)
    assert_same_steps(steps, run(flags).steps)


def test_bitwise_runs_are_identical_wherever_the_experts_live():
    flags = WIDE | GPU | {"bitwise": True, "micro_batch_size": 2, "distributed_backend": "gloo"}
    expected, got = run_all(2, [flags, flags | {"ep": 2}])
    assert_identical(got.tensors(), expected.tensors())


@pytest.mark.parametrize("more", [{}, {"fp8": True, "hidden_size": 1024}, {"disable_bias_linear": False}], ids=str)
def test_a_step_never_waits_for_the_gpu(more):
    assert_never_waits(WIDE | GPU | {"moe_ffn_hidden_size": 1024} | more)


@pytest.fixture(params=["auto", "triton"])
def kernels(request):
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs a card of 32 GB")
    return choose_kernels(training(ARCHITECTURE, BF16, 64), torch.device("cuda"), ParallelConfig(kernels=request.param))


@pytest.mark.parametrize(("experts", "rows", "n", "k"), [(2, 2**19 + 200, 128, 4096), (520, 520 * 64, 2048, 2048)])
def test_products_reach_past_2_to_the_31_elements_of_rows_and_of_weights(kernels, experts, rows, n, k):
    x, gradient, weights = (torch.randn(s, device="cuda", dtype=BF16) for s in ((rows, k), (rows, n), (experts, n, k)))
    groups = Groups(torch.tensor([0] * (experts - 1) + [rows - 99, rows], dtype=torch.int32, device="cuda"))
    last_x, last_gradient, last = x[-99:].float(), gradient[-99:].float(), weights[-1].float()
    assert_close(kernels.grouped.multiply(x, weights, groups)[-99:], last_x @ last.T, TOLERANCES[BF16])
    assert_close(kernels.grouped.multiply(gradient, weights.mT, groups)[-99:], last_gradient @ last, TOLERANCES[BF16])
    total = torch.full(weights.shape, torch.nan, device="cuda")
    kernels.grouped.add_weight_gradient(total, gradient, x, groups, overwrite=True)
    assert_close(total[-1], last_gradient.T @ last_x, 1e-4)
    assert not total[:-2].any()


def test_so_does_the_permutation(kernels):
    x = torch.randn(2**16 + 1, 4096, device="cuda", dtype=BF16)
    choices = torch.randperm(8 * len(x), device="cuda")
    shuffle = Shuffle(choices, choices.argsort().view(-1, 8))
    rows = kernels.shuffling.permute(x, shuffle)
    assert torch.equal(rows[-8:], x[choices[-8:] // 8])
    assert torch.equal(kernels.shuffling.combine(rows, torch.full((len(x), 8), 1 / 8, device="cuda"), shuffle), x)
