"""Generating and scoring with a class of transformers, against that class's own `generate` and logits."""

import warnings

import pytest
import torch

import anyshard
from anyshard import Generator, Request, Sampling, stream_weights
from anyshard.inference.hosted.choice import hosted_model, way_of
from anyshard.inference.hosted.cohort import Cohort
from anyshard.inference.hosted.running import RunningBatch
from tests.support.alignment import rl_flags, run_rl, save_chat_model
from tests.support.hosted import decoder_types, tiny_model

LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 64 / 16},
}
CHANGES = {"phi3": LONG_ROPE, "gemma2": {"attn_logit_softcapping": 0.5}}
_IDS = torch.randint(3, 100, (40,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_IDS[:9], _IDS[9:10], _IDS[:9], _IDS[10:24], _IDS[24:33], _IDS[33:37], _IDS[:5]]
REQUESTS = [Request(prompt, seed, 7 - seed % 3 * 2) for seed, prompt in enumerate(PROMPTS)]
GREEDY, WARM = Sampling(temperature=0), Sampling(temperature=0.8)


def saved(model_type, root):
    module = tiny_model(model_type, **CHANGES.get(model_type, {}))
    module.save_pretrained(root / model_type)
    return module


def flags_of(folder, **flags):
    return {"hf_model": folder, "model_impl": "transformers", "threads": 1, "max_batch_size": 3, **flags}


def answers(generator):
    greedy, drawn = generator.generate(REQUESTS, GREEDY), generator.generate(REQUESTS, WARM)
    return greedy, drawn, generator.score([(prompt, each.tokens) for prompt, each in zip(PROMPTS, greedy)])


@torch.no_grad()
def assert_theirs(module, greedy, drawn, scores):
    def logits_at_each(prompt, tokens):
        # LongRoPE goes by the length so far.
        starts = (torch.tensor([[*prompt, *tokens[:at]]]) for at in range(len(tokens)))
        return torch.stack([module(input_ids=ids, use_cache=False).logits[0, -1] for ids in starts])

    for request, ours, warm, score in zip(REQUESTS, greedy, drawn, scores, strict=True):
        prompt, count = request.tokens, request.max_new_tokens
        logits = logits_at_each(prompt, ours.tokens)
        assert len(ours.tokens) == count and ours.tokens == logits.argmax(1).tolist()
        assert ours.log_probs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=2e-4)
        expected = (logits_at_each(prompt, warm.tokens) / 0.8).log_softmax(1)[range(count), warm.tokens]
        assert warm.log_probs == pytest.approx(expected.tolist(), abs=2e-4)
        logits = module(input_ids=torch.tensor([[*prompt, *ours.tokens[:-1]]]), use_cache=False).logits[0, -count:]
        assert score.log_probs == pytest.approx(logits.log_softmax(1)[range(count), ours.tokens].tolist(), abs=2e-4)


def interrupted(generator):
    """Return the tokens of requests that join one by one, while the cache is dropped and one is cancelled."""
    session, done = generator.session(WARM), {}
    tickets = [session.submit(request) for request in REQUESTS[:2]]
    long = [session.submit(Request(PROMPTS[3], seed, 30)) for seed in (0, 1)]
    done |= session.advance()
    session.cancel(long[0])
    tickets += [session.submit(request) for request in REQUESTS[2:]]
    done |= session.advance()
    session.release()
    while session.pending:
        done |= session.advance()
    assert long[0] not in done
    return [done[ticket].tokens for ticket in (*tickets, long[1])]


