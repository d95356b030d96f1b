import dataclasses

import pytest
import torch

import anyshard
from anyshard import Generator, InputError, Request, Sampling
from anyshard.errors import TrainingError
from anyshard.inference import decoding, gathering, generator
from anyshard.kernels.eager.products import can_pack
from anyshard.model.embedding import Embedding
from tests.support.generation import REQUESTS, assert_greedy, assert_scored_alike
from tests.support.models import CLASSIC, save_tiny_model

GREEDY, WARM = Sampling(temperature=0), Sampling(temperature=0.7, top_k=20, top_p=0.9)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: (str(root / name), save_tiny_model(name, root / name)) for name in CLASSIC}


@pytest.fixture(scope="module")
def llama(models):
    with Generator.from_flags({"hf_model": models["llama"][0]}) as loaded:
        yield loaded


@pytest.mark.parametrize("name", CLASSIC)
def test_greedy_tokens_and_log_probs_are_those_of_transformers(models, name, monkeypatch):
    folder, model = models[name]
    monkeypatch.setattr(generator, "_PASSES_WORTH_PACKING", 1)
    with Generator.from_flags({"hf_model": folder}) as roomy:
        assert_greedy(model, REQUESTS, roomy.generate(REQUESTS, GREEDY))
    # Prompts in several parts, rows that wait and move, a cache that grows, and attention in several runs.
    monkeypatch.setitem(decoding._PROMPT_TOKENS_PER_PASS, "cpu", 6)
    monkeypatch.setitem(gathering._CALL_COST, "cpu", 5)
    monkeypatch.setattr(gathering, "_MOST_QUERIES_WITH_BIAS", 2)
    monkeypatch.setattr(generator, "_PASSES_WORTH_PACKING", 10**9)
    with Generator.from_flags({"hf_model": folder, "max_batch_size": 3}) as cramped:
        assert_greedy(model, REQUESTS, cramped.generate(REQUESTS, GREEDY))


def generate_each(cases):
    generator._PASSES_WORTH_PACKING, results = 15, []
    for flags in cases:
        with Generator.from_flags(flags | {"threads": 1}) as own:
            results.append(
                (own.generate(REQUESTS, GREEDY), own.generate(REQUESTS, WARM), own.generate(REQUESTS[1:2], WARM))
            )
            assert own.generate([], GREEDY) == []
    return results


@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        (3, [("llama", {"tp": 3}), ("bloom", {"tp": 3}), ("qwen2", {"pp": 3, "max_batch_size": 2}), ("gpt2", {})]),
        (
            4,
            [
                ("mistral", {"tp": 4, "sequence_parallel": True}),
                ("llama", {"tp": 2, "pp": 2, "layer_split": [0, 1, 1, 1], "max_batch_size": 2}),
                ("falcon-7b", {"pp": 2}),
            ],
        ),
    ],
)
def test_the_layout_changes_no_token(models, processes, cases):
    by_rank = anyshard.spawn(
        generate_each, processes, [{"hf_model": models[name][0], **flags} for name, flags in cases]
    )
    assert all(results == by_rank[0] for results in by_rank)
    for (name, _), (greedy, sampled, alone) in zip(cases, by_rank[0]):
        folder, model = models[name]
        assert_greedy(model, REQUESTS, greedy)
        assert_scored_alike(model, REQUESTS, sampled, WARM.temperature)
        with Generator.from_flags({"hf_model": folder}) as one:
            assert [c.tokens for c in sampled] == [c.tokens for c in one.generate(REQUESTS, WARM)]
        assert alone[0].tokens == sampled[1].tokens


def test_a_draw_depends_on_its_seed_and_not_on_its_neighbours(llama):
    requests = [Request([5, 9, 3], seed) for seed in (1, 2, 1, -(2**70))]
    together = [c.tokens for c in llama.generate(requests, Sampling(10))]
    assert together == [llama.generate([request], Sampling(10))[0].tokens for request in requests]
    assert together[0] == together[2] and len(set(map(tuple, together))) == 3


def test_a_stop_token_ends_its_row_and_is_kept(llama):
    free = llama.generate(REQUESTS, WARM)
    stop, streamed = free[0].tokens[3], [[] for _ in REQUESTS]
    stopped = llama.generate(REQUESTS, dataclasses.replace(WARM, stop_ids=[stop]), lambda i, t: streamed[i].append(t))
    for whole, cut in zip(free, stopped):
        expected = whole.tokens[: whole.tokens.index(stop) + 1] if stop in whole.tokens else whole.tokens
        assert (cut.tokens, cut.finished_by) == (expected, "stop" if stop in whole.tokens else "length")
    assert streamed == [completion.tokens for completion in stopped]
    assert {completion.finished_by for completion in stopped} == {"stop", "length"}


