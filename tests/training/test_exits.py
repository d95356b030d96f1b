"""Whatever ends a run while its weights are sound, the finished steps are kept."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import anyshard
from anyshard import retry
from anyshard.checkpoint.native.folder import tracked_iteration
from anyshard.cli.main import main
from anyshard.data.files.indexed_writer import IndexedWriter
from anyshard.training import watchdog
from tests.support.alignment import QUESTIONS, save_chat_model, write_records
from tests.support.jobs import ANYSHARD, ENDLESS, Metrics, await_end, running, wait_until
from tests.support.runs import AWKWARD, as_argv, assert_identical, assert_same_steps, read_records, read_steps, run

SMALL = AWKWARD | {"num_layers": 2, "train_iters": 6}
SAVED = {"save": "run", "metrics_file": "metrics"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags, *callbacks):
    with anyshard.Trainer(flags, callbacks) as trainer:
        trainer.train()


def at_step(number, action):
    return lambda trainer, record: "loss" in record and record["iteration"] == number and action()


def saved_step():
    return tracked_iteration(Path("run"))


@pytest.mark.parametrize(("number", "layout"), [(signal.SIGINT, {}), (signal.SIGHUP, {"tp": 2})])
def test_a_signal_that_also_ends_the_reader_of_the_log_saves(number, layout):
    command = [*ANYSHARD, "train", *as_argv(ENDLESS | SAVED | layout | {"quiet": False, "log_interval": 1})]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, process_group=0) as job:
        try:
            metrics = Metrics("metrics", job)
            metrics.await_steps()
            job.stdout.close()
            metrics.await_steps(count=3)
            os.killpg(job.pid, number)
            assert job.wait(120) == 0
        finally:
            job.kill()
    assert saved_step() == len(metrics.steps)


def test_under_nohup_a_hang_up_is_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(SMALL | SAVED, at_step(2, lambda: signal.raise_signal(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert saved_step() == 6


def test_a_signal_while_the_ranks_are_being_forked_leaves_no_process():
    with running([*ANYSHARD, "train", *as_argv(ENDLESS | {"tp": 2})], "log") as job:
        launcher = psutil.Process(job.pid)
        # The launcher makes this folder, and then waits for its fork server to import torch.
        wait_until(lambda: len(launcher.children()) == 2, "the fork server", job)
        time.sleep(0.5)
        children = launcher.children()
        job.terminate()
        assert job.wait(120) == 1
        await_end(children)
    assert Path("log").read_text() == "anyshard: interrupted\n"


def test_reports_on_a_full_disk_are_named_once_and_end_nothing(capfd, monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SummaryWriter, "add_scalar", full)
    Path("file").touch()
    flags = {"metrics_file": "/dev/full", "tensorboard_dir": "board", "save": "run", "profile_dir": "file/traces"}
    train(SMALL | flags | {"profile": True, "profile_step_start": 1, "profile_step_end": 2})
    errors = capfd.readouterr().err
    assert [errors.count(flag) for flag in ("--metrics-file", "--tensorboard-dir", "--profile-dir")] == [1, 1, 1]
    assert saved_step() == 6


class Enough(Exception):
    pass


def fail_on_the_last_rank(flags, last):
    def fail():
        if os.environ.get("RANK", "0") == last:
            raise Enough("the callback's own words")

    try:
        train(flags, at_step(3, fail))
    except Exception as error:
        return type(error).__name__, str(error)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callback_that_raises_on_one_rank_is_heard_after_a_save(ranks, tmp_path):
    flags = SMALL | {"save": tmp_path / "run"}
    errors = anyshard.spawn(fail_on_the_last_rank, 2, flags, "1") if ranks == 2 else [fail_on_the_last_rank(flags, "0")]
    assert errors[-1][0] == "Enough" and all("own words" in message for _, message in errors)
    assert saved_step() == 3
    assert_same_steps(run(flags).steps, run(SMALL).steps[3:])


def rl_flags(body):
    save_chat_model(Path("model"))
    write_records(Path("prompts.jsonl"), [{"prompt": text} for text in QUESTIONS])
    Path("reward.py").write_text(
        "import os, re, signal, time\ncalls = []\n\n\ndef helper():\n    return {}['absent']\n\n\n"
        f"def score(prompts, completions, records):\n    calls.append(1)\n    if len(calls) == 3:\n        {body}\n"
        "    return [float(len(text)) for text in completions]\n"
    )
    flags = {"hf_model": "model", "data_path": "prompts.jsonl", "reward_function": "reward.py:score", "lr": 1e-3}
    flags |= {"global_batch_size": 2, "samples_per_prompt": 2, "max_new_tokens": 3, "train_iters": 5, "threads": 1}
    return ["rl", *as_argv(flags | SAVED | {"quiet": True})]


@pytest.mark.parametrize(
    ("body", "more", "status", "words"),
    [
        ("helper()", "", 2, ["KeyError", "line 12, in score", "return {}['absent']"]),
        ("return None", "--nproc-per-node 2", 2, ["returned None"]),
        ("time.sleep(999)", "--distributed-timeout-minutes 0.02", 1, ["reward.py:score timed out", "line 12"]),
        ("re.match('(a+)+b', 'a' * 99)", "--distributed-timeout-minutes 0.02", 1, ["reward.py:score timed out"]),
        ("os.kill(os.getpid(), signal.SIGTERM), time.sleep(999)", "", 0, []),
    ],
)
def test_a_reward_function_that_fails_or_hangs_costs_no_finished_step(capfd, monkeypatch, body, more, status, words):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.1)
    assert main([*rl_flags(body), *more.split()]) == status
    errors = capfd.readouterr().err
    assert [word for word in words if word not in errors] == [] and saved_step() == 2


def write_corpus(seed=0):
    with IndexedWriter("corpus", "<u2") as writer:
        for ids in np.random.RandomState(seed).randint(0, 130, (200, 100)):
            writer.add(ids)
            writer.end_document()
        writer.commit()
    return SMALL | {"mock_data": False, "data_path": str(Path("corpus").absolute()), "save": Path("run").absolute()}


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\1\0" * 20_000)


def change_the_data(flags, change):
    path = flags["data_path"] + ".bin"
    changes = {"truncate": lambda: os.truncate(path, 0), "overwrite": lambda: overwrite(path)}
    with pytest.raises(anyshard.InputError, match=r"corpus\.bin has changed during the run"):
        train(flags, *[at_step(2, changes[change])] * (os.environ.get("RANK", "0") == "0"))


@pytest.mark.parametrize(("change", "ranks"), [("truncate", 1), ("overwrite", 1), ("truncate", 2)])
def test_a_data_file_that_changes_is_named_and_the_run_is_saved(change, ranks):
    flags = write_corpus()
    anyshard.spawn(change_the_data, 2, flags, change) if ranks == 2 else change_the_data(flags, change)
    step = saved_step()
    assert step in (2, 3)
    assert_same_steps(run(write_corpus()).steps, run(flags | {"save": None}).steps[step:])


def test_a_data_file_that_is_only_touched_or_copied_again_changes_nothing():
    train(write_corpus(), at_step(1, lambda: os.utime("corpus.bin", (1, 1))), at_step(3, write_corpus))
    assert saved_step() == 6


def test_a_passing_read_error_is_retried_and_a_lasting_one_is_no_damage(monkeypatch):
    flags = SMALL | SAVED | {"save_interval": 1}
    train(flags | {"exit_interval": 2})
    real, failures = Path.open, [errno.ESTALE, errno.EIO]

    def flaky(path, *arguments, **options):
        if path.parts[-2:] == ("iter_0000002", "weights-00000.safetensors") and failures:
            raise OSError(failures.pop(), "Stale file handle")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", flaky)
    monkeypatch.setattr(retry, "_PAUSES", (0, 0))
    with anyshard.Trainer(flags) as trainer:
        assert trainer.iteration == 2 and not failures
    failures += [errno.EIO] * 3
    with pytest.raises(anyshard.InputError, match=r"weights-00000\.safetensors cannot be read"):
        anyshard.Trainer(flags)


EXPORTED = SMALL | {"export_hf": "out"}


def test_a_report_inside_the_export_is_refused_at_the_start():
    with pytest.raises(anyshard.InputError, match="--metrics-file lies in it"):
        anyshard.Trainer(EXPORTED | {"metrics_file": "out/metrics.jsonl"})


def put_in_export(name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")


def test_a_file_that_appears_in_the_export_folder_stays_beside_the_model():
    train(EXPORTED, at_step(2, lambda: put_in_export("notes.txt")))
    assert {"notes.txt", "model.safetensors", "config.json"} <= set(os.listdir("out")) and os.listdir() == ["out"]


def test_an_export_that_cannot_go_where_it_should_is_written_elsewhere_and_the_place_is_named():
    with pytest.raises(anyshard.AnyshardError, match=r"holds another config\.json\), so the model is in .*out-new"):
        train(EXPORTED, at_step(2, lambda: put_in_export("config.json")))
    train(EXPORTED | {"export_hf": "expected"})
    assert main(["checkpoint", "diff", "out-new", "expected"]) == 0 and Path("out/config.json").read_text() == "mine"


def test_a_run_that_was_to_end_in_an_export_is_kept_without_save(capfd):
    train(EXPORTED, at_step(2, lambda: signal.raise_signal(signal.SIGTERM)))
    assert "out-checkpoint" in capfd.readouterr().err
    assert_identical(run(SMALL | {"load": "out-checkpoint"}).tensors(), run(SMALL).tensors())


def test_a_finished_command_can_run_again_but_never_takes_another_model_for_its_export():
    command = ["train", *as_argv(EXPORTED | SAVED)]
    assert (main(command), main(command)) == (0, 0)
    assert sorted(os.listdir()) == ["metrics", "out", "run"] and len(read_steps("metrics")) == 6
    assert main([*command, "--train-iters", "8"]) == 2
    shutil.rmtree("out")
    train(EXPORTED | {"seed": 1})
    assert main(command) == 1


def test_keep_last_removes_only_the_link_to_a_checkpoint_that_was_moved():
    def move():
        Path("run/iter_0000001").rename("archive")
        Path("run/iter_0000001").symlink_to("../archive")

    train(SMALL | SAVED | {"save_interval": 1, "keep_last": 2}, at_step(2, move))
    assert sorted(path.name for path in Path("run").glob("iter*")) == ["iter_0000005", "iter_0000006"]
    assert main(["checkpoint", "verify", "archive"]) == 0


def test_a_deleted_save_folder_is_locked_again():
    with anyshard.Trainer(SMALL | SAVED) as trainer:
        trainer.step()
        shutil.rmtree("run")
        trainer.save()
        with pytest.raises(anyshard.InputError, match="in use by another job"):
            anyshard.Trainer(SMALL | SAVED)


def test_a_signal_cuts_a_validation_short(monkeypatch):
    rounds, forward = [], anyshard.engine.engine.Engine.forward

    def signalling(engine, *arguments):
        rounds.append(signal.raise_signal(signal.SIGTERM) if Path("metrics").read_text().count("loss") > 1 else 0)
        forward(engine, *arguments)

    monkeypatch.setattr(anyshard.engine.engine.Engine, "forward", signalling)
    train(SMALL | SAVED | {"split": "1,1", "eval_interval": 2, "eval_iters": 8, "micro_batch_size": 1})
    assert rounds == [0] * 14 + [None] and saved_step() == 2
    assert read_records("metrics")[-1] == {"event": "stop", "iteration": 2, "reason": "signal"}


@pytest.mark.parametrize("command", ["preprocess", "convert"])
def test_a_signal_stops_a_conversion_and_leaves_no_partial_file(command, monkeypatch):
    from anyshard.checkpoint.tensorfile import TensorFileWriter

    train(SMALL | {"save": "run", "train_iters": 1})
    Path("a.jsonl").write_text(json.dumps({"text": "1 2 3"}))
    for writer, method in ((IndexedWriter, "add"), (TensorFileWriter, "write_slabs")):
        monkeypatch.setattr(writer, method, lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    words = {
        "preprocess": "preprocess --input a.jsonl --output-prefix p --tokenizer-type NullTokenizer --vocab-size 9",
        "convert": "checkpoint convert run out --to hf",
    }
    assert main(words[command].split()) == 1 and sorted(os.listdir()) == ["a.jsonl", "run"]


def test_the_export_names_the_best_step_and_every_command_finds_it(capfd):
    flags = EXPORTED | SAVED | {"split": "9,1", "eval_interval": 1, "eval_iters": 1, "keep_best": True, "lr": 0.5}
    train(flags | {"quiet": False, "lr_decay_style": "constant"})
    best = min((r for r in read_records("metrics") if "valid_loss" in r), key=lambda record: record["valid_loss"])
    assert best["iteration"] < 6 and f"last step, 6. Step {best['iteration']} has the best" in capfd.readouterr().err
    for more, key in (([], "best_iteration"), (["--ckpt-step", "best"], "iteration")):
        assert main(["checkpoint", "inspect", "run", "--json", *more]) == 0
        assert json.loads(capfd.readouterr().out)[key] == best["iteration"]


def count_meetings_of_hosts(flags):
    with anyshard.Trainer(flags) as trainer:
        calls, real, step = [], type(trainer._run.world.host).start_all_reduce, trainer.step
        type(trainer._run.world.host).start_all_reduce = lambda g, x: calls.append(g) or real(g, x)
        trainer.step = lambda: (calls.append("step"), step())
        trainer.train()
        steps = [place for place, call in enumerate(calls) if call == "step"]
        return [
            group is trainer._run.engine.mesh.copies for group in calls[steps[-2] + 1 : steps[-1]] if group.size > 1
        ]


def test_a_step_sums_its_counts_and_its_summary_and_holds_no_other_vote():
    calls = anyshard.spawn(count_meetings_of_hosts, 2, SMALL | {"use_distributed_optimizer": True})[0]
    assert calls == [False, False], "two sums, and neither waits behind the replicas' gather"


def test_python_names_the_public_api():
    code = "import anyshard; print(dir(anyshard) == sorted(anyshard.__all__))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"
