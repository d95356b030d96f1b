"""What a loss can read of logits that exist only in chunks, against autograd on the whole of them."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from anyshard.comm.group import Group
from anyshard.kernels.eager.softmax import Softmax
from anyshard.kernels.logit_blocks import LogitBlocks
from anyshard.kernels.reference import REFERENCE, Products
from anyshard.layout.boxes import Box
from anyshard.layout.specs import Dim, Slot, TensorSpec
from anyshard.model.vocabulary import Logits, VocabParallelHead
from anyshard.state.param import Param
from tests.support.kernels import assert_close, normal

TOKENS, ROWS = 23, 45
LABELS = torch.arange(TOKENS) * 7 % ROWS


class CountedProducts(Products):
    calls = 0

    def multiply(self, a, b, bias=None):
        self.calls += 1
        return super().multiply(a, b, bias)


def make_head(rows=ROWS, width=8, seed=0, **settings):
    params = []
    for values in (normal(rows, width, seed=seed), normal(rows, seed=seed + 1)):
        spec = TensorSpec("w", tuple(map(Dim, values.shape)), "embedding")
        slot = Slot(spec, Box.whole(values.shape), range(values.numel()))
        params.append(Param(torch.nn.Parameter(values), (slot,), buffer=torch.full_like(values, torch.nan)))
    blocks = LogitBlocks(most_tokens=10, most_rows=16)
    kernels = dataclasses.replace(REFERENCE, products=CountedProducts(), softmax=Softmax, logit_blocks=blocks)
    return VocabParallelHead(*params, Group(), kernels, **settings)


def whole_logits(head, hidden):
    logits = head.scale * F.linear(hidden.double(), head.weight.parameter.double(), head.bias.parameter.double())
    return head.cap * torch.tanh(logits / head.cap) if head.cap else logits


def assert_same_loss(ours, expected, head, hidden):
    ours.backward()
    assert_close(ours, expected.float(), 1e-5)
    gradients = torch.autograd.grad(expected, [hidden, head.weight.parameter, head.bias.parameter])
    for got, wanted in zip([hidden.grad, head.weight.gradient, head.bias.gradient], gradients):
        assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("settings", [{}, {"scale": 0.6, "cap": 2.0}])
def test_several_readings_add_up_and_count_as_one_use(settings):
    head, hidden, factors = make_head(**settings), normal(TOKENS, 8, seed=5).requires_grad_(), normal(4, TOKENS)
    announced = []
    head.weight.on_gradient = lambda: announced.append(head.weight.gradient.clone())
    logits = Logits(head, hidden, LABELS)
    ours = logits.cross_entropies(factors[3], 1.0)[0].sum() + (logits.statistics(0.7, True) * factors[:3]).sum()

    exact = whole_logits(head, hidden)
    softened = torch.distributions.Categorical(logits=exact / 0.7)
    terms = [softened.log_prob(LABELS), (exact / 0.7).logsumexp(1), softened.entropy()]
    expected = (torch.stack([*terms, F.cross_entropy(exact, LABELS, reduction="none")]) * factors).sum()
    assert_same_loss(ours, expected, head, hidden)
    assert len(announced) == 1
    assert torch.equal(announced[0], head.weight.gradient)


def test_the_z_loss_costs_the_fused_cross_entropy_no_product():
    plain, head = make_head(), make_head()
    hidden, (weights, z_weights) = normal(TOKENS, 8, seed=5).requires_grad_(), normal(2, TOKENS)
    Logits(plain, hidden, LABELS).cross_entropies(weights, 4.0)
    terms, statistics = Logits(head, hidden, LABELS).cross_entropies(weights, 4.0, z_weights)
    exact = whole_logits(head, hidden)
    expected = weights * F.cross_entropy(exact, LABELS, reduction="none") + z_weights * exact.logsumexp(1) ** 2
    assert_same_loss(4 * (terms + z_weights * statistics[1] ** 2).sum(), 4 * expected.sum(), head, hidden)
    assert head.kernels.products.calls == plain.kernels.products.calls
