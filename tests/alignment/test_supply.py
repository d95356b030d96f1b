"""Rollouts at a lag, in one process: which weights draw them, and what a checkpoint keeps of them."""

import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
import transformers

import anyshard
from anyshard.alignment import recipe
from anyshard.alignment.supply import places, stored
from anyshard.alignment.supply.samplers import Generators, Syncs
from anyshard.cli.main import main
from anyshard.errors import DamagedCheckpointError, InputError
from tests.support.lagging import PACED, assert_same_run, lagging_flags, orders_of, records_of, steps_of
from tests.support.runs import as_argv, read_records

SAMPLE = Path(__file__).with_name("rollouts-version-1.json")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return lagging_flags(tmp_path_factory.mktemp("lag"))


@pytest.fixture(scope="module")
def undisturbed(flags):
    return steps_of(flags)


@pytest.fixture
def orders(flags):
    yield orders_of(flags)
    orders_of(flags).unlink(missing_ok=True)


def gap_to(model, trajectories):
    """How far the drawn log-probabilities are from those of a transformers model."""
    gaps = []
    for each in trajectories:
        ids = list(each.prompt.ids)
        for turn in each.turns:
            logits = model(torch.tensor([ids + turn.tokens])).logits[0, len(ids) - 1 : -1]
            own = logits.log_softmax(-1).gather(-1, torch.tensor(turn.tokens)[:, None])[:, 0]
            gaps.append(float((own - torch.tensor(turn.log_probs)).abs().max()))
            ids += turn.tokens + turn.observation
    return max(gaps)


@torch.no_grad()
def assert_drawn_by(flags, weights, drawn, origins):
    model = transformers.AutoModelForCausalLM.from_pretrained(flags["hf_model"])
    for step, origin in origins.items():
        for candidate in {origin, step}:
            model.load_state_dict(weights[candidate], strict=False)
            assert (gap_to(model, drawn[step][:2]) < 1e-4) == (candidate == origin), (step, candidate)


def test_step_n_trains_on_what_the_weights_of_step_n_minus_k_drew(flags, orders):
    orders.write_text("dawdle")
    weights, drawn, lags = {}, {}, []
    with anyshard.RlTrainer(flags | {"rollout_lag": 2}) as trainer:
        learner = trainer._recipe._learner
        learn = learner.learn

        def watched(run, trajectories, *rest):
            drawn[trainer.iteration + 1] = trajectories
            return learn(run, trajectories, *rest)

        learner.learn = watched
        while not trainer.finished:
            anyshard.stream_weights(trainer.live_model, weights.setdefault(trainer.iteration + 1, {}).update)
            lags.append(trainer.step()["lag"])
    assert lags == [0, 1, 2, 2, 2]
    assert_drawn_by(flags, weights, drawn, {1: 1, 2: 1, 3: 1, 4: 2, 5: 3})


@pytest.mark.parametrize("copies", [1, 2])
def test_neither_timing_nor_the_sets_of_weights_change_the_run(flags, undisturbed, orders, copies):
    orders.write_text("dawdle")
    with anyshard.RlTrainer(flags | {"generator_copies": copies}) as trainer:
        steps = [trainer.step() for _ in undisturbed]
        assert len(trainer._recipe._supply._queue._samplers._made) == copies
    assert_same_run(steps, undisturbed)
    assert all(0 < step["wait_seconds"] < step["step_seconds"] for step in steps)


def test_a_run_resumes_through_a_ramp_a_skip_validations_and_a_raised_end(flags, tmp_path, capsys):
    config = flags | {"rollout_lag": 2, "rampup_batch_size": [1, 1, 4], "iterations_to_skip": [3], "train_iters": 6}
    expected = steps_of(config)
    assert [(step["iteration"], step["lag"]) for step in expected] == [(1, 0), (2, 1), (4, 2), (5, 1), (6, 2)]
    assert [step["consumed_samples"] for step in expected[:3]] == [1, 2, 7]
    config |= {"save": tmp_path, "valid_data_path": flags["data_path"], "eval_interval": 4, "eval_iters": 1}
    parts = [{"exit_interval": 1}, {"train_iters": 3, "async_save": True}, {}]
    assert_same_run([step for part in parts for step in steps_of(config | part)], expected)
    assert "rollouts of step" not in capsys.readouterr().err


def test_a_failure_of_rollouts_drawn_ahead_comes_at_their_step_and_after_a_save(flags, undisturbed, tmp_path, capsys):
    config = flags | {"save": tmp_path / "run", "metrics_file": tmp_path / "log"}
    with pytest.raises(InputError, match="nonsense"):
        steps_of(config | {"reward_function": f"{PACED}:nonsense_for_step_3"})
    assert_same_run([record for record in read_records(tmp_path / "log") if "loss" in record], undisturbed[:2])
    assert "the checkpoint of step 2 lacks the rollouts of step 3" in capsys.readouterr().err
    assert [step["lag"] for step in steps_of(config)] == [0, 1, 1]
    assert "the rollouts of step 3 in" in capsys.readouterr().err


