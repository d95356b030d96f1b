"""What the local launcher promises: no hang, the right culprit, a save on every stop signal, and nothing left over."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.comm import group
from anyshard.comm.attempt import fresh_part
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError, TrainingError
from anyshard.launch.clock import WatchClock
from anyshard.launch.local import on_all_ranks
from tests.support.jobs import ANYSHARD, ENDLESS, Metrics, await_end, free_port, running, workers_of
from tests.support.runs import as_argv, assert_on_the_curve


def one_rank_goes_wrong(how):
    if dist.get_rank() == 1:
        if how == "raises":
            raise ValueError("the real cause")
        if how == "refuses":
            raise InputError("--flag is wrong")
        os.kill(os.getpid(), {"is killed": signal.SIGKILL, "freezes": signal.SIGSTOP}[how])
    if dist.get_rank() == 2:
        threading.Event().wait()
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raises", TrainingError, "(?s)rank 1 failed.*ValueError: the real cause"),
        ("refuses", InputError, "^--flag is wrong$"),
        ("is killed", TrainingError, "rank 1 was killed by SIGKILL"),
    ],
)
def test_one_ranks_failure_ends_the_job_with_that_error(how, kind, message):
    with pytest.raises(kind, match=message):
        anyshard.spawn(one_rank_goes_wrong, 3, how)
    assert workers_of(os.getpid()) == []


def test_a_frozen_rank_is_named_even_if_nobody_times_out_on_it():
    with pytest.raises(TrainingError, match="rank 1 is frozen"):
        on_all_ranks(one_rank_goes_wrong, ParallelConfig(nproc_per_node=2, distributed_timeout_minutes=0.01), "freezes")
    assert workers_of(os.getpid()) == []


def sleeps_for_ever():
    time.sleep(1e6)


def train_until_a_rank_stalls(stall):
    group._SECONDS_TO_SHARE = 2

    def callback(trainer, record):
        if dist.get_rank() == 1 and record["iteration"] == 2:
            os.kill(os.getpid(), signal.SIGSTOP) if stall == "freezes" else sleeps_for_ever()
        elif record["iteration"] == 2:
            # Starting may take any time on a busy machine, so only this wait has a short timeout.
            dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=1))

    with anyshard.Trainer(ENDLESS, [callback]) as trainer:
        trainer.train()


@pytest.mark.parametrize(
    ("stall", "message"), [("freezes", "is frozen"), ("sleeps", "is (stuck in sleeps_for_ever|frozen)")]
)
def test_when_a_rank_times_out_the_one_it_waited_for_is_named(stall, message):
    with pytest.raises(TrainingError, match=f"^rank 1 {message}.*--distributed-timeout-minutes"):
        anyshard.spawn(train_until_a_rank_stalls, 2, stall)


def test_time_spent_suspended_is_nobodys_silence(monkeypatch):
    readings = iter([0.0, 0.5, 3600.5, 3600.75])
    with monkeypatch.context() as patch:
        patch.setattr("anyshard.launch.clock.time", type("Time", (), {"monotonic": lambda: next(readings)}))
        clock = WatchClock()
        assert [clock.now() for _ in range(3)] == [0.5, 1.5, 1.75]


def command(tmp_path, launcher, config):
    (tmp_path / "machines").write_text("localhost 2\n")
    flags = as_argv(config | {"save": tmp_path / "run", "metrics_file": tmp_path / "metrics"})
    elastic = ["launch", "--machine-list", str(tmp_path / "machines"), "--", "train"]
    return [*ANYSHARD, *(elastic if launcher == "launch" else ["train", "--pp", "2"]), *flags]


STOPS = {
    "SIGTERM to the launcher": lambda pid: os.kill(pid, signal.SIGTERM),
    "SIGTERM to the group": lambda pid: os.killpg(pid, signal.SIGTERM),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
}


@pytest.mark.parametrize(
    ("launcher", "stops"),
    [
        ("train", list(STOPS)),
        ("launch", ["SIGTERM to the group"]),
        pytest.param("launch", ["SIGTERM to the launcher", "Ctrl-C"], marks=pytest.mark.slow),
    ],
)
def test_stop_signals_save_at_a_step_boundary_and_the_same_command_goes_on(tmp_path, launcher, stops):
    for stop in stops:
        with running(command(tmp_path, launcher, ENDLESS), tmp_path / "log") as process:
            metrics = Metrics(tmp_path / "metrics", process)
            metrics.await_steps(2)
            family = psutil.Process(process.pid).children(recursive=True)
            STOPS[stop](process.pid)
            assert process.wait() == 0, (tmp_path / "log").read_text()
        await_end(family)
        saved = (tmp_path / "run" / "latest_checkpointed_iteration.txt").read_text()
        assert int(saved) == metrics.steps[-1]["iteration"] == len(metrics.steps), stop
    assert_on_the_curve(metrics.steps, ENDLESS)


@pytest.mark.parametrize("launcher", ["train", pytest.param("launch", marks=pytest.mark.slow)])
def test_workers_die_with_a_killed_launcher(tmp_path, launcher):
    with running(command(tmp_path, launcher, ENDLESS), tmp_path / "log") as process:
        Metrics(tmp_path / "metrics", process).await_steps(2)
        assert len(workers_of(process.pid)) == 2
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        await_end(family)


def test_a_run_under_torchrun_equals_the_one_process_run(tmp_path):
    config = ENDLESS | {"train_iters": 3}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    words = ["--master-port", str(free_port()), "-m", "anyshard", "train", "--tp", "2"]
    with running([*torchrun, *words, *as_argv(config | {"metrics_file": tmp_path / "m"})], tmp_path / "log") as process:
        assert process.wait() == 0, (tmp_path / "log").read_text()
    steps = Metrics(tmp_path / "m").steps
    assert [step["tp"] for step in steps] == [2, 2, 2]
    assert_on_the_curve(steps, config)


def test_ranks_that_meet_again_in_one_store_find_nothing_from_before():
    store = dist.HashStore()

    def meet(rank, delay):
        time.sleep(delay)
        part = fresh_part(store, rank, 3, timedelta(minutes=4))
        stale = part.check([f"address/{rank}"])
        part.set(f"address/{rank}", "mine")
        return stale, [part.get(f"address/{peer}") for peer in range(3)]

    # Rank 0 first, which then finds old tokens, and rank 0 last.
    for delays in [(0, 0, 0), (0, 0.05, 0.1), (0.1, 0, 0)]:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(meet, range(3), delays)) == [(False, [b"mine"] * 3)] * 3


def test_a_run_under_sruns_variables_equals_the_one_process_run(tmp_path):
    config = ENDLESS | {"train_iters": 3}
    words = [*ANYSHARD, "train", *as_argv(config | {"metrics_file": tmp_path / "m"})]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NODELIST": "localhost"}
    step["MASTER_PORT"] = str(free_port())
    with (
        running(words, tmp_path / "log", step | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}) as first,
        running(words, tmp_path / "log", step | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), (tmp_path / "log").read_text()
    steps = Metrics(tmp_path / "m").steps
    assert [step["dp"] for step in steps] == [2, 2, 2]
    assert_on_the_curve(steps, config)


def test_a_progress_bar_on_a_rank_leaves_no_warning(tmp_path):
    (tmp_path / "bars.py").write_text(
        "import anyshard, tqdm\n"
        "def count():\n    return sum(tqdm.tqdm(range(4)))\n"
        "if __name__ == '__main__':\n    print(anyshard.spawn(count, 2))\n"
    )
    result = subprocess.run([sys.executable, "bars.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "[6, 6]\n" and "leaked" not in result.stderr
