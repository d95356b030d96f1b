"""Generation and RL on a GPU."""

import pytest

from anyshard import Generator, Sampling
from tests.inference.test_session import TIGHT, converse
from tests.support.alignment import QUESTIONS, run_rl, save_chat_model, write_records
from tests.support.generation import REQUESTS, assert_greedy
from tests.support.lagging import lagging_flags
from tests.support.models import DECODERS, save_tiny_model

# A generator warns if a kernel or a graph falls back.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower (kernel takes|passes take) its place")]
GREEDY = Sampling(temperature=0)


@pytest.mark.parametrize("family", DECODERS)
def test_greedy_tokens_are_those_of_transformers(family, tmp_path):
    model = save_tiny_model(family, tmp_path)
    with Generator.from_flags({"hf_model": tmp_path, "device": "cuda"}) as generator:
        assert_greedy(model, REQUESTS, expected := generator.generate(REQUESTS, GREEDY))
    with Generator.from_flags({"hf_model": tmp_path, "device": "cuda", "bf16": True}) as generator:
        found = generator.generate(REQUESTS, GREEDY)
    assert [c.log_probs[0] for c in found] == pytest.approx([c.log_probs[0] for c in expected], abs=0.2)


@pytest.mark.parametrize("family", ["llama", "deepseek-v3", "qwen3.5"])
@pytest.mark.parametrize("release", [False, True])
def test_turns_over_a_cache_that_runs_out_or_is_given_back(family, release, tmp_path):
    model = save_tiny_model(family, tmp_path)
    with Generator.from_flags({"hf_model": tmp_path, "device": "cuda"} | TIGHT) as generator:
        assert_greedy(model, *converse(generator, release=release))


@pytest.mark.parametrize("apart", [0, 1])
def test_lagged_rollouts_of_several_turns_are_those_of_a_cpu(apart, tmp_path):
    flags = lagging_flags(tmp_path) | {"rollout_ranks": apart, "train_iters": 3}
    ours, expected = run_rl(1 + apart, flags | {"device": "cuda"}, flags)
    assert ours.column("reward") == expected.column("reward") and ours.column("lag") == [0, 1, 1]


@pytest.mark.parametrize(
    ("processes", "more"),
    [(1, {"algorithm": "grpo"}), (1, {"algorithm": "ppo"}), (1, {"algorithm": "online-dpo"}), (2, {"generator_tp": 2})],
    ids=str,
)
def test_rl_takes_the_step_that_a_cpu_takes(processes, more, tmp_path):
    save_chat_model(tmp_path / "model")
    (tmp_path / "reward.py").write_text("def reward(p, completions, r):\n    return [len(c) for c in completions]\n")
    prompts = write_records(tmp_path / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])
    flags = {"hf_model": tmp_path / "model", "data_path": prompts, "input_key": "prompt", "seq_length": 48}
    flags |= {"reward_function": f"{tmp_path}/reward.py:reward", "max_new_tokens": 6, "temperature": 0.8}
    flags |= {"global_batch_size": 3, "train_iters": 2, "lr": 1e-4, "adam_eps": 1e-4, "quiet": True} | more
    ours, expected = run_rl(processes, flags | {"device": "cuda"}, flags | {"device": "cpu"})
    assert ours.column("reward") == expected.column("reward") and max(ours.column("logprob_gap")) < 1e-3
    assert ours.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-3)
