"""Tiny RL runs of several turns, whose rollouts are drawn ahead or elsewhere."""

from pathlib import Path

import pytest

import anyshard
from tests.support.alignment import QUESTIONS, save_chat_model, write_records

PACED = Path(__file__).parents[1] / "alignment" / "paced.py"


def lagging_flags(folder):
    save_chat_model(folder / "policy", num_hidden_layers=2, max_position_embeddings=256)
    records = [{"q": question, "orders": str(folder / "orders")} for question in QUESTIONS]
    flags = {"hf_model": folder / "policy", "data_path": write_records(folder / "prompts.jsonl", records)}
    flags |= {"input_key": "q", "apply_chat_template": True, "environment": f"{PACED}:Game", "max_turns": 3}
    flags |= {"max_new_tokens": 3, "samples_per_prompt": 2, "global_batch_size": 3, "train_iters": 5}
    flags |= {"lr": 3e-3, "lr_decay_style": "constant", "adam_eps": 1e-4, "rollout_lag": 1}
    return flags | {"quiet": True, "threads": 1, "device": "cpu"}


def orders_of(flags):
    return flags["data_path"].with_name("orders")


def records_of(config):
    records = []
    with anyshard.RlTrainer(config, [lambda _, record: records.append(record)]) as trainer:
        trainer.train()
    return records


def steps_of(config):
    return [record for record in records_of(config) if "loss" in record]


def assert_same_run(steps, expected, scored_by_a_model=False):
    """A reward model's scores are rounded as its layout has it. All other rewards must be equal."""
    assert steps, "no step was taken"
    for key in ("iteration", "lag", "completion_length", "consumed_samples"):
        assert [step[key] for step in steps] == [step[key] for step in expected], key
    rewards = [step["reward"] for step in expected]
    assert [step["reward"] for step in steps] == (pytest.approx(rewards, abs=1e-5) if scored_by_a_model else rewards)
    assert [step["kl"] is None for step in steps] == [step["kl"] is None for step in expected]
    for key in ("loss", "grad_norm", *(() if expected[0]["kl"] is None else ("kl",))):
        assert [s[key] for s in steps] == pytest.approx([s[key] for s in expected], rel=1e-3, abs=5e-6), key
