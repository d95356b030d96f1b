"""--rollout-ranks on real processes: the run stays the same, and neither side outlives the other."""

import os
import signal
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.errors import AnyshardError
from tests.support.alignment import save_chat_model
from tests.support.jobs import ANYSHARD, PATIENCE_SECONDS, Metrics, await_end, kill_all, running, wait_until, workers_of
from tests.support.lagging import PACED, assert_same_run, lagging_flags, orders_of, records_of, steps_of
from tests.support.runs import as_argv


@pytest.fixture
def flags(tmp_path):
    return lagging_flags(tmp_path)


def failure_of(config, callbacks=()):
    try:
        with anyshard.RlTrainer(config, callbacks) as trainer:
            trainer.train()
    except (AnyshardError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"


def script(flags, folder):
    """On three ranks. Each run also shows that the one before has left the process groups in order."""
    seen = {}
    with anyshard.RlTrainer(flags | {"rollout_ranks": 1, "tp": 2, "valid_data_path": flags["data_path"]}) as trainer:
        seen["draws_only"], seen["steps"] = trainer.draws_only, [trainer.step()]
        trainer.relayout(tp=1, pp=2)
        seen["steps"].append(trainer.step())
        seen["valid"], seen["pp"] = trainer.evaluate(), trainer.config.parallel.pp
        seen["path"], seen["iteration"] = trainer.save(folder / "run"), trainer.iteration
        dist.all_reduce(total := torch.ones(1), group=dist.new_group())
        seen["total"] = int(total)
    config = flags | {"rollout_ranks": 2, "generator_tp": 2}
    with anyshard.RlTrainer(config | {"load": folder / "run"}) as trainer:
        if dist.get_rank() == 2:
            trainer.stop()
        trainer.train()
        seen["stopped_at"] = trainer.iteration
        seen["resumed"] = [trainer.step(), trainer.step()]
        seen["finished"] = trainer.finished
    bad = config | {"reward_function": f"{PACED}:nonsense_for_step_3", "save": folder / "bad"}
    seen["failures"] = [
        failure_of(bad),
        failure_of(config, [lambda *_: 1 / 0]),
        failure_of(config | {"max_turns": 1, "environment": "absent.py:A"}),
    ]
    return seen


def test_a_script_makes_the_same_calls_on_both_sides(flags, tmp_path):
    with anyshard.RlTrainer(flags | {"valid_data_path": flags["data_path"]}) as trainer:
        expected = [trainer.step(), trainer.step()]
        valid = trainer.evaluate()
        expected += [trainer.step() for _ in range(3)]
    by_rank = anyshard.spawn(script, 3, flags, tmp_path)
    assert [seen["draws_only"] for seen in by_rank] == [False, False, True]
    for seen in by_rank:
        assert_same_run(seen["steps"] + seen["resumed"], expected[:2] + expected[3:])
        assert seen["valid"] == pytest.approx(valid, rel=1e-4)
        assert (seen["path"], seen["iteration"]) == (tmp_path / "run" / "iter_0000002", 2)
        assert (seen["pp"], seen["total"], seen["stopped_at"], seen["finished"]) == (2, 3, 3, True)
        nonsense, callback, absent = seen["failures"]
        assert nonsense.startswith("InputError") and "nonsense" in nonsense
        assert "ZeroDivisionError" in callback
        assert absent.startswith("InputError") and "absent.py" in absent
    assert (tmp_path / "bad" / "latest_checkpointed_iteration.txt").read_text().strip() == "2"


def records_of_each(configs):
    return [records_of(config) for config in configs]


@pytest.mark.slow
def test_lora_ppo_and_a_reward_model_run_under_any_placement(flags, tmp_path):
    save_chat_model(tmp_path / "scorer", head="SequenceClassification", seed=1, num_labels=1, num_hidden_layers=2)
    flags |= {"train_iters": 4, "valid_data_path": flags["data_path"], "eval_interval": 2}
    ppo = flags | {"algorithm": "ppo", "reward_model": tmp_path / "scorer", "ema_decay": 0.5}
    lora = flags | {"lora_rank": 2, "lr": 2e-2, "rollout_lag": 2}
    cases = [
        (ppo, {"rollout_ranks": 2, "pp": 2, "generator_tp": 2, "reward_pp": 2, "value_tp": 2}),
        (lora, {"rollout_ranks": 2, "fsdp": True, "save": tmp_path / "run", "save_interval": 1, "async_save": True}),
        (lora, {"tp": 2, "generator_pp": 2}),
        (flags | {"rollout_lag": 0}, {"rollout_ranks": 1}),
        (flags | {"algorithm": "dapo"}, {"rollout_ranks": 3, "generator_copies": 1}),
    ]
    expected = records_of_each([config for config, _ in cases])
    orders_of(flags).write_text("dawdle")
    by_placement = anyshard.spawn(records_of_each, 4, [a | b for a, b in cases])[0]
    for (config, _), got, alone in zip(cases, by_placement, expected, strict=True):
        steps = ([record for record in each if "loss" in record] for each in (got, alone))
        assert_same_run(*steps, scored_by_a_model="reward_model" in config)
        ours, theirs = ([record["valid_reward"] for record in each if "valid_loss" in record] for each in (got, alone))
        assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.fixture
def endless(flags, tmp_path):
    orders_of(flags).write_text("dawdle")
    return flags | {"train_iters": 10_000, "save": tmp_path / "run", "metrics_file": tmp_path / "metrics"}


def assert_on_the_path(config):
    """Steps may be repeats, after a kill."""
    steps = Metrics(config["metrics_file"]).steps
    orders_of(config).unlink(missing_ok=True)
    last = max(step["iteration"] for step in steps)
    expected = steps_of(config | {"save": None, "metrics_file": None, "exit_interval": last})
    assert {step["iteration"] for step in steps} == set(range(1, last + 1))
    for key in ("lag", "reward", "completion_length"):
        assert [step[key] for step in steps] == [expected[step["iteration"] - 1][key] for step in steps], key


@pytest.mark.slow
def test_the_rewards_are_the_same_after_kills_and_resumes_under_other_layouts(endless, tmp_path):
    endless |= {"rollout_lag": 2, "save_interval": 2}
    for layout in ({"rollout_ranks": 1, "tp": 2}, {"pp": 2}, {"rollout_ranks": 2, "generator_pp": 2}):
        with running([*ANYSHARD, "rl", *as_argv(endless | layout)], tmp_path / "log") as job:
            Metrics(endless["metrics_file"], job).await_steps(count=3)
            kill_all(everyone := [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)])
            await_end(everyone)
    assert len(Metrics(endless["metrics_file"]).events("resume")) == 2
    assert_on_the_path(endless)


