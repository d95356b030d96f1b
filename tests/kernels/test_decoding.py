"""The kernels of generation against their plain twins, and paged attention against attention over whole rows."""

import pytest
import torch

from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import Segments
from anyshard.kernels import drawing, paging, reference
from anyshard.kernels.checks import Checker, packing_of
from anyshard.kernels.demands import Demands
from anyshard.kernels.mask import AttentionMask
from anyshard.kernels.paging import BLOCK, Pages, Scoring
from anyshard.kernels.triton import drawing as triton_drawing
from anyshard.kernels.triton import paged_attention as triton_paging
from tests.support.kernels import TOLERANCES, assert_close, normal

F32, BF16, SLOW = torch.float32, torch.bfloat16, pytest.mark.slow
LENGTHS = [150, 1, 33]


def scoring_of(kind, heads, device):
    by_head = torch.linspace(0.02, 0.7, heads, device=device)
    if kind == "plain":
        return Scoring(0.1)
    return Scoring(0.3, window=70, slopes=by_head, cap=2.0, sinks=4 * by_head - 1)


@pytest.mark.parametrize("fed", [[1, 1, 1], [37, 1, 33]], ids=["decoding", "prompts"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "width", "kind", "dtype"),
    [
        (6, 2, 13, 13, "everything", F32),
        pytest.param(2, 2, 64, 64, "plain", BF16, marks=SLOW),
        pytest.param(20, 1, 576, 512, "plain", F32, marks=SLOW),
        pytest.param(3, 1, 160, 128, "everything", torch.float16, marks=SLOW),
    ],
)
def test_paged_attention(device, monkeypatch, fed, heads, kv_heads, dim, width, kind, dtype):
    monkeypatch.setattr(triton_paging, "_MOST_SPLITS", 2 if kind == "everything" else 4)
    table = torch.randperm(30, generator=torch.Generator().manual_seed(0)).view(3, 10).int()
    slots = torch.cat([(own[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:n] for own, n in zip(table, LENGTHS)])
    query, keys = (
        normal(sum(LENGTHS), heads, dim).to(device, dtype),
        normal(480, kv_heads, dim, seed=1).to(device, dtype),
    )
    values = keys[..., :width] if width < dim else normal(480, kv_heads, dim, seed=2).to(device, dtype)
    scoring, packing = scoring_of(kind, heads, device), packing_of([Segments(1, n, 0) for n in LENGTHS], device)
    mask = AttentionMask(packing, **scoring._asdict())
    whole = reference.attention(query.float(), keys[slots].float(), values[slots].float(), mask)

    positions = torch.cat([torch.arange(length - count, length) for length, count in zip(LENGTHS, fed)])
    tokens = positions + torch.tensor([0, 150, 151]).repeat_interleave(torch.tensor(fed))
    bounds = torch.tensor([0, *fed]).cumsum(0).int().to(device) if max(fed) > 1 else None
    pages = Pages(table.to(device), positions.to(device), bounds, max(fed))
    for kernel in (paging.paged_attention, triton_paging.paged_attention):
        assert_close(kernel(query[tokens], keys, values, pages, scoring), whole[tokens], TOLERANCES[dtype])


@pytest.mark.parametrize("settings", [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.6, 40, 0.7), (2.0, 0, 0.1), (1.0, 0, 1e-60)])
def test_the_kernel_draws_the_tokens_of_its_twin(device, monkeypatch, settings):
    monkeypatch.setattr(triton_drawing, "_BLOCKS_AT_ONCE", 2)
    logits, keys = 2 * normal(4, 700).to(device)[:, :650], torch.tensor([1, -7, 2**31 - 1, 12345]).int().to(device)
    logits[1, [300, 600]] = 9
    logits[2, :280] = -torch.inf
    found, expected = triton_drawing.draw(logits, keys, *settings), drawing.draw(logits.clone(), keys, *settings)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [(0.0, 0, 1.0), (1.0, 5, 0.5)])
def test_logits_that_are_not_finite_give_an_id_of_the_vocabulary_and_no_log_probability(device, settings):
    logits = normal(3, 300).to(device)
    logits[0], logits[1, 7], logits[2, 290] = torch.nan, torch.nan, torch.inf
    tokens, log_probs = triton_drawing.draw(logits, torch.arange(3, device=device).int(), *settings).T
    assert ((tokens >= 0) & (tokens < 300)).all() and not log_probs.isfinite().any()


def test_the_check_at_start_up_finds_faults():
    model = Architecture(1, 24, 37, 6, 2, 4, 1000, 64, sliding_window=3)
    checker = Checker(Demands(model, BF16), torch.device("cpu"))

    def ignores_the_table(query, keys, values, pages, scoring):
        return paging.paged_attention(query, keys, values, pages._replace(table=pages.table.sort().values), scoring)

    def ignores_the_window(query, keys, values, pages, scoring):
        return paging.paged_attention(query, keys, values, pages, scoring._replace(window=None))

    assert checker.operation("paged_attention", paging.paged_attention) is None
    assert checker.operation("draw", drawing.draw) is None
    assert "differs" in checker.operation("paged_attention", ignores_the_table)
    assert "differs" in checker.operation("paged_attention", ignores_the_window)
    assert "differs" in checker.operation("draw", lambda *given: drawing.draw(*given[:-1], 1.0))
