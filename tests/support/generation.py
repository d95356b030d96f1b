"""Generators of tiny models, and what transformers says of their output."""

import pytest
import torch

from anyshard import Request

PROMPTS = [[5, 9, 3], [7], list(range(20, 43)), [5, 9, 3], [5, 9, 3, 8, 1, 100, 2], [5, 9], list(range(20, 31))]
LIMITS = [9, 12, 4, 1, 7, 10, 6]
REQUESTS = [Request(prompt, seed, limit) for seed, (prompt, limit) in enumerate(zip(PROMPTS, LIMITS))]
PAIRS = [(prompt, [130, 4, 66, 0, 17][:count]) for prompt, count in zip(PROMPTS, [2, 5, 1, 4, 3, 0, 5])]
PAIRS += [PAIRS[0], (PROMPTS[2], [8, 9])]


def logits_behind(model, request, completion):
    """Return transformers' logits for each new token, from one pass without a cache."""
    with torch.no_grad():
        return model(torch.tensor([[*request.tokens, *completion.tokens]])).logits[0, len(request.tokens) - 1 : -1]


def assert_scored_alike(model, requests, completions, temperature=1.0):
    assert len(completions) == len(requests)
    for request, completion in zip(requests, completions):
        log_probs = (logits_behind(model, request, completion) / temperature).log_softmax(-1)
        expected = log_probs.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def assert_greedy(model, requests, completions):
    assert_scored_alike(model, requests, completions)
    for request, completion in zip(requests, completions):
        assert completion.tokens == logits_behind(model, request, completion).argmax(-1).tolist()
        assert len(completion.tokens) == request.max_new_tokens


def assert_scores(model, pairs, scores):
    assert len(scores) == len(pairs)
    for (context, continuation), score in zip(pairs, scores):
        with torch.no_grad():
            fed = torch.tensor([[*context, *continuation[:-1]]])
            log_probs = model(fed).logits[0, len(context) - 1 :].log_softmax(-1)
        expected = [log_probs[at, token].item() for at, token in enumerate(continuation)]
        assert score.log_probs == pytest.approx(expected, abs=1e-4)
        assert score.greedy == [log_probs[at].argmax().item() == token for at, token in enumerate(continuation)]