def test_a_signal_saves_the_last_step_though_the_environment_hangs(flags, orders, tmp_path, capsys):
    def hang_after_step_2(trainer, record):
        if record.get("iteration") == 1:
            trainer.save()
            orders.write_text("hang")
        elif "loss" in record:
            trainer._stopper.note_signal()

    def on_steps(trainer, record):
        if "loss" in record:
            hang_after_step_2(trainer, record)

    with anyshard.RlTrainer(flags | {"save": tmp_path, "rollout_grace_seconds": 0.1}, [on_steps]) as trainer:
        trainer.train()
        orders.unlink()
    assert json.loads((tmp_path / "iter_0000002" / stored.FILE).read_text())["unfinished"] == [3]
    assert "see --rollout-grace-seconds" in capsys.readouterr().err


@pytest.fixture(scope="module")
def saved(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    steps_of(flags | {"save": folder, "save_interval": 1, "exit_interval": 2})
    return folder


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"samples_per_prompt": 3}, "under another --samples-per-prompt"),
        ({"global_batch_size": 2}, "of other prompts"),
        ({"rollout_lag": 0}, "older than --rollout-lag 0 allows"),
    ],
)
def test_stored_rollouts_that_no_longer_fit_are_drawn_again(flags, saved, capsys, change, why):
    with anyshard.RlTrainer(flags | {"load": saved} | change) as trainer:
        assert trainer.step()["lag"] == 0
    assert why in capsys.readouterr().err


def test_damaged_rollouts_are_found_and_a_copy_keeps_whole_ones(flags, saved, undisturbed, tmp_path, capsys):
    assert main(["checkpoint", "convert", str(saved), str(tmp_path / "copy"), "--to", "anyshard"]) == 0
    assert_same_run(steps_of(flags | {"load": tmp_path / "copy", "exit_interval": 3}), undisturbed[2:3])
    shutil.copytree(saved, tmp_path / "run")
    file = tmp_path / "run" / "iter_0000002" / stored.FILE
    file.write_bytes(file.read_bytes().replace(b'"drawn_at":2', b'"drawn_at":1'))
    assert main(["checkpoint", "verify", str(file.parent)]) != 0
    assert_same_run(steps_of(flags | {"load": tmp_path / "run", "exit_interval": 3}), undisturbed[1:3])
    assert "Using an earlier checkpoint" in capsys.readouterr().err


def test_a_checkpoint_of_version_6_resumes_with_its_rollouts(capsys):
    run = Path(__file__).parents[1] / "checkpoint/samples/version-6-rollouts"
    assert json.loads((run / "iter_0000002/manifest.json").read_text())["version"] == 6
    expected = json.loads((run / "next-steps.json").read_text())
    assert_same_run(steps_of(expected["flags"] | {"load": run, "data_path": run / "prompts.jsonl"}), expected["steps"])
    assert "draw them again" not in capsys.readouterr().err


def test_the_first_version_of_the_file_still_opens():
    steps, unfinished, changed = stored._parse(SAMPLE.read_bytes(), SAMPLE, {"--temperature": 0.5})
    assert (steps[3].numbers, steps[3].drawn_at, unfinished, changed) == (range(2, 3), 2, [], ["--temperature"])
    first = steps[3].outcome.collected.trajectories[0]
    assert len(first.tokens) == len(first.log_probs) > 0
    assert first.reward == pytest.approx(sum(turn.reward for turn in first.turns))
    with pytest.raises(InputError, match="upgrade anyshard"):
        stored._parse(b'{"version": 2}', SAMPLE, {})
    with pytest.raises(DamagedCheckpointError, match="malformed"):
        stored._parse(b'{"version": 1, "steps": [{}]}', SAMPLE, {})


def test_samplers_outside_the_job_go_on_drawing_while_it_trains(flags, undisturbed, monkeypatch):
    class Outside(Generators):
        on_devices = False

    def for_a_server(run, config, source):
        samplers = Outside(run.plan, config, run.world, Syncs(source, run.world), run.resources)
        samplers.slots = 1
        return places.queue_for_a_server(run, config, lambda ranks: samplers)

    monkeypatch.setattr(recipe, "queue_among_trainers", for_a_server)
    with anyshard.RlTrainer(flags) as trainer:
        own, learner = trainer._recipe._supply._queue._own, trainer._recipe._learner
        learn = learner.learn

        def after_the_drawing(*arguments):
            deadline = time.monotonic() + 60
            while any(each.collection.draws_more for each in own._open.values()):
                assert time.monotonic() < deadline
                time.sleep(0.005)
            return learn(*arguments)

        learner.learn = after_the_drawing
        assert_same_run([trainer.step() for _ in range(3)], undisturbed[:3])
    assert "anyshard-rollouts" not in [thread.name for thread in threading.enumerate()]


def test_a_dry_run_shows_the_placement_and_bad_ones_are_refused(flags, capsys):
    placed = flags | {"tp": 2, "rollout_ranks": 3}
    assert main(["rl", *as_argv(placed), "--dry-run"]) == 0
    assert "on ranks 2 to 4, 1 step ahead of the training" in capsys.readouterr().out
    for change, message in [
        ({"nproc_per_node": 3}, "leaves 0 of the job's 3 processes"),
        ({"nproc_per_node": 6}, "or start 5 processes"),
        ({"generator_tp": 2}, "does not divide --rollout-ranks 3"),
        ({"rollout_lag": 0, "generator_copies": 2}, "no meaning without --rollout-lag"),
    ]:
        assert main(["rl", *as_argv(placed | change), "--dry-run"]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(InputError, match="leaves 0 of the job's 1 processes"):
        records_of(placed)
