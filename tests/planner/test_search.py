import dataclasses
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.cli.main import main
from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.layers import Experts
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Link, Machine, Speeds
from anyshard.cost.splits import partition
from anyshard.layout.grid import Layout
from anyshard.model.transformer import Transformer
from anyshard.planner.candidates import Fixed
from anyshard.planner.choice import Choice, Recompute
from anyshard.planner.choose import choose_layout
from anyshard.planner.job import Job
from anyshard.planner.machines import gpu_machine
from anyshard.planner.search import NothingFitsError, search
from anyshard.planner.timing import Predictor

FREE = Link.plain(0.0, 1e30)
AWKWARD = Architecture(5, 24, 37, 6, 2, 4, 131, 17)
LLAMA_7B = Architecture(32, 4096, 11008, 32, 32, 128, 32000, 4096, gated=True, activation="silu", tied=False)


def machine(memory=1e12, within=FREE, between=FREE, per_host=None):
    return Machine("test", False, Speeds(1, 1, 0), 0, 0, within, between, per_host, rank_memory_bytes=int(memory))


def layer(seconds=1.0, parameters=100, weights=0.0):
    """Each pass costs a tenth of a sample besides its samples."""
    passes = {
        n: PassCost(t, 2 * t, t, weights * t, kept=1000 * n, deferred=1000 * n, output=10 * n)
        for n in (1, 2, 4, 8)
        for t in [seconds * (n + 0.1)]
    }
    return LayerCost("layer", parameters, parameters, passes)


def only(model):
    return lambda tp, cp, devices: [model] * (tp == cp == 1)


def test_a_step_adds_up_compute_sums_and_the_update():
    model = ModelCost((layer(),) * 2, update_seconds=0.5, norm_seconds=0.25)
    cpu = dataclasses.replace(machine(within=Link.plain(0.0, 100.0)), on_cpu=True, cores=2)
    predictor, choice = Predictor(model, cpu, 2, 4), Choice(Layout(1, 1, 2, (2,)), 1)
    compute, norm = 2 * 2 * 3 * 1.1, 100 * 0.25
    assert predictor.seconds(choice) == pytest.approx(compute + 800 / 100 + norm + 200 * 0.5)
    shared = dataclasses.replace(choice, zero=1)
    assert predictor.seconds(shared) == pytest.approx(compute + 2 * 400 / 100 + norm + 100 * 0.5)
    one_core = Predictor(model, dataclasses.replace(cpu, cores=1), 2, 4)
    assert one_core.seconds(choice) == pytest.approx(2 * predictor.seconds(choice))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "varuna", "gpipe"])
def test_long_schedules_are_extended_without_error_and_the_bound_holds(schedule):
    model = ModelCost((*(layer(weights=0.8),) * 7, layer(1.7, weights=0.8)), tied=50, update_seconds=0.001)
    split = (1,) * 8 if schedule == "interleaved" else (2, 3, 1, 2)
    for batch in (1, 6, 1201):
        predictor = Predictor(model, machine(within=Link.plain(0.3, 1000.0)), 4, batch)
        choice = Choice(Layout(1, 4, 1, split), 1, schedule)
        assert predictor.seconds(choice) == pytest.approx(predictor.timeline(choice).seconds, rel=0.005)
        assert predictor.least_seconds(choice) <= predictor.seconds(choice) * (1 + 1e-9)


