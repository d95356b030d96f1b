"""Whole runs with an environment, on a tiny model."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch

from anyshard.alignment.learning import Learner
from anyshard.cli.main import main
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.runs import as_argv, read_records

FILE = Path(__file__).with_name("environment_files.py")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("environments"), {"max_position_embeddings": 256}
    policy = save_chat_model(folder / "policy", **sizes)
    scorer = save_chat_model(folder / "scorer", head="SequenceClassification", seed=1, num_labels=1, **sizes)
    return folder, policy.eval(), scorer.eval()


@pytest.fixture(scope="module")
def flags(models):
    records = [{"prompt": text, "turns": 1 + number % 4} for number, text in enumerate(QUESTIONS)]
    records[-1]["fault"] = "raise"
    return {
        "hf_model": models[0] / "policy",
        "data_path": write_records(models[0] / "prompts.jsonl", records),
        "environment": f"{FILE}:Echo",
        "max_turns": 3,
        "max_new_tokens": 4,
        "samples_per_prompt": 2,
        "global_batch_size": 7,
        "train_iters": 2,
        "lr": 1e-3,
        "adam_eps": 1e-4,
        "quiet": True,
        "threads": 1,
    }


@pytest.fixture(scope="module")
def judged(flags, models):
    """The flags of a run with every source of rewards, the run, and its first step's trajectories."""
    flags = flags | {"reward_function": f"{REWARDS}:letters", "reward_model": models[0] / "scorer"}
    flags, seen, learn = flags | {"reward_weights": [2, 0.5]}, [], Learner.learn

    def spy(self, run, drawn, *args, **kwargs):
        seen.append(drawn)
        return learn(self, run, drawn, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "learn", spy)
        (run,) = run_rl(1, flags)
    return flags, run, seen[0]


def test_generator_and_trainer_agree_with_transformers_over_several_turns(judged, models):
    (_, run, drawn), (_, policy, scorer) = judged, models
    assert max(run.column("logprob_gap")) < 1e-4 and min(run.column("grad_norm")) > 0
    assert run.column("errors") == [2, 2] and {len(each.turns) for each in drawn} == {1, 2, 3}
    for each in drawn:
        ids, places = list(each.prompt.ids), []
        for turn in each.turns:
            places += range(len(ids) - 1, len(ids) - 1 + len(turn.tokens))
            ids += turn.tokens + turn.observation
        assert ids[0] == 1, "a plain prompt becomes a chat"
        with torch.no_grad():
            expected = policy(torch.tensor([ids])).logits[0].log_softmax(-1)[places, each.tokens]
            # <|im_end|> and a newline take the place of the last stop token.
            closed = [*ids[: len(ids) - each.turns[-1].stopped], 2, 201]
            score = scorer.score(scorer.model(torch.tensor([closed])).last_hidden_state[0, -1]).item()
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        if not each.left_out:
            parts = each.reward_parts
            assert parts["scorer"] == pytest.approx(score, abs=1e-4)
            assert each.reward == pytest.approx(2 * parts["letters"] + parts["scorer"] / 2 + parts["environment"])


@pytest.mark.slow
def test_the_layout_does_not_change_a_run(judged):
    flags, alone, _ = judged
    for run in run_rl(2, flags, flags | {"pp": 2, "generator_tp": 2}, flags | {"tp": 2, "generator_pp": 2}):
        assert max(run.column("logprob_gap")) < 1e-4
        for key in ("reward", "turns", "errors", "loss", "grad_norm"):
            assert run.column(key) == pytest.approx(alone.column(key), rel=1e-4, abs=5e-6), key


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("hang", 1, "In the first, it timed out in a step after 1 s, in step (line"),
        ("nonsense", 2, "returned 'nonsense'"),
    ],
)
def test_a_broken_environment_costs_no_finished_step(flags, tmp_path, capfd, ranks, fault, status, words):
    (tmp_path / "broken.py").write_text(FILE.read_text().replace("FAULT = None", f"FAULT = {fault!r}"))
    changes = {"environment": f"{tmp_path}/broken.py:BreaksLater", "environment_timeout": 1, "save": tmp_path / "run"}
    changes |= {"global_batch_size": 2, "train_iters": 5, "nproc_per_node": ranks}
    assert main(["rl", *as_argv(flags | changes)]) == status
    (said,) = (line for line in capfd.readouterr().err.splitlines() if line.startswith("anyshard: error:"))
    assert "broken.py:BreaksLater" in said and words in said
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text().strip() == "2"


def test_without_a_chat_template_stop_strings_end_the_replies(flags, tmp_path, capfd):
    save_chat_model(tmp_path / "base", stop_ids=0, max_position_embeddings=256)
    settings = json.loads((file := tmp_path / "base/tokenizer_config.json").read_text())
    file.write_text(json.dumps({key: value for key, value in settings.items() if key != "chat_template"}))
    stops = list("abcdefghijklmnopqrstuvwxyz")
    changes = {"hf_model": tmp_path / "base", "stop_strings": stops, "max_new_tokens": 30, "train_iters": 1}
    changes |= {"log_completions": 14, "metrics_file": tmp_path / "metrics", "quiet": False}
    (run,) = run_rl(1, flags | changes)
    assert run.column("logprob_gap")[0] < 1e-4 and "messages as plain text" in capfd.readouterr().err
    (logged,) = (record for record in read_records(tmp_path / "metrics") if record.get("event") == "completions")
    turns = [turn for sample in logged["samples"] for turn in sample["turns"][:-1]]
    assert turns and all(turn["observation"].isdigit() for turn in turns)
    assert any(turn["reply"][-1] in stops for turn in turns)
    assert not any(set(turn["reply"][:-4]) & set(stops) for turn in turns if "<|" not in turn["reply"])


def test_the_summary_does_not_call_the_keys_that_an_environment_gets_unused(flags, capsys):
    assert main(["rl", *as_argv(flags | {"quiet": False}), "--dry-run"]) == 0
    assert "keys used: prompt; left to rewards and environments: fault (in 1), turns" in capsys.readouterr().out


def test_the_example_rewards_only_an_answer_that_its_tool_gave():
    spec = importlib.util.spec_from_file_location("calculator", ROOT / "examples/calculator/calculator.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))

    def reward(*replies):
        environment = example.Calculator({"answer": 408})
        return sum(environment.step(reply)[1] for reply in replies)

    assert reward("calc(12 * 34)", "It is 408.") == 1
    assert reward("It is 408.") == reward("calc(12 + 34)", "It is 408.") == reward("calc(12 * 34)", "408 or 46") == 0
    assert reward("calc(12 * 34)", "calc(12 * 34)") == reward("calc(2 ** 99)", "408") == 0
