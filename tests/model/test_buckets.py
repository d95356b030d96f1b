"""The order in which gradients are reduced, for a mixture whose ranks hold different numbers of experts."""

import torch
from torch import nn

from anyshard.config.train import TrainConfig
from anyshard.layout.grid import Layout
from anyshard.layout.specs import place
from anyshard.model.tensors import model_tensors
from anyshard.state.buckets import group_into_buckets
from anyshard.state.param import Param
from tests.support.runs import AWKWARD

LAYOUT = Layout(dp=2, ep=2, layer_split=(8,))
MODEL = TrainConfig.from_dict(AWKWARD | {"num_layers": 8, "num_experts": 3, "moe_ffn_hidden_size": 4}).model
SPECS = model_tensors(MODEL.new_architecture(130, 17))


def early_buckets(rank):
    """Return the names in each bucket that is reduced during the backward pass."""
    slots = [place(spec, LAYOUT, LAYOUT.coordinate(rank)) for spec in SPECS.values()]
    params = [Param(nn.Parameter(torch.empty(0)), (slot,)) for slot in slots]
    groups = group_into_buckets(params, 1000, True, LAYOUT)
    return [[param.slots[0].name for param in members] for kind, members in groups if not kind.waits_for_step_end]


def test_ranks_with_fewer_experts_have_the_same_buckets():
    assert early_buckets(0) == early_buckets(1)


def test_no_bucket_waits_for_one_that_the_backward_pass_completes_later():
    buckets = early_buckets(0)
    assert [f"layers.{layer}.router.weight" for layer in reversed(range(8))] in buckets
    ends = [min(map(list(SPECS).index, names)) for names in buckets]
    assert ends == sorted(ends, reverse=True)
