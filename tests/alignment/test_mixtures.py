"""Released kinds of mixtures under the other objectives, in RL, and streamed to an engine."""

import pytest
import torch
from safetensors.numpy import load_file

import anyshard
from anyshard import stream_weights
from tests.alignment.test_rl import assert_same_rl_steps
from tests.checkpoint.test_huggingface import assert_identical, load_strictly
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.models import save_tiny_model
from tests.support.runs import assert_same_steps, run_all

FAMILIES = ("deepseek-v3", "gpt-oss", "qwen2-moe")
QUIET = {"quiet": True, "threads": 1, "global_batch_size": 3, "train_iters": 2, "lr": 1e-3, "adam_eps": 1e-4}
pytestmark = pytest.mark.slow


def test_rl_with_experts_split_gives_the_one_process_run(tmp_path):
    """The steps' `logprob_gap` is small only if the generator has had every weight, the moving expert bias too."""
    flags = QUIET | {"data_path": write_records(tmp_path / "q.jsonl", [{"q": q} for q in QUESTIONS]), "input_key": "q"}
    flags |= {"reward_function": f"{REWARDS}:letters", "max_new_tokens": 4, "samples_per_prompt": 2}
    for family in FAMILIES:
        save_chat_model(tmp_path / family, family)
    cases = [
        ("deepseek-v3", {"moe_router_bias_update_rate": 0.05}, {"ep": 2, "generator_tp": 2}),
        ("gpt-oss", {"algorithm": "ppo", "lora_rank": 2, "lr": 1e-2}, {"ep": 2, "zero_stage": 3}),
        ("qwen2-moe", {"algorithm": "online-dpo"}, {"tp": 2, "ep": 2, "generator_pp": 2}),
    ]
    configs = [flags | {"hf_model": tmp_path / family} | settings for family, settings, _ in cases]
    split = run_rl(2, *(config | layout for config, (*_, layout) in zip(configs, cases)))
    for got, expected in zip(split, run_rl(1, *configs)):
        assert_same_rl_steps(got.steps, expected.steps)


def test_preferences_train_alike_with_experts_split_and_the_reward_model_exports(tmp_path):
    pairs = [{"prompt": question, "chosen": " the cat", "rejected": " a dog ran"} for question in QUESTIONS]
    flags = QUIET | {"data_path": write_records(tmp_path / "pairs.jsonl", pairs), "seq_length": 32}
    configs = []
    for family, objective in zip(FAMILIES, ("reward", "dpo", "reward")):
        save_chat_model(tmp_path / family, family)
        configs.append(flags | {"hf_model": tmp_path / family, "objective": objective})
    split = run_all(2, [config | {"ep": 2, "export_hf": tmp_path / f"out{n}"} for n, config in enumerate(configs)])
    for got, expected in zip(split, run_all(1, configs)):
        assert_same_steps(got.steps, expected.steps)
    scorer = load_strictly(tmp_path / "out0")
    assert type(scorer).__name__ == "DeepseekV3ForSequenceClassification"
    assert torch.equal(scorer.score.weight, split[0].tensors()["score.weight"])


def stream_each(root):
    streams = {}
    for family in FAMILIES:
        flags = QUIET | {"hf_model": root / family, "ep": 2, "mock_data": True, "seq_length": 8}
        with anyshard.Trainer(flags) as trainer:
            stream_weights(
                trainer.live_model, lambda pairs, to=family: streams.update({to: {k: t.numpy() for k, t in pairs}})
            )
    return streams


def test_the_stream_of_a_mixture_is_its_safetensors_file(tmp_path):
    for family in FAMILIES:
        save_tiny_model(family, tmp_path / family)
    streams, _ = anyshard.spawn(stream_each, 2, tmp_path)
    for family in FAMILIES:
        assert_identical(streams[family], load_file(tmp_path / family / "model.safetensors"))
