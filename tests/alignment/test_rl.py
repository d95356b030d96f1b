"""Whole RL runs: layouts, resuming, learning and bad input."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.alignment import algorithms
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.alignment import QUESTIONS, REWARDS, rl_flags, run_rl, save_chat_model, write_records
from tests.support.models import save_tiny_model
from tests.support.runs import as_argv, assert_identical, assert_same_steps, join_boxes, read_records, read_steps


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rl")
    save_chat_model(folder / "policy", attention_dropout=0.2)
    save_chat_model(folder / "scorer", head="SequenceClassification", seed=1, num_labels=1, num_hidden_layers=2)
    return rl_flags(folder) | {"temperature": 0.7}


def variants(flags):
    scored = flags | {"reward_function": None, "reward_model": flags["hf_model"].with_name("scorer")}
    return {
        "grpo": flags | {"top_k": 5, "minibatches": 2, "rollout_epochs": 2, "valid_data_path": flags["data_path"]},
        "ppo": scored | {"algorithm": "ppo", "top_p": 0.8, "value_lr": 3e-3, "apply_chat_template": True},
        "online-dpo": flags | {"algorithm": "online-dpo"},
        "lora": flags | {"algorithm": "ppo", "lora_rank": 2, "lr": 1e-2},
    }


@pytest.fixture(scope="module")
def alone(flags):
    return dict(zip(variants(flags), run_rl(1, *variants(flags).values())))


def assert_same_rl_steps(steps, expected):
    for key in ("reward", "kl", "completion_length", "loss", "grad_norm", "value_loss", "value_grad_norm"):
        if key in expected[0]:
            assert [s[key] for s in steps] == pytest.approx([s[key] for s in expected], rel=1e-4, abs=5e-6), key
    assert max(step["logprob_gap"] for step in steps) < 1e-4


LAYOUTS = {
    1: [(name, {"micro_batch_size": 1}) for name in ("grpo", "online-dpo")],
    2: [
        ("grpo", {"pp": 2, "generator_tp": 2, "reference_tp": 1}),
        ("ppo", {"tp": 2, "sequence_parallel": True, "generator_pp": 2, "value_pp": 2, "reward_tp": 1}),
        ("online-dpo", {"use_distributed_optimizer": True, "reference_pp": 2}),
        ("lora", {"pp": 2, "pipeline_schedule": "zero-bubble", "recompute_granularity": "full", "generator_tp": 1}),
    ],
    4: [
        ("grpo", {"generator_tp": 4}),
        ("ppo", {"tp": 2, "pp": 2, "value_tp": 2, "generator_pp": 2, "reward_pp": 2}),
        ("lora", {"tp": 2, "reference_pp": 2, "generator_tp": 2, "generator_pp": 2}),
    ],
}


@pytest.mark.slow
def test_policy_and_value_model_train_with_muon_and_resume(flags, tmp_path):
    config = variants(flags)["ppo"] | {"optimizer": "muon", "param_groups": "*.key.*:optimizer=adam"}
    (expected,), saving = run_rl(1, config), config | {"save": tmp_path}
    first, second = run_rl(2, saving | {"tp": 2, "value_pp": 2, "exit_interval": 1}, saving | {"fsdp": True})
    assert_same_rl_steps(first.steps + second.steps, expected.steps)


@pytest.mark.parametrize("processes", LAYOUTS)
def test_no_role_s_layout_changes_the_run(flags, alone, processes):
    cases = LAYOUTS[processes]
    for (name, _), got in zip(cases, run_rl(processes, *(variants(flags)[name] | layout for name, layout in cases))):
        assert_same_rl_steps(got.steps, alone[name].steps)
        assert got.validations == alone[name].validations
        torch.testing.assert_close(join_boxes(got.gradients), join_boxes(alone[name].gradients), atol=1e-4, rtol=1e-3)


def test_the_trainer_scores_tokens_as_they_were_drawn_while_the_policy_moves(alone):
    for run in alone.values():
        assert max(run.column("logprob_gap")) < 1e-4
        assert run.column("kl")[0] < 1e-9 < 1e-5 < run.column("kl")[-1]
        assert min(run.column("sync_seconds")) > 0
    assert alone["grpo"].column("clip_fraction")[0] > 0
    assert [record["iteration"] for record in alone["grpo"].validations] == [0, 3]


def test_the_gap_shows_a_generator_that_was_not_synced(flags):
    with anyshard.RlTrainer(flags) as trainer:
        trainer.step()
        trainer._recipe._supply._queue.sync = lambda slot: None
        assert trainer.step()["logprob_gap"] > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "olmo3", "smollm3", "granite"])
def test_the_later_dense_families_score_tokens_as_they_drew_them(flags, tmp_path, family):
    save_chat_model(tmp_path, family)
    (run,) = run_rl(1, flags | {"hf_model": tmp_path, "train_iters": 2, "algorithm": "ppo"})
    assert max(run.column("logprob_gap")) < 1e-4 < run.column("grad_norm")[-1]


@pytest.mark.parametrize("family", ["mistral", "bloom", "gpt2"])
def test_shared_prompts_keep_windows_alibi_and_learned_positions(flags, tmp_path, family):
    save_chat_model(tmp_path, family)
    (run,) = run_rl(1, flags | {"hf_model": tmp_path, "train_iters": 1})
    assert run.column("logprob_gap")[0] < 1e-4


def test_a_resumed_run_has_its_policy_its_value_model_and_the_original_reference(flags, alone, tmp_path):
    names = ("ppo", "lora")
    saving = [variants(flags)[name] | {"save": tmp_path / name, "async_save": name == "ppo"} for name in names]
    run_rl(1, *(config | {"exit_interval": 2} for config in saving))
    for name in names:
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-copy")
    elsewhere = [config | {"save": f"{config['save']}-copy", "tp": 2, "value_pp": 2} for config in saving]
    for name, same, other in zip(names, run_rl(1, *saving), run_rl(2, *elsewhere)):
        assert_same_steps(same.steps, alone[name].steps[2:], rel=0)
        assert_identical(same.tensors(), alone[name].tensors())
        assert_same_rl_steps(other.steps, alone[name].steps[2:])
        assert main(["checkpoint", "verify", str(tmp_path / name)]) == 0
        assert not list((tmp_path / name / "iter_0000003/reference").glob("*.safetensors"))
    assert open_checkpoint(tmp_path / "ppo/iter_0000003/value").architecture.num_layers == 2


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_value_model_sends_the_whole_run_back(flags, alone, tmp_path, capsys, damage):
    config = variants(flags)["ppo"] | {"save": tmp_path, "save_interval": 1}
    run_rl(1, config | {"exit_interval": 2})
    file = tmp_path / "iter_0000002/value/optimizer-00000.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + (b"" if damage == "cut" else bytes([content[-1] ^ 1])))
    assert main(["checkpoint", "verify", str(tmp_path)]) == 2
    capsys.readouterr()
    (resumed,) = run_rl(1, config)
    assert str(file) in capsys.readouterr().err
    assert_same_steps(resumed.steps, alone["ppo"].steps[1:], rel=0)


def _relayout_midway(config):
    with anyshard.RlTrainer(config) as trainer:
        first = trainer.step()
        trainer.relayout(tp=2, pp=1)
        return [first, trainer.step(), trainer.step()]


def test_a_run_changes_its_layout_in_memory(flags, alone):
    steps = anyshard.spawn(_relayout_midway, 2, variants(flags)["lora"] | {"pp": 2})[0]
    assert_same_rl_steps(steps, alone["lora"].steps)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "online-dpo"])
def test_each_algorithm_raises_the_held_out_reward(flags, tmp_path, algorithm):
    save_chat_model(tmp_path, stop_ids=0, num_hidden_layers=1)
    held_out = write_records(tmp_path / "valid.jsonl", [{"q": f"the {number}"} for number in range(32)])
    changes = {"hf_model": tmp_path, "valid_data_path": held_out, "algorithm": algorithm, "temperature": 1.0}
    changes |= {"train_iters": 50, "lr": 0.02, "samples_per_prompt": 8, "max_new_tokens": 3}
    before, after = (record["valid_reward"] for record in run_rl(1, flags | changes)[0].validations)
    assert before < 0.6
    assert after > 0.85


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "online-dpo"])
def test_equal_rewards_give_no_nan(flags, algorithm):
    (run,) = run_rl(1, flags | {"algorithm": algorithm, "reward_function": f"{REWARDS}:constant", "train_iters": 1})
    assert "skipped" not in run.steps[0]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
    assert algorithm == "ppo" or run.column("grad_norm")[0] < 1e-5


def test_the_command_starts_enough_ranks_runs_a_copied_algorithm_and_logs(flags, alone, tmp_path, capfd):
    copy = shutil.copy(Path(algorithms.__file__).with_name("online_dpo.py"), tmp_path / "mine.py")
    prompts = write_records(tmp_path / "p.jsonl", [{"q": q, "log": str(tmp_path / "seen.jsonl")} for q in QUESTIONS])
    changes = {"algorithm": copy, "data_path": prompts, "generator_tp": 2, "quiet": False}
    changes |= {"metrics_file": tmp_path / "metrics.jsonl", "export_hf": tmp_path / "hf"}
    assert main(["rl", *as_argv(flags | changes)]) == 0
    steps, seen = read_steps(changes["metrics_file"]), read_records(tmp_path / "seen.jsonl")
    assert_same_rl_steps(steps, alone["online-dpo"].steps)
    assert (steps[0]["dp"], steps[-1]["consumed_samples"]) == (2, 15)
    assert [step["reward"] for step in steps] == pytest.approx([sum(call["rewards"]) / 15 for call in seen])
    assert sorted((seen[0]["prompts"] + seen[1]["prompts"])[:21]) == sorted(QUESTIONS * 3)
    logged = next(r for r in read_records(changes["metrics_file"]) if r.get("event") == "completions")["samples"][0]
    assert (logged["prompt"], logged["completion"]) == (seen[0]["prompts"][0], seen[0]["completions"][0])
    assert "| reward: " in capfd.readouterr().err
    assert json.loads((tmp_path / "hf/config.json").read_text())["attention_dropout"] == 0.2


def test_the_manual_s_own_algorithm_runs(flags, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/alignment.md").read_text()
    (tmp_path / "rloo.py").write_text(manual.rpartition("```python")[2].partition("```")[0])
    (run,) = run_rl(1, flags | {"algorithm": tmp_path / "rloo.py", "train_iters": 1})
    assert run.column("grad_norm")[0] > 0


def test_a_dry_run_prints_flags_that_run(flags, tmp_path, capsys):
    assert main(["rl", *as_argv(flags | {"kl_coef": 0, "no_reference": True, "train_iters": 1}), "--dry-run"]) == 0
    (tmp_path / "flags.yaml").write_text(capsys.readouterr().out)
    assert main(["rl", "--config", str(tmp_path / "flags.yaml"), "--metrics-file", str(tmp_path / "m")]) == 0
    assert read_steps(tmp_path / "m")[0]["kl"] is None


def test_a_supervised_checkpoint_gives_only_its_weights(flags, tmp_path):
    supervised = {"hf_model": flags["hf_model"], "mock_data": True, "train_iters": 4, "lr": 1e-2, "lora_rank": 2}
    anyshard.train(supervised | {"save": tmp_path, "eval_iters": 0, "seq_length": 32, "quiet": True})
    (run,) = run_rl(1, flags | {"load": tmp_path, "hf_model": None, "train_iters": 1})
    # The reference has the adapters that supervised training left, so it is not the frozen base.
    assert (run.steps[0]["iteration"], run.steps[0]["kl"] < 1e-9) == (1, True)
    with pytest.raises(anyshard.InputError, match="holds a run of `anyshard train`"):
        run_rl(1, flags | {"load": tmp_path, "save": tmp_path})


def test_a_bad_reward_stops_the_run_and_leaves_its_checkpoint(flags, tmp_path, capfd):
    config = flags | {"save": tmp_path}
    run_rl(1, config | {"exit_interval": 1})
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    messages = {
        "raises": "raised KeyError: 'absent' (line 20)",
        "nan": "returned nan for the completion",
        "too_few": "returned 1 rewards for 15 completions",
        "words": "a reward is a finite number",
        "nothing": "returned None, not a list",
        "missing": "has no function missing",
    }
    for name, message in messages.items():
        changes = {"reward_function": f"{REWARDS}:{name}", "tp": 2 if name == "raises" else 1}
        assert main(["rl", *as_argv(config | changes)]) == 2
        said = [line for line in capfd.readouterr().err.splitlines() if line.startswith("anyshard: error:")]
        assert len(said) == 1 and message in said[0]
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_bad_flags_and_models_are_refused_before_any_step(flags, tmp_path, capsys):
    save_tiny_model("llama", small := tmp_path / "small", "SequenceClassification", num_labels=1)
    save_tiny_model("llama", other := tmp_path / "other")
    long = write_records(tmp_path / "long.jsonl", [{"q": "a"}, {"q": "xy" * 40}])
    (tmp_path / "broken.py").write_text("import torch\n1 / 0\n")
    by_model = {"reward_function": None}
    cases = [
        ({"data_path": long, "max_new_tokens": None}, "prompt 2 of the train set"),
        ({"max_new_tokens": 60}, "too long to leave room for --max-new-tokens 60"),
        ({"reference_model": other}, "has 131 token ids but the policy has 267"),
        ({"reference_model": small}, "is no language model"),
        (by_model | {"reward_model": other}, "has no score head"),
        (by_model | {"reward_model": small}, "only 131 token ids"),
        ({"algorithm": "ppo", "value_model": small}, "has another vocabulary"),
        ({"hf_model": flags["hf_model"].with_name("scorer")}, "cannot generate"),
        (by_model, "there is no reward"),
        ({"reward_function": "final-number"}, "has no number under 'answer'"),
        ({"reward_function": f"{tmp_path}/broken.py:f"}, "ZeroDivisionError: division by zero (line 2)"),
        ({"algorithm": "reinforce"}, "choose one of ppo, grpo, dapo"),
        ({"algorithm": REWARDS}, "names 0 subclasses"),
        ({"samples_per_prompt": 1}, "set --samples-per-prompt to 2 or more"),
        ({"temperature": 0}, "nothing to explore"),
        ({"hidden_dropout": 0.1}, "without dropout"),
        ({"value_lr": 1e-3}, "--value-lr has no meaning for grpo"),
        ({"no_reference": True}, "--kl-coef 0.04 needs a reference model"),
        ({"generator_tp": 2, "nproc_per_node": 1}, "does not divide the job's 1 processes"),
        ({"generator_pp": 4, "dry_run": True}, "for the generator"),
    ]
    capsys.readouterr()
    for changes, message in cases:
        assert main(["rl", *as_argv(flags | changes)]) == 2, changes
        assert message in capsys.readouterr().err
