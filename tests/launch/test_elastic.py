"""Elastic jobs on real processes of one host."""

import os
import runpy
import textwrap
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.jobs import ENDLESS, Metrics, listening_addresses, wait_until, workers_of
from tests.support.runs import assert_identical, assert_on_the_curve, assert_same_steps, run

UNET = Path(__file__).parents[2] / "examples" / "unet.py"


def script(job, body):
    """Write a user's script that has `config`, `rank` and `attempt`."""
    start = """
        import os, signal, sys, time
        import anyshard
        config = anyshard.parse_args().config
        rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    """
    (job.folder / "script.py").write_text(textwrap.dedent(start) + textwrap.dedent(body))
    return "script.py"


def iterations(job):
    return [step["iteration"] for step in job.metrics.steps]


def test_the_losses_survive_4_2_3_1_4_slots_and_a_killed_worker(job):
    def drive():
        job.metrics.await_steps(4)
        assert listening_addresses([psutil.Process(), *workers_of(os.getpid())]) == {"127.0.0.1"}
        for slots in (2, 3, 1, 4):
            job.list.write_text(f"localhost {slots}\n")
            job.metrics.await_steps(slots)
            if slots == 3:
                workers_of(os.getpid())[1].kill()
                job.metrics.await_round(3, after=3)

    assert job.run("localhost 4\n", ["train", *job.flags(ENDLESS | {"save_interval": 5})], drive) == 0
    assert_on_the_curve(job.metrics.steps, ENDLESS)
    rounds = job.metrics.events("round")
    assert [round["slots"] for round in rounds] == [4, 2, 3, 3, 1, 4]
    assert [round["reason"] for round in rounds[2:5]] == ["machines changed", "failure", "machines changed"]
    assert "was killed by SIGKILL" in job.metrics.events("failure")[0]["message"]
    steps = iterations(job)
    backwards = [before - after + 1 for before, after in pairwise(steps) if after != before + 1]
    assert len(backwards) <= 1 and all(lost <= 5 for lost in backwards), "only the kill may cost steps"
    assert workers_of(os.getpid()) == []


def test_a_bitwise_job_that_loses_and_gains_ranks_is_identical_to_the_undisturbed_one(job):
    def drive():
        job.metrics.await_steps(4)
        for slots in (2, 3):
            job.list.write_text(f"localhost {slots}\n")
            job.metrics.await_steps(slots)

    config = ENDLESS | {"bitwise": True, "micro_batch_size": 2}
    assert job.run("localhost 4\n", ["train", *job.flags(config | {"fsdp": True})], drive) == 0
    expected, stored = run(config | {"exit_interval": iterations(job)[-1]}), open_checkpoint(job.folder / "run")
    assert [step["loss"] for step in job.metrics.steps] == expected.column("loss")
    assert_identical({name: stored.read(name) for name in stored.pieces}, expected.tensors())


def test_a_bad_list_changes_nothing_and_with_no_slots_the_job_waits(job, capfd):
    said = []

    def await_warning(text):
        wait_until(lambda: said.append(capfd.readouterr().err) or text in "".join(said), text, job)
        job.metrics.await_steps(2)

    def drive():
        job.metrics.await_steps(2)
        for content, warning in [("localhost two\n", "line 1 is"), ("", "it is empty"), ("local", "half-written; end")]:
            job.list.write_text(content)
            await_warning(warning)
        job.list.write_text("localhost 0\n")
        job.metrics.await_event("waiting")
        assert workers_of(os.getpid()) == []
        job.list.write_text("localhost 1\n")
        job.metrics.await_steps(1)

    # With neither --save nor a global batch size, the job still keeps its place, and its batch of 3 x 2.
    flags = job.flags(ENDLESS | {"save": None, "global_batch_size": None, "micro_batch_size": 3})
    assert job.run("localhost 2\n", ["train", *flags], drive) == 0
    assert [round["slots"] for round in job.metrics.events("round")] == [2, 1]
    assert iterations(job) == list(range(1, len(iterations(job)) + 1))
    assert_on_the_curve(job.metrics.steps, ENDLESS | {"global_batch_size": 6})
    assert list(job.folder.glob(".anyshard-*")) == []