def test_what_prompts_have_in_common_is_computed_once(llama, monkeypatch):
    fed, embed = [], Embedding.forward
    monkeypatch.setattr(Embedding, "forward", lambda self, b, *more: fed.append(len(b.tokens)) or embed(self, b, *more))
    common = list(range(30))
    llama.generate([Request([*common, 40 + seed % 2, 7], seed) for seed in range(8)], Sampling(2))
    assert fed == [32 + 2 + 6, 8]


def test_generation_ends_with_the_context(models):
    folder, model = models["gpt2"]
    with Generator.from_flags({"hf_model": folder}) as gpt2:
        (completion,) = gpt2.generate([Request([3] * 60)], GREEDY)
    assert completion.finished_by == "length"
    assert_greedy(model, [Request([3] * 60, max_new_tokens=4)], [completion])


def test_a_cache_limit_below_one_row_still_finishes(models):
    folder, model = models["llama"]
    with Generator.from_flags({"hf_model": folder, "cache_gib": 0}) as tight:
        assert_greedy(model, REQUESTS[:2], tight.generate(REQUESTS[:2], GREEDY))


@pytest.mark.parametrize("flag", ["bf16", "fp16"])
def test_half_precision_stays_close(models, llama, flag):
    with Generator.from_flags({"hf_model": models["llama"][0], flag: True}) as half:
        found = half.generate(REQUESTS, GREEDY)
    expected = llama.generate(REQUESTS, GREEDY)
    assert [c.log_probs[0] for c in found] == pytest.approx([c.log_probs[0] for c in expected], abs=0.1)


@pytest.mark.skipif(not can_pack(torch.float32), reason="this processor packs no weights")
def test_weights_are_packed_only_once_enough_is_asked_of_them(llama):
    with llama.updating():
        matrices = [shard for shard in llama._parameters.params if len(shard.shape) == 2]
    for packed in (False, True):
        llama.generate([Request([1], max_new_tokens=20)], GREEDY)
        assert {shard.packed is not None for shard in matrices} == {packed}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([1] * 64), "prompt 2 has 64 tokens.*context of 64; shorten it"),
        (Request([]), "prompt 2 has no tokens"),
        (Request([1, 131]), "prompt 2 has the id 131"),
        (Request([-1, 3]), "prompt 2 has the id -1"),
        (Request([1], max_new_tokens=0), "asks for 0 new tokens"),
    ],
)
def test_a_bad_request_is_named(llama, request_, message):
    with pytest.raises(InputError, match=message):
        llama.generate([Request([1]), request_], GREEDY)


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_p": 0}, {"top_k": -1}, {"max_new_tokens": 0}])
def test_bad_sampling_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad)).replace("_", "-")):
        Sampling(**bad)


@pytest.mark.parametrize(("name", "head"), [("bert", None), ("llama", "SequenceClassification")])
def test_a_model_that_cannot_generate_is_refused(tmp_path, name, head):
    save_tiny_model(name, tmp_path, head, **({"num_labels": 1} if head else {}))
    with pytest.raises(InputError, match="cannot generate"):
        Generator.from_flags({"hf_model": tmp_path})


@pytest.mark.parametrize("sampling", [GREEDY, WARM])
def test_logits_that_are_not_finite_are_an_error(models, sampling):
    with Generator.from_flags({"hf_model": models["llama"][0]}) as broken:
        with broken.updating():
            next(held for held in broken.weights() if held.name == "final_norm.weight").tensor.fill_(torch.nan)
        with pytest.raises(TrainingError, match="not finite"):
            broken.generate(REQUESTS, sampling)


def generate_for_smollm(name, prompts, layout):
    with Generator.from_flags({"hf_model": name, **layout}) as own:
        requests = [Request(own.tokenizer.prompt_ids([{"role": "user", "content": text}])) for text in prompts]
        return [c.tokens for c in own.generate(requests, Sampling(48, temperature=0, stop_ids=own.tokenizer.stop_ids))]


@pytest.mark.slow
def test_smollm_answers_as_in_transformers_at_tp_2_and_pp_2():
    import transformers

    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is 2 + 2?", "Explain why the sky is blue.", "Hi"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(name), []
    for text in prompts:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        expected.append(
            model.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
        )
    for layout in ({"tp": 2}, {"pp": 2}):
        assert anyshard.spawn(generate_for_smollm, 2, name, prompts, layout) == [expected, expected]
