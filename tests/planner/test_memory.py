import dataclasses
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.architecture import Architecture, Lora, pattern_of
from anyshard.config.layers import Experts
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Speeds
from anyshard.cost.splits import split_layers
from anyshard.layout.grid import Layout
from anyshard.model.tensors import count_parameters
from anyshard.model.transformer import Transformer
from anyshard.pipeline.schedules import build_schedule
from anyshard.planner.choice import Choice, Recompute, stages_of
from anyshard.planner.job import Job
from anyshard.planner.memory import peak_holdings, rank_memory
from benchmarks.placing import placed_weights

MODEL = Architecture(6, 24, 48, 6, 2, 4, 132, 17, gated=True)


def memory_of(choice, architecture=MODEL, micro_batches=4, dtype="float32", **flags):
    job = Job(TrainConfig.from_dict(flags), Transformer(architecture, 17, dtype), 1)
    model = job.costs(Speeds(1, 1, 0), True, choice.layout.tp, choice.sequence_parallel, [1], ep=choice.layout.ep)
    stages = stages_of(model, choice.layout.layer_split, 1, choice.recompute)
    return list(rank_memory(model, choice, stages, micro_batches, on_cpu=True, runtime_bytes=0))


@pytest.mark.parametrize(
    ("name", "held"), [("1f1b", [4, 3, 2, 1]), ("gpipe", [19] * 4), ("zero-bubble", [4] * 4), ("varuna", [1] * 4)]
)
def test_schedules_hold_as_many_activations_as_their_papers_say(name, held):
    assert [max(kept + owed for kept, _, owed in peak_holdings(name, 4, 1, 19, rank)) for rank in range(4)] == held


@given(st.data(), st.sampled_from(["1f1b", "gpipe", "zero-bubble", "varuna"]), st.integers(1, 5), st.integers(1, 30))
def test_the_peaks_are_those_of_the_whole_action_list(data, name, pp, count):
    virtual = 1 if name == "varuna" else data.draw(st.integers(1, 3))
    sizes = data.draw(st.lists(st.integers(0, 50), min_size=3 * virtual, max_size=3 * virtual))
    for rank, actions in enumerate(build_schedule(name, pp, virtual, count)):
        holdings = peak_holdings(name, pp, virtual, count, rank)
        kinds, live, peak = {action.kind for action in actions}, {}, 0
        for kind, stage, micro_batch in actions:
            kept, inputs, owed = sizes[3 * (stage // pp) :][:3]
            after = {"F": inputs + kept * ("R" not in kinds), "R": inputs + kept, "B": owed * ("W" in kinds), "W": 0}
            live[stage, micro_batch] = after[kind]
            peak = max(peak, sum(live.values()))
        assert max(sum(n * size for n, size in zip(holding, sizes)) for holding in holdings) == peak


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("tp", "pp", "split"), [(1, 1, (6,)), (1, 1, (3, 3)), (2, 2, (5, 1)), (6, 2, (2, 1, 3, 0))])
def test_weights_are_the_boxes_that_a_rank_holds(tied, tp, pp, split):
    architecture, layout, elements = dataclasses.replace(MODEL, tied=tied), Layout(tp, pp, 1, split), Counter()
    for placed in placed_weights(architecture, layout):
        elements[placed.rank] += placed.box.numel
    expected = [4 * max(elements[rank * tp + index] for index in range(tp)) for rank in range(pp)]
    assert [rank.weights for rank in memory_of(Choice(layout, 1), architecture)] == expected


def test_state_takes_the_bytes_per_parameter_of_megatrons_table():
    def per_parameter(shared, **workload):
        (rank,) = memory_of(Choice(Layout(1, 1, 4, (6,)), 1, zero=int(shared)), **workload)
        return (rank.weights + rank.gradients + rank.optimizer) / (rank.gradients / 4)

    assert [per_parameter(shared) for shared in (False, True)] == [16, 8 + 8 / 4]
    assert [per_parameter(shared, dtype="bfloat16") for shared in (False, True)] == [18, 6 + 12 / 4]
    assert per_parameter(False, optimizer="sgd") == 12


@pytest.mark.parametrize(("ep", "zero"), [(1, 1), (2, 0), (2, 1), (4, 1), (4, 3)])
def test_experts_are_held_and_sharded_by_fewer_ranks(ep, zero):
    kinds = pattern_of(["attention"], ["experts"])
    mixture = dataclasses.replace(MODEL, block_pattern=kinds, experts=Experts(8, 2, 10), mlp_bias=False)
    routed = 6 * 8 * 3 * 10 * 24
    others = count_parameters(mixture) - routed
    (rank,) = memory_of(Choice(Layout(1, 1, 4, (6,), ep=ep), 1, zero=zero), mixture)
    assert rank.optimizer == 8 * ((others + routed) / 4 if zero else others + routed / ep)
    if zero < 3:
        assert rank.weights == rank.gradients == 4 * (others + routed / ep)
    else:
        assert 4 * (others + routed) / 4 < rank.weights < 4 * (others + routed / ep)


def test_only_adapters_have_gradients_under_lora():
    adapted = dataclasses.replace(MODEL, lora=Lora(2, 4.0, targets=("query",)))
    assert memory_of(Choice(Layout(1, 1, 1, (6,)), 1), adapted)[0].gradients == 4 * 6 * (2 * 24 + 24 * 2)


@pytest.mark.parametrize(
    ("recompute", "kept", "working", "seconds"),
    [
        (Recompute(), 40, 3, 12),
        (Recompute("full"), 4, 13, 14),
        (Recompute("full", "uniform", 3), 2, 33, 14),
        (Recompute("full", "block", 1), 31, 13, 12.5),
    ],
)
def test_recomputation_trades_what_is_kept_for_a_forward_pass(recompute, kept, working, seconds):
    layer = LayerCost("layer", 1, 1, {1: PassCost(forward=1, backward=2, recompute=0.5, kept=10, working=3, output=1)})
    ((cost, *_),) = stages_of(ModelCost((layer,) * 4), (4,), 1, recompute)
    assert (cost.kept, cost.working, cost.forward + cost.backward) == (kept, working, seconds)


def test_sizes_between_and_beyond_the_known_ones():
    section = LayerCost("layer", 1, 1, {2: PassCost(forward=3), 4: PassCost(forward=5)})
    assert [section.at(size).forward for size in (1, 2, 3, 4, 8)] == [1.5, 3, 4, 5, 10]


def test_interleaved_stages_balance_whole_ranks():
    split = split_layers(12, 4, 0, 6, ranks=2)
    assert (sum(split[0::2]), sum(split[1::2]), split[-1]) == (9, 3, 0)