def test_a_script_with_its_own_loop_is_fitted_paused_and_restarted_until_the_limit(job, capfd):
    body = """
        if rank == 1 and os.path.exists("broken"):
            raise ValueError("this rank fails at every start")
        with anyshard.Trainer(config) as trainer:
            while not trainer.finished:
                trainer.step()
        open("after the end", "w")
    """

    def drive():
        job.metrics.await_steps(2)
        job.list.write_text("localhost 3\n")
        job.metrics.await_steps(3)
        (job.folder / "broken").touch()
        job.list.write_text("localhost 2\n")
        wait_until(lambda: job.returncode, "the end")

    launcher = ["--max-restarts", "1", "--nstages", "2", "--batch_size", "6"]
    assert job.run("localhost 2\n", [script(job, body), *job.flags(ENDLESS)], drive, launcher) == 1
    assert "ValueError: this rank fails at every start" in capfd.readouterr().err.split("anyshard: error:")[1]
    assert [event["failures"] for event in job.metrics.events("failure")] == [1, 2]
    assert job.metrics.steps[0]["pp"] == 2 and job.metrics.events("round")[0]["round"] == 1
    assert iterations(job) == list(range(1, len(iterations(job)) + 1))
    assert_on_the_curve(job.metrics.steps, ENDLESS | {"global_batch_size": 6})
    assert not (job.folder / "after the end").exists()


def test_a_batch_keeps_its_size_through_a_crash_before_the_first_checkpoint(job):
    body = """
        def crash(trainer, record):
            if attempt == 0 and "loss" in record:
                open("machines", "w").write("localhost 1\\n")
                time.sleep(1)
                os._exit(9)
        with anyshard.Trainer(config, [crash]) as trainer:
            trainer.train()
    """
    config = ENDLESS | {"global_batch_size": None, "micro_batch_size": 2, "train_iters": 3}
    assert job.run("localhost 2\n", [script(job, body), *job.flags(config)]) == 0
    assert [step["consumed_samples"] for step in job.metrics.steps] == [4, 4, 8, 12]


def test_a_frozen_worker_is_named_and_replaced(job):
    body = """
        def freeze(trainer, record):
            if attempt == 0 and rank == 1 and record["iteration"] == 2:
                os.kill(os.getpid(), signal.SIGSTOP)
        with anyshard.Trainer(config, [freeze]) as trainer:
            trainer.train()
    """
    config = ENDLESS | {"train_iters": 4}
    assert job.run("localhost 2\n", [script(job, body), *job.flags(config)], launcher=["--worker-timeout", "3"]) == 0
    assert "rank 1 is frozen" in job.metrics.events("failure")[0]["message"]
    assert_on_the_curve(job.metrics.steps, config)


def test_slots_that_no_layout_can_fill_stay_idle(job):
    config = ENDLESS | {"num_layers": 1, "num_attention_heads": 2, "global_batch_size": 1, "train_iters": 2}
    assert job.run("localhost 3\n", ["train", *job.flags(config), "--auto-layout"]) == 0
    assert [round["slots"] for round in job.metrics.events("round")] == [3, 2]
    assert_on_the_curve(job.metrics.steps, config)


def test_without_morphing_the_layout_stays_and_the_job_waits_for_it(job):
    def drive():
        job.metrics.await_steps(2)
        job.list.write_text("localhost 1\n")
        assert "needs 2" in job.metrics.await_event("waiting")["message"]
        job.list.write_text("localhost 4\n")
        job.metrics.await_steps(2)

    flags = [*job.flags(ENDLESS), "--nstages", "2", "--no_morphing"]
    assert job.run("localhost\n", ["train", *flags, "--gpus_per_node", "3"], drive) == 0
    assert {(step["tp"], step["pp"], step["dp"]) for step in job.metrics.steps} == {(1, 2, 1)}


def test_a_users_own_model_follows_the_slots(job):
    config = {"train_iters": 100_000, "global_batch_size": 3, "eval_iters": 0, "quiet": True, "threads": 1}

    def drive():
        job.metrics.await_steps(2, count=1)
        job.list.write_text("localhost 3\n")
        job.metrics.await_steps(3, count=1)

    assert job.run("localhost 2\n", [str(UNET), *job.flags(config | {"pp": 2})], drive) == 0
    alone = Metrics(job.folder / "alone.jsonl")
    example = runpy.run_path(str(UNET))
    config |= {"exit_interval": len(job.metrics.steps), "metrics_file": alone.path}
    anyshard.train(example["DEFAULTS"] | config, example["make_task"]())
    assert job.metrics.steps[0]["pp"] == 2
    assert_same_steps(job.metrics.steps, alone.steps)


