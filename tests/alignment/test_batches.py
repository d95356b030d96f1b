from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from anyshard.alignment.batches import Dealer, Episode
from anyshard.data.microbatch import VISIBLE_UNTIL

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=5)


def replica(rank, dp, pp=1):
    dp = SimpleNamespace(rank=rank, size=dp)
    return SimpleNamespace(batch=dp, in_step=False, layout=SimpleNamespace(pp=pp), device=torch.device("cpu"))


def contexts(batch):
    """Yield what each scored token sees, and its label."""
    bounds = batch.segment_bounds.tolist()
    for place, label in zip(batch.scored.tolist(), batch.labels.tolist()):
        start = max(bound for bound in bounds if bound <= place)
        until = batch.extras.get(VISIBLE_UNTIL)
        seen = [at for at in range(start, place + 1) if until is None or place - start < until[at]]
        assert batch.positions[seen].tolist() == list(range(len(seen)))
        yield batch.tokens[seen].tolist(), label


@given(
    st.lists(st.tuples(TOKENS, TOKENS, TOKENS), min_size=1, max_size=5),
    st.builds(Dealer, st.integers(1, 30), st.none() | st.integers(1, 5), st.integers(1, 2)),
    st.integers(1, 3),
    st.integers(1, 2),
)
def test_every_drawn_token_is_scored_once_in_order_from_just_its_own_past(groups, dealer, dp, pp):
    episodes = [Episode(prompt, completion) for prompt, *completions in groups for completion in completions]
    numbers = range(len(episodes))
    batches = [batch for rank in range(dp) for batch in dealer.batches(episodes, numbers, replica(rank, dp, pp))]
    expected = [(prompt + drawn[:at], token) for prompt, drawn, *_ in episodes for at, token in enumerate(drawn)]
    assert [context for batch in batches for context in contexts(batch)] == expected
    assert [number for batch in batches for number in batch.episodes] == list(numbers)
    assert all(len(batch.episodes) % dealer.group == 0 for batch in batches)
    if dealer.most_episodes:
        assert all(len(batch.episodes) <= max(dealer.most_episodes, dealer.group) for batch in batches)
    elif dealer.group == 1:
        assert all(len(batch.tokens) <= dealer.most_tokens or len(batch.first_tokens) == 1 for batch in batches)


def test_a_prompt_and_the_start_that_prompts_share_are_computed_once():
    episodes = [Episode([*range(20), last, 7], [1, 2]) for last in (30, 31) for _ in range(4)]
    (batch,) = Dealer(1024).batches(episodes, range(8), replica(0, 1))
    assert len(batch.tokens) == 20 + 2 + 8 * 2