def kind_of_batch(generator):
    a = generator.architecture
    way = way_of(a.hosted, hosted_model(a).seq_length, False)
    return getattr(way.batch, "func", way.batch) if way.cached else None


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore:.*computes each sequence anew")
@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("cohere2", RunningBatch),
        ("lfm2", Cohort),
        ("rwkv", Cohort),
        *(slow(name, RunningBatch) for name in ("gemma2", "gpt_oss", "deepseek_v3", "gemma3n_text", "phi3", "opt")),
        *(slow(name, Cohort) for name in ("mamba2", "bloom", "llama4_text")),
        slow("recurrent_gemma", None),
    ],
)
def test_tokens_and_log_probabilities_are_those_of_the_class(tmp_path, model_type, kind):
    module = saved(model_type, tmp_path)
    with Generator.from_flags(flags_of(tmp_path / model_type)) as generator:
        greedy, drawn, scores = answers(generator)
        assert kind_of_batch(generator) is kind
        (long,) = generator.generate([Request(PROMPTS[3], 1, 30)], WARM)
        assert interrupted(generator) == [each.tokens for each in (*drawn, long)]
    assert_theirs(module, greedy, drawn, scores)
    ids = torch.tensor([PROMPTS[3]])
    theirs = module.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=7, do_sample=False, eos_token_id=None)
    assert greedy[3].tokens == theirs[0, ids.shape[1] :].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*computes each sequence anew")
def test_every_type_that_trains_generates_as_its_class_does(tmp_path, subtests):
    for model_type in sorted(set(decoder_types()) - {"cpmant", "dory", "gemma3n", "reformer"}):
        with subtests.test(model_type):
            module = saved(model_type, tmp_path)
            with Generator.from_flags(flags_of(tmp_path / model_type)) as generator:
                assert_theirs(module, *answers(generator))


LAYOUTS = [
    ("minimax_m2", {"tp": 2}),
    ("granitemoe", {"tp": 2}),
    ("cohere2", {"tp": 2}),
    ("cohere2", {"pp": 2, "layer_split": [1, 1, 1, 1], "pipeline_schedule": "interleaved"}),
    ("cohere2", {"cache_gib": 1e-9}),
    ("lfm2", {}),
    ("lfm2", {"pp": 2}),
]


def under_each_layout(root):
    results = []
    for model_type, layout in LAYOUTS:
        streamed = {}
        with Generator.from_flags(flags_of(root / model_type, **layout)) as generator:
            with warnings.catch_warnings(record=True, action="always") as heard:
                found = answers(generator)
            stream_weights(generator, lambda pairs, to=streamed: to.update({name: t.numpy() for name, t in pairs}))
        results.append((found, streamed, [str(each.message) for each in heard]))
    return results


@pytest.mark.slow
def test_no_layout_changes_the_answers_or_the_stream_of_weights(tmp_path):
    from safetensors.numpy import load_file

    modules = {name: saved(name, tmp_path) for name in dict(LAYOUTS)}
    first, second = anyshard.spawn(under_each_layout, 2, tmp_path)
    for (name, layout), (found, streamed, heard), (on_second, _, _) in zip(LAYOUTS, first, second):
        assert found == on_second
        assert_theirs(modules[name], *found)
        stored = load_file(tmp_path / name / "model.safetensors")
        assert streamed.keys() == stored.keys() and all((streamed[key] == stored[key]).all() for key in stored)
        assert any("without a pipeline" in text for text in heard) == (name == "lfm2" and "pp" in layout)


@pytest.mark.slow
def test_rl_goes_as_with_the_built_in_layers(tmp_path):
    save_chat_model(tmp_path / "policy")
    flags = rl_flags(tmp_path)
    hosted, ppo = flags | {"model_impl": "transformers"}, {"algorithm": "ppo", "lora_rank": 2, "lr": 1e-2}
    layouts = [{"fsdp": True, "generator_tp": 2}, {"tp": 2, "generator_pp": 2}]
    native, *ours, adapted, split = run_rl(
        2, flags, *(hosted | layout for layout in layouts), hosted | ppo, hosted | ppo | {"tp": 2}
    )
    for run, expected in (*((run, native) for run in ours), (split, adapted)):
        assert max(run.column("logprob_gap")) < 1e-4 and min(run.column("grad_norm")) > 0
        for key in ("reward", "kl", "loss", "grad_norm"):
            assert run.column(key) == pytest.approx(expected.column(key), rel=1e-4, abs=5e-6), key