@pytest.mark.slow
def test_a_signal_to_either_side_stops_both_and_a_dead_rank_ends_the_job(endless, tmp_path):
    command = [*ANYSHARD, "rl", *as_argv(endless | {"rollout_ranks": 1})]
    for rank, number in [(1, signal.SIGTERM), (0, signal.SIGTERM), (1, signal.SIGKILL), (0, signal.SIGKILL)]:
        with running(command, tmp_path / "log") as job:
            (metrics := Metrics(endless["metrics_file"], job)).await_steps()
            (workers := workers_of(job.pid))[rank].send_signal(number)
            assert job.wait(PATIENCE_SECONDS) == (number == signal.SIGKILL)
            await_end(workers)
        if number == signal.SIGKILL:
            assert f"rank {rank} was killed by SIGKILL" in (tmp_path / "log").read_text()
        else:
            assert [record.get("event") for record in metrics.records[-2:]] == ["save", "stop"]
    assert_on_the_path(endless)


@pytest.mark.slow
def test_under_torchrun_the_trainer_saves_when_the_generator_dies(endless, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "anyshard", "rl", *as_argv(endless | {"rollout_ranks": 1})]
    with running([*command, "--exit-interval", "2"], tmp_path / "log") as job:
        assert job.wait(PATIENCE_SECONDS) == 0
    with running(command, tmp_path / "log") as job:
        (metrics := Metrics(endless["metrics_file"], job)).await_steps()
        orders_of(endless).write_text("die")
        assert job.wait(PATIENCE_SECONDS) != 0
    assert metrics.events("save")[-1]["iteration"] == metrics.steps[-1]["iteration"]
    assert "the first of --rollout-ranks, is gone" in (tmp_path / "log").read_text()
    assert_on_the_path(endless)


@pytest.mark.slow
def test_a_hung_environment_does_not_keep_a_signalled_job_from_saving(endless, tmp_path):
    placed = endless | {"rollout_ranks": 1, "rollout_grace_seconds": 1}
    with running([*ANYSHARD, "rl", *as_argv(placed)], tmp_path / "log") as job:
        (metrics := Metrics(endless["metrics_file"], job)).await_steps()
        orders_of(endless).write_text("hang")
        wait_until(orders_of(endless).with_suffix(".hanging").exists, "the environment to hang", job)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(60) == 0
    assert metrics.events("save")[-1]["iteration"] == metrics.steps[-1]["iteration"]
    assert "lacks the rollouts of step" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_an_elastic_job_keeps_its_rewards_as_it_gains_and_loses_ranks(endless, tmp_path):
    (machines := tmp_path / "machines").write_text("localhost 2\n")
    command = [*ANYSHARD, "launch", "--machine-list", machines, "--", "rl", *as_argv(endless | {"rollout_ranks": 1})]
    with running(command, tmp_path / "log") as job:
        (metrics := Metrics(endless["metrics_file"], job)).await_steps(ranks=1)
        for slots, trainers in [(3, 2), (1, 1)]:
            machines.write_text(f"localhost {slots}\n")
            metrics.await_steps(ranks=trainers)
        job.terminate()
        job.wait(PATIENCE_SECONDS)
    assert ([event["slots"] for event in metrics.events("round")], metrics.events("failure")) == ([2, 3, 1], [])
    assert_on_the_path(endless)
