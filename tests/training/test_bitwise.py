"""Under --bitwise, only TP, CP, the micro-batch size and the threads can change a bit."""

from fractions import Fraction
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyshard.errors import InputError
from anyshard.state.sums import GRADIENT_STEPS, ExactSums, add_exactly, finish_exactly
from tests.support.kernels import normal
from tests.support.runs import AWKWARD, GPT2, assert_identical, assert_same_steps, run, run_all

BITWISE = {"bitwise": True, "micro_batch_size": 2, "train_iters": 3, "split": "90,10", "eval_iters": 1}
MODELS = {
    "awkward": AWKWARD | BITWISE,
    "bf16": GPT2 | BITWISE | {"bf16": True, "optimizer": "lamb", "attention_dropout": 0.1, "hidden_dropout": 0.1},
}
FULL, SELECTIVE = {"recompute_granularity": "full"}, {"recompute_granularity": "selective"}
OFFLOADED = {"optimizer_cpu_offload": True, "activation_cpu_offload": True}


def assert_same_bits(got, expected):
    for key in ("loss", "grad_norm"):
        assert got.column(key) == expected.column(key)
    assert got.validations == expected.validations
    assert_identical(got.tensors(), expected.tensors())


@pytest.fixture(scope="module")
def alone():
    return dict(zip(MODELS, run_all(1, list(MODELS.values()))))


@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (3, [{"ddp_bucket_size": 3000}, {"fsdp": True} | FULL, {"pp": 3, "pipeline_schedule": "zero-bubble"}]),
        (
            4,
            [
                {"pp": 2, "pipeline_schedule": "interleaved", "use_distributed_optimizer": True} | OFFLOADED,
                {"pp": 2, "pipeline_schedule": "varuna", "zero_stage": 2, "keep_gathered": False},
                {"fsdp": True, "shard_size": 2} | SELECTIVE,
            ],
        ),
    ],
)
def test_pipelines_replicas_and_sharding_change_no_bit(alone, processes, layouts):
    cases = [(name, layout) for name in MODELS for layout in layouts]
    for (name, _), got in zip(cases, run_all(processes, [MODELS[name] | layout for name, layout in cases])):
        assert_same_bits(got, alone[name])


@pytest.mark.parametrize(
    "fixed", [{"tp": 2, "sequence_parallel": True}, pytest.param({"cp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_they_change_none_beside_a_fixed_tp_or_cp(fixed):
    flags = MODELS["awkward"] | fixed
    expected = run(flags)
    for got in run_all(4, [flags | {"pp": 2}, flags | {"fsdp": True}]):
        assert_same_bits(got, expected)


def test_it_is_the_plain_run_but_for_rounding_which_the_micro_batch_size_changes(alone):
    plain, smaller = run_all(1, [MODELS["awkward"] | more for more in ({"bitwise": False}, {"micro_batch_size": 1})])
    assert_same_steps(alone["awkward"].steps, plain.steps)
    with pytest.raises(AssertionError):
        assert_identical(smaller.tensors(), alone["awkward"].tensors())


def test_a_resumed_run_names_a_setting_that_changes_its_bits(tmp_path, capfd):
    flags = MODELS["awkward"] | {"save": tmp_path, "exit_interval": 1}
    run_all(1, [flags, flags | FULL])
    assert "differ" not in capfd.readouterr().err
    run(flags | {"micro_batch_size": 3})
    assert "--micro-batch-size was 2 and is 3" in capfd.readouterr().err


def test_it_does_not_go_on_with_a_smaller_cp():
    with pytest.raises(InputError, match="--bitwise must keep --cp 2"):
        run(MODELS["awkward"] | {"cp": 2, "nproc_per_node": 1}, 1)


@given(st.lists(st.floats(-(2.0**60), 2.0**60, width=32), min_size=1, max_size=30), st.randoms())
def test_exact_sums_are_the_true_sum_in_any_order(values, draw):
    sums = ExactSums()
    first, second = (sums.terms(torch.tensor(x)).sum(dim=0) for x in (values, draw.sample(values, len(values))))
    assert torch.equal(first, second)
    largest = max(map(abs, values))
    assert abs(Fraction(sums.total(first).item()) - sum(map(Fraction, values))) <= largest * 2**-45 + 2**-80


@given(st.lists(st.integers(0, 15), max_size=4), st.integers(1, 1000))
def test_a_sum_of_squares_does_not_depend_on_where_the_shards_are_cut(cuts, length):
    values, sums, cpu = normal(length), ExactSums(), torch.device("cpu")
    bounds = sorted({0, length, *(min(64 * cut, length) for cut in cuts)})
    parts = sum(sums.squares([(a, values[a:b])], cpu) for a, b in pairwise(bounds))
    assert torch.equal(parts, sums.squares([(0, values)], cpu))
    assert sums.total(parts).item() == pytest.approx(values.double().square().sum().item(), rel=1e-6)


def test_an_exact_gradient_may_be_finished_into_its_own_memory():
    total, terms = torch.zeros(200_000, dtype=torch.float64), [normal(200_000, seed=seed) for seed in range(3)]
    for term in terms:
        add_exactly(total, term.clone(), GRADIENT_STEPS)
    finish_exactly(total, gradient := total.view(torch.float32)[:200_000], GRADIENT_STEPS)
    torch.testing.assert_close(gradient, sum(term.double() for term in terms).float(), rtol=2e-7, atol=1e-12)