@pytest.mark.parametrize("memory", [1e9, 20_000, 12_000, 8_000])
def test_the_search_finds_what_trying_everything_finds(memory, monkeypatch):
    monkeypatch.setattr("anyshard.planner.memory._nccl_buffers", lambda *_: 0)
    model, hardware = ModelCost((layer(weights=0.7),) * 6), machine(memory, Link.plain(0.05, 2000.0))
    predictor, best = Predictor(model, hardware, 2, 8), {}
    recomputations = [Recompute(), *(Recompute("full", "block", n) for n in range(1, 7))]
    splits = [split for n in (1, 2, 4) for split in itertools.product(range(1, 7), repeat=n) if sum(split) == 6]
    for split, size, shared, recompute in itertools.product(splits, (1, 2, 4, 8), (False, True), recomputations):
        pp = min(len(split), 2)
        for schedule in ["1f1b", "gpipe", "zero-bubble", "varuna"] if len(split) == 2 else ["1f1b"]:
            choice = Choice(Layout(1, pp, 2 // pp, split), size, schedule, shared, False, recompute)
            if predictor.memory(choice).total <= memory:
                best[pp] = min(best.get(pp, 1e9), predictor.seconds(choice))
    plans = search(only(model), hardware, 8, 2)
    assert {plan.choice.layout.pp: plan.step_seconds for plan in plans} == pytest.approx(best, rel=0.03)
    assert all(plan.memory.total <= memory for plan in plans)
    assert [plan.step_seconds for plan in plans] == sorted(plan.step_seconds for plan in plans)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_a_partition_has_the_smallest_largest_part(costs, parts):
    def largest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    parts = min(parts, len(costs))
    split = partition(costs, parts)
    assert len(split) == parts and sum(split) == len(costs) and min(split) > 0
    every = itertools.combinations(range(1, len(costs)), parts - 1)
    assert largest(itertools.accumulate(split[:-1])) == min(map(largest, every))


def test_a_slow_network_gets_the_pipeline_and_a_fast_one_the_replicas():
    def best(gb_per_second):
        hardware = dataclasses.replace(gpu_machine("a100", "bfloat16"), between=Link.plain(1e-4, gb_per_second * 1e9))
        return (
            Job(TrainConfig(), Transformer(LLAMA_7B, 4096, "bfloat16"), 64).plans(hardware, 16, None)[0].choice.layout
        )

    slow, fast = best(0.05), best(100)
    assert slow.pp > 1 and slow.tp * slow.dp <= 8 < fast.tp * fast.dp


def test_less_memory_costs_time_until_nothing_fits_and_the_error_says_why():
    job, hardware = Job(TrainConfig(), Transformer(LLAMA_7B, 4096, "bfloat16"), 16), gpu_machine("h100", "bfloat16")
    roomy, tight = (job.plans(hardware.limited_to(gib), 4, None)[0] for gib in (80, 32))
    assert tight.memory.total <= 32 << 30 < roomy.memory.total and tight.step_seconds > roomy.step_seconds
    with pytest.raises(NothingFitsError, match=r"nothing fits in 20 GiB .* needs 3\d\.?\d* GiB \(weights .*optimizer"):
        job.plans(hardware.limited_to(20), 4, None, Fixed(may_offload=False))
    offloading = job.plans(hardware.limited_to(20), 4, None)[0]
    assert offloading.choice.optimizer_offload and not tight.choice.optimizer_offload
    assert offloading.memory.total <= 20 << 30 and offloading.step_seconds > roomy.step_seconds
    with pytest.raises(NothingFitsError, match=r"nothing fits in 8 GiB .* offloaded, needs"):
        job.plans(hardware.limited_to(8), 4, None)


def test_an_8b_model_fits_eight_cards_at_128k_tokens_by_sharing_its_rows():
    llama = dataclasses.replace(LLAMA_7B, ffn_hidden_size=14336, num_kv_heads=8, vocab_size=128256)
    job = Job(TrainConfig(), Transformer(llama, 131072, "bfloat16"), 8)
    (plan,) = job.plans(gpu_machine("h100", "bfloat16"), 8, None, Fixed(tp=1, pp=1), top=1)
    assert plan.choice.layout.cp > 1 and plan.choice.zero and not plan.choice.optimizer_offload
    assert plan.memory.total < 72 << 30


def test_a_405b_model_fits_16384_cards_without_a_pipeline_by_sharing_its_weights():
    llama = Architecture(126, 16384, 53248, 128, 8, 128, 128256, 8192, gated=True, activation="silu", tied=False)
    job = Job(TrainConfig(), Transformer(llama, 8192, "bfloat16"), 2048)
    (plan,) = job.plans(gpu_machine("h100", "bfloat16"), 16384, None, Fixed(tp=8, pp=1), top=1)
    assert (plan.choice.layout.world_size, plan.choice.zero, plan.choice.optimizer_offload) == (16384, 3, False)
    assert plan.memory.total < 72 << 30


def test_what_is_fixed_stays():
    job = Job(TrainConfig(), Transformer(LLAMA_7B, 2048, "bfloat16"), 64)
    fixed = Fixed(pp=2, micro_batch_size=2, schedule="gpipe", zero=(0,), recompute=Recompute("full"))
    choices = [plan.choice for plan in job.plans(gpu_machine("h100", "bfloat16"), 8, None, fixed)]
    assert {choice.layout.tp for choice in choices} == {1, 2, 4}
    kept = {(c.layout.pp, c.micro_batch_size, c.schedule, c.zero, c.recompute) for c in choices}
    assert kept == {(2, 2, "gpipe", False, Recompute("full"))}


@pytest.mark.parametrize(("devices", "batch", "used"), [(1, 7, 1), (3, 7, 3), (7, 7, 7), (11, 7, 10), (7, 1, 6)])
def test_the_chosen_flags_use_all_the_devices_that_a_layout_can(devices, batch, used):
    given = TrainConfig.from_dict({"pp": 2, "layer_split": "4,1", "recompute_activations": True, "device": "cpu"})
    flags = choose_layout(Job(given, Transformer(AWKWARD, 17), batch), devices)
    parallel = given.replace(**flags).parallel
    assert parallel.nproc_per_node == Transformer(AWKWARD, 17).layout(parallel, used).world_size == used
    assert parallel.recompute is None and flags == choose_layout(Job(given, Transformer(AWKWARD, 17), batch), devices)


def test_the_start_up_summary_and_the_planner_agree_on_memory():
    job = Job(TrainConfig(), Transformer(LLAMA_7B, 2048, "bfloat16"), 16)
    for plan in job.plans(gpu_machine("a100", "bfloat16"), 4, None):
        assert job.memory(plan.choice, on_cpu=False)[0] == pytest.approx(plan.memory.total, 1e-3)


@pytest.mark.parametrize("top", [1, 3])
def test_the_few_best_plans_are_those_of_the_whole_search(top):
    job, hardware = Job(TrainConfig(), Transformer(LLAMA_7B, 4096, "bfloat16"), 96), gpu_machine("h100", "bfloat16")
    assert job.plans(hardware, 24, None, top=top) == job.plans(hardware, 24, None)[:top]


def test_a_mixture_gets_expert_parallelism_where_tokens_are_cheaper_to_move_than_gradients():
    qwen = Architecture(24, 2048, 6144, 32, 4, 128, 151936, 4096, gated=True, activation="silu", mlp_bias=False)
    qwen = dataclasses.replace(qwen, block_pattern=pattern_of(["attention"], ["experts"]), experts=Experts(128, 8, 768))

    def best(batch, devices, ep=None):
        job = Job(TrainConfig(), Transformer(qwen, 4096, "bfloat16"), batch)
        (plan,) = job.plans(gpu_machine("h100", "bfloat16"), devices, None, Fixed(tp=1, pp=1, ep=ep), top=1)
        assert job.memory(plan.choice, on_cpu=False)[0] == pytest.approx(plan.memory.total, 1e-3)
        return plan

    assert best(8, 8).choice.settings()["expert_model_parallel_size"] == 8
    assert best(8, 8).step_seconds < best(8, 8, ep=1).step_seconds
    assert best(256, 16).choice.layout.ep < 16 == best(256, 16, ep=16).choice.layout.ep


def test_a_plans_flags_keep_the_span_of_a_balancing_loss(capsys):
    line = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --vocab-size 9 --num-experts 4"
    assert main(["plan", *line.split(), "--moe-aux-loss-coeff", "0.1", "--devices", "1", "--json"]) == 0
    (plan,) = json.loads(capsys.readouterr().out)
    assert plan["micro_batch_size"] > 1 and plan["flags"][-2:] == ["--moe-aux-loss-samples", "1"]
