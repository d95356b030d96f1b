"""Ranks that share the tokens of each row give the one-process run."""

import pytest
import torch

from drills.features import DECODER_TASKS, ENCODER_TASKS, model_folder, write_data
from tests.support.alignment import QUESTIONS, run_rl, save_chat_model, write_records
from tests.support.runs import AWKWARD, GPT2, assert_same_steps, run, run_all

SHORT = {"train_iters": 2, "split": "90,10", "eval_iters": 1, "adam_eps": 1e-5}
DROPOUT = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
MODELS = {
    "awkward": AWKWARD | SHORT,
    # No number of ranks divides five heads, so they take strips.
    "five heads": GPT2 | SHORT | DROPOUT | {"hidden_size": 20, "num_attention_heads": 5},
    "window": AWKWARD | SHORT | {"window_size": [4, 0], "reset_attention_mask": True, "reset_position_ids": True},
    "two tokens": AWKWARD | SHORT | {"seq_length": 2, "global_batch_size": 1},
}
FULL, SELECTIVE = {"recompute_granularity": "full"}, {"recompute_granularity": "selective"}
CASES = {
    3: [("awkward", {"cp": 3}), ("five heads", {"cp": 3, "fsdp": True} | FULL), ("two tokens", {"cp": 3})],
    4: [
        ("window", {"cp": 4, "micro_batch_size": 1, "activation_cpu_offload": True} | SELECTIVE),
        ("awkward", {"cp": 2, "tp": 2, "sequence_parallel": True}),
        ("two tokens", {"cp": 2, "tp": 2, "sequence_parallel": True}),
        ("five heads", {"cp": 2, "pp": 2, "pipeline_schedule": "zero-bubble", "micro_batch_size": 2}),
        ("window", {"cp": 2, "use_distributed_optimizer": True, "micro_batch_size": 3}),
    ],
}


@pytest.fixture(scope="module")
def alone():
    return dict(zip(MODELS, run_all(1, list(MODELS.values()))))


@pytest.mark.parametrize("processes", CASES)
def test_shared_rows_give_the_one_process_run(alone, processes):
    cases = CASES[processes]
    for (name, layout), got in zip(cases, run_all(processes, [MODELS[name] | layout for name, layout in cases])):
        expected, close = alone[name], {"msg": lambda text, layout=layout: f"{layout}: {text}"}
        assert got.steps[0]["cp"] == layout["cp"]
        assert_same_steps(got.steps, expected.steps)
        torch.testing.assert_close(got.validations, expected.validations, rtol=1e-4, atol=0, **close)
        torch.testing.assert_close(got.tensors(), expected.tensors(), rtol=1e-3, atol=1e-4, **close)


def test_every_kind_of_objective_reads_its_tokens_wherever_they_are(tmp_path):
    write_data(tmp_path)
    common = {"seq_length": 33, "global_batch_size": 3, "train_iters": 2, "lr": 1e-3, "quiet": True, "threads": 1}
    tasks = [("bloom", "prefix-lm"), ("llama", "each reply"), ("llama", "reward"), ("llama", "dpo")]
    configs = []
    for family, task in [*tasks, *(("bert", task) for task in ENCODER_TASKS)]:
        data, flags = (DECODER_TASKS | ENCODER_TASKS)[task]
        files = {"hf_model": model_folder(tmp_path, family), "data_path": tmp_path / f"{data}.jsonl"}
        configs.append(common | files | flags)
    for got, expected in zip(run_all(3, [config | {"cp": 3} for config in configs]), run_all(1, configs)):
        assert_same_steps(got.steps, expected.steps)


def test_ppo_generates_and_learns_with_shared_rows(tmp_path):
    save_chat_model(tmp_path / "policy")
    save_chat_model(tmp_path / "judge", head="SequenceClassification", num_labels=1, pad_token_id=1)
    prompts = write_records(tmp_path / "data.jsonl", [{"prompt": question} for question in QUESTIONS])
    flags = {"hf_model": tmp_path / "policy", "reward_model": tmp_path / "judge", "data_path": prompts}
    flags |= {"global_batch_size": 3, "train_iters": 2, "lr": 1e-3, "quiet": True, "threads": 1, "seq_length": 40}
    flags |= {"algorithm": "ppo", "max_new_tokens": 4, "input_key": "prompt"}
    (got,), (expected,) = run_rl(2, flags | {"cp": 2}), run_rl(1, flags)
    assert got.column("cp") == [2, 2]
    assert got.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
    assert got.column("reward") == pytest.approx(expected.column("reward"), abs=1e-4)


def test_with_too_few_ranks_the_run_says_so_and_goes_on(alone, capfd):
    assert_same_steps(run(MODELS["awkward"] | {"cp": 2, "nproc_per_node": 1}, 1).steps, alone["awkward"].steps)
    assert "--cp 2 becomes 1: it needs a multiple of 2 processes" in capfd.readouterr().err
