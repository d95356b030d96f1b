"""LongRoPE switches by the length of each sequence, which gives what transformers gives for that sequence alone."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from anyshard import Generator, Sampling
from anyshard.alignment.batches import Dealer, Episode
from anyshard.inference import decoding
from tests.alignment.test_batches import replica
from tests.model.test_families import ONE_STEP, assert_matches_transformers, first_samples
from tests.support.alignment import save_chat_model, write_records
from tests.support.generation import REQUESTS
from tests.support.models import save_tiny_model
from tests.support.runs import run

SHORT = 7


@pytest.mark.parametrize("layout", [{}, pytest.param({"cp": 3, "micro_batch_size": 3}, marks=pytest.mark.slow)])
def test_short_and_long_rows_train_side_by_side(tmp_path, layout):
    model = save_chat_model(tmp_path / "model", "phi3", original_max_position_embeddings=SHORT)
    pairs = [{"prompt": "x" * length, "completion": "yz"} for length in (2, 4, 5, 6, 15)]
    flags = ONE_STEP | {"hf_model": str(tmp_path / "model"), "no_packing": True}
    flags["data_path"] = str(write_records(tmp_path / "pairs.jsonl", pairs))
    lengths = [int((sample.rows[0].segment_ids != 0).sum()) for sample in first_samples(flags)]
    assert {SHORT, SHORT + 1} <= set(lengths)

    def each_row_alone(tokens, forward=model.forward):
        rows = [forward(row[None, :length]).logits[0] for row, length in zip(tokens, lengths)]
        return SimpleNamespace(logits=torch.stack([F.pad(row, (0, 0, 0, tokens.shape[1] - len(row))) for row in rows]))

    model.forward = each_row_alone
    assert_matches_transformers(model, flags, run(flags | layout), tmp_path / "gradients")


@pytest.mark.parametrize(("slots", "prompt_tokens"), [(8, 100), (3, 4)])
def test_a_row_that_grows_long_is_computed_again(tmp_path, monkeypatch, slots, prompt_tokens):
    model = save_tiny_model("phi3", tmp_path, original_max_position_embeddings=SHORT)
    monkeypatch.setitem(decoding._PROMPT_TOKENS_PER_PASS, "cpu", prompt_tokens)
    # The last begins as the short ones do, and must not share their keys.
    requests = [*REQUESTS, dataclasses.replace(REQUESTS[4], tokens=[*REQUESTS[4].tokens, 4, 4])]
    with Generator.from_flags({"hf_model": tmp_path, "max_batch_size": slots}) as own:
        completions = own.generate(requests, Sampling(temperature=0))
    for request, completion in zip(requests, completions):
        for count, (token, log_prob) in enumerate(zip(completion.tokens, completion.log_probs)):
            with torch.no_grad():
                logits = model(torch.tensor([[*request.tokens, *completion.tokens[:count]]])).logits[0, -1]
            assert (token, log_prob) == pytest.approx(
                (logits.argmax().item(), logits.log_softmax(0).max().item()), abs=1e-4
            )


def test_short_and_long_episodes_share_no_prompt():
    episodes = [Episode([1, 2, 3, 4], [5] * length) for length in (1, 4, 5, 6, 2)]
    (batch,) = Dealer(1024, longest_short=(SHORT,)).batches(episodes, range(5), replica(0, 1))
    assert batch.segment_bounds.diff().tolist() == [3 + 1 + 4, 3 + 5 + 6, 3 + 2]