@pytest.mark.slow
def test_an_rl_run_follows_the_slots_though_its_generators_layout_does_not_divide_them(job):
    save_chat_model(job.folder / "model")
    write_records(job.folder / "prompts.jsonl", [{"question": text} for text in QUESTIONS])
    config = {"algorithm": "grpo", "hf_model": "model", "data_path": "prompts.jsonl", "input_key": "question"}
    config |= {"reward_function": f"{REWARDS}:letters", "samples_per_prompt": 4, "max_new_tokens": 4, "seq_length": 32}
    config |= {"global_batch_size": 3, "train_iters": 100_000, "lr": 1e-3, "quiet": True, "threads": 1}

    def drive():
        job.metrics.await_steps(2)
        job.list.write_text("localhost 3\n")
        job.metrics.await_steps(3)

    assert job.run("localhost 2\n", ["rl", *job.flags(config | {"generator_tp": 2})], drive) == 0
    (alone,) = run_rl(1, config | {"exit_interval": len(job.metrics.steps)})
    for key in ("reward", "grad_norm"):
        assert [step[key] for step in job.metrics.steps] == pytest.approx(alone.column(key), rel=1e-4)


def test_a_varuna_line_with_a_machine_list_is_launched_by_train_itself(job):
    job.list.write_text("localhost\n")
    flags = job.flags(ENDLESS | {"global_batch_size": None, "train_iters": 1})
    varuna = ["--nstages", "2", "--chunk_size", "2", "--batch_size", "7", "--gpus_per_node", "4"]
    assert main(["train", *flags, *varuna, "--machine_list", str(job.list)]) == 0
    assert [(step["pp"], step["dp"], step["consumed_samples"]) for step in job.metrics.steps] == [(2, 2, 7)]


def test_bad_input_ends_the_job_at_once_with_its_message(job, capfd):
    assert job.run("localhost 2\n", ["train", *job.flags(ENDLESS | {"load": "nowhere"})]) == 2
    said = capfd.readouterr().err
    assert said.count("--load nowhere does not exist") == 1 and "Traceback" not in said
    assert len(job.metrics.events("round")) == 1


@pytest.mark.parametrize(
    ("machines", "launcher", "words", "message"),
    [
        ("localhost -1\n", [], ["train"], "line 1 is 'localhost -1'"),
        ("localhost\n", [], ["train", "--num-layer", "2"], "unknown flag --num-layer"),
        ("localhost\n", ["--max-restart", "2"], ["train"], "unknown flag --max-restart"),
        ("localhost\n", [], ["eval"], "'eval' is no command to launch"),
        ("localhost\n", [], [], "there is no command"),
        ("localhost\n", [], ["absent.py"], "the script absent.py does not exist"),
        ("localhost\n", ["--rdzv-backend", "etcd"], ["train"], "needs --rdzv-endpoint"),
        ("localhost\n", ["--rdzv-endpoint", "localhost:99999"], ["train"], "give HOST:PORT"),
        ("localhost\n", ["--env-file", "machines"], ["train"], "write NAME=VALUE"),
        ("localhost\n", ["--code-dir", "absent"], ["train"], "cannot be entered"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(job, capfd, machines, launcher, words, message):
    assert job.run(machines, words, launcher=launcher) == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_a_mixture_keeps_its_losses_while_its_experts_follow_the_slots(job):
    def drive():
        job.metrics.await_steps(4)
        for slots in (3, 1, 2):
            job.list.write_text(f"localhost {slots}\n")
            job.metrics.await_steps(slots)

    config = ENDLESS | {"num_experts": 5, "moe_aux_loss_coeff": 0.1, "moe_aux_loss_samples": 2, "lr": 1e-5}
    assert job.run("localhost 4\n", ["train", *job.flags(config | {"ep": 2})], drive) == 0
    assert job.metrics.steps[0]["ep"] == job.metrics.steps[-1]["ep"] == 2
    assert_on_the_curve(job.metrics.steps, config)
