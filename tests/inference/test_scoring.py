import dataclasses
import random

import pytest

import anyshard
from anyshard import Generator, InputError, Request, Sampling
from anyshard.inference import scoring
from anyshard.inference.stops import Stops
from anyshard.model.embedding import Embedding
from tests.support import tokenizers
from tests.support.generation import PAIRS, assert_scores
from tests.support.models import DECODERS, save_tiny_model

QUICK = ("bloom", "gemma2", "qwen3_next")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tokenizers.write_tokenizer(tmp_path_factory.mktemp("llama"))
    model = save_tiny_model("llama", folder, vocab_size=tokenizers.VOCAB_SIZE)
    with Generator.from_flags({"hf_model": str(folder)}) as generator:
        yield str(folder), model, generator


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DECODERS])
def test_scores_are_those_of_transformers(name, tmp_path):
    model = save_tiny_model(name, tmp_path)
    with Generator.from_flags({"hf_model": str(tmp_path)}) as generator:
        greedy = generator.generate([Request([5, 9, 3])], Sampling(6, temperature=0))[0].tokens
        pairs = [*PAIRS, ([5, 9, 3], [*greedy[:4], greedy[4] ^ 1])]
        scores = generator.score(pairs)
    assert_scores(model, pairs, scores)
    assert scores[-1].greedy == [True] * 4 + [False]


def score_each(cases, pairs):
    scoring._TOKENS_PER_PASS["cpu"], scoring._MOST_LOGITS["cpu"], scoring._BATCHES_PER_ROUND = 12, 400, 2
    results = []
    for flags in cases:
        with Generator.from_flags(flags | {"threads": 1}) as generator:
            results.append((generator.score(pairs), generator.score(pairs[:1]), generator.score([])))
    return results


def test_the_layout_changes_no_score(llama):
    folder, model, generator = llama
    # Its likeliest tokens lie in both ranks' rows of the vocabulary.
    pairs = [*PAIRS, ([7], generator.generate([Request([7])], Sampling(20, temperature=0))[0].tokens)]
    layouts = [{"tp": 2}, {"pp": 2, "layer_split": [0, 1, 1, 1]}, {}]
    by_rank = anyshard.spawn(score_each, 2, [{"hf_model": folder, **flags} for flags in layouts], pairs)
    assert by_rank[0] == by_rank[1]
    for scores, one, none in by_rank[0]:
        assert_scores(model, [*pairs, pairs[0]], scores + one + none)


def test_choices_share_their_context(llama, monkeypatch):
    fed, embed = [], Embedding.forward
    monkeypatch.setattr(Embedding, "forward", lambda self, b, *more: fed.append(len(b.tokens)) or embed(self, b, *more))
    llama[2].score([(range(30), [40 + choice % 4, 7]) for choice in range(8)])
    assert fed == [29 + 4 * 2]


def test_texts_are_scored_with_the_tokens_of_the_whole(llama):
    _, model, generator = llama
    encode, end = generator.tokenizer.encode, generator.tokenizer.eos_id
    scores = generator.score([("in ", "the inn"), ("", "an")])
    assert_scores(model, [(encode("in"), encode(" the inn")), ([end], encode("an"))], scores)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([], [1]), "pair 2 has no context"),
        (([1], [999]), "pair 2 has the id 999"),
        (([1] * 60, [2] * 6), "pair 2 has 66 tokens"),
        (("a", [1]), "both texts or both ids"),
        ("ab", "both texts or both ids"),
    ],
)
def test_a_bad_pair_is_refused(llama, pair, message):
    with pytest.raises(InputError, match=message):
        llama[2].score([([1] * 60, [2] * 5), pair])


def test_a_stop_string_ends_its_row_with_the_token_that_completes_it(llama):
    generator, sampling = llama[2], Sampling(30)
    requests, decode = [Request([5, 9], seed) for seed in range(6)], llama[2].tokenizer.decode
    free = generator.generate(requests, sampling)
    spans = (decode(free[0].tokens[at : at + 2]) for at in range(3, 28))
    stop = next(text for text in spans if "\ufffd" not in text)
    stopped = generator.generate(requests, dataclasses.replace(sampling, stop_strings=[stop, decode([5, 9])]))
    for whole, cut in zip(free, stopped):
        end = next((n for n in range(31) if stop in decode(whole.tokens[:n])), None)
        assert (cut.tokens, cut.finished_by) == (whole.tokens[:end], "stop" if end else "length")
    assert {completion.finished_by for completion in stopped} == {"stop", "length"}


def test_stop_strings_are_found_across_tokens_and_bytes(llama):
    tokenizer, draw = llama[2].tokenizer, random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(["the", " ", "\n", "é", "語", "<|im_end|>", "a"], k=14))
        start = draw.randrange(len(text))
        stop, ids = text[start : start + draw.randint(1, 9)], tokenizer.encode(text)
        stops = Stops(Sampling(stop_strings=[stop]), tokenizer)
        found = next(n for n in range(1, len(ids) + 1) if stops.end([*ids, *ids[:n]], n))
        assert stop in tokenizer.decode(ids[:found]) and stop not in tokenizer.decode(ids[: found - 1])


@pytest.mark.parametrize("strings", ["END", [""], [3]])
def test_bad_stop_strings_are_refused(strings):
    with pytest.raises(InputError, match="stop strings"):
        Sampling(stop_strings=strings)
