"""Muon's matrices are each dealt out once, evenly, and in rounds of bounded size."""

import random
from collections import Counter

import pytest

from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.train import TrainConfig
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout
from anyshard.model.tensors import model_tensors
from anyshard.optim import sharing
from anyshard.optim.groups import muon_tensors
from anyshard.optim.matrices import stacks_of
from tests.support.runs import AWKWARD

MUON = OptimizerConfig("muon")


def stacks_for(**flags):
    architecture = TrainConfig.from_dict(AWKWARD | flags).model.new_architecture(131, 17)
    return stacks_of(muon_tensors(MUON, model_tensors(architecture).values()), MUON)


def work_of(shared):
    return [sum(len(experts) * stack.flops for jobs in own for stack, experts in jobs) for own in shared]


@pytest.mark.parametrize("seed", range(20))
def test_each_matrix_goes_to_one_of_its_holders_in_a_round_of_bounded_size(seed, monkeypatch):
    draw = random.Random(seed)
    tp, pp, dp, limit = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 4), draw.choice([1, 3000, 10**6])
    ep = draw.choice([ep for ep in range(1, 6) if tp * dp % ep == 0])
    layout = Layout(tp, pp, dp, tuple(len(share(5, pp, stage)) for stage in range(pp)), ep=ep)
    stacks = stacks_for(num_experts=draw.randint(5, 20), moe_layer_freq=draw.randint(1, 3))
    monkeypatch.setattr(sharing, "ROUND_ELEMENTS", limit)
    dealt = Counter()
    for rank, rounds in enumerate(sharing.share_out(stacks, layout)):
        at = layout.coordinate(rank)
        for jobs in rounds:
            assert sum(job.elements for job in jobs) <= limit or [len(job.experts) for job in jobs] == [1]
            for stack, experts in jobs:
                dealt.update((stack, expert) for expert in experts)
                assert at.pp in stack.specs[0].holders(layout)
                assert not stack.of_experts or set(experts) <= set(stack.specs[0].box(layout, at).along(0))
    assert dealt == Counter((stack, expert) for stack in stacks for expert in range(stack.experts))


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ({}, Layout(2, 2, 4, (16, 16))),
        ({"num_experts": 128, "moe_ffn_hidden_size": 768}, Layout(1, 2, 24, (16, 16), ep=8)),
        ({"num_experts": 60, "moe_ffn_hidden_size": 1408}, Layout(2, 1, 4, (32,), ep=8)),
    ],
)
def test_the_work_of_a_real_model_is_shared_evenly(flags, layout):
    sizes = {"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32}
    stacks = stacks_for(**sizes, **flags, num_query_groups=8)
    shared = sharing.share_out(stacks, layout)
    work = work_of(shared)
    # No matrix is split, so one of them is as close as ranks can be sure to come.
    assert max(work) - min(work) <= max(stack.flops for stack in stacks)


def test_the_rank_with_a_large_dense_matrix_takes_fewer_experts():
    stacks = stacks_for(num_layers=2, ffn_hidden_size=2000, num_experts=128, moe_ffn_hidden_size=24, moe_layer_freq=2)
    work = work_of(sharing.share_out(stacks, Layout(dp=2, layer_split=(2,))))
    assert max(work) - min(work) <= max(stack.flops for stack in stacks if stack.of_experts)
