"""A server that is unfit, down, slow or shared gets one message, and costs no finished step."""

import os
import signal
import threading

import pytest

import anyshard
from anyshard.cli.main import main
from anyshard.errors import AnyshardError, InputError
from tests.support.alignment import save_chat_model
from tests.support.jobs import ANYSHARD, Metrics, running, wait_until
from tests.support.lagging import lagging_flags
from tests.support.runs import as_argv, read_records
from tests.support.vllm_server import StandIn


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    flags = lagging_flags(tmp_path_factory.mktemp("server"))
    return flags | {"global_batch_size": 1, "max_turns": 1, "rollout_lag": 0, "no_reference": True, "kl_coef": 0}


@pytest.fixture
def flags(policy, server, tmp_path):
    placed = {"rollout_server": server.url, "rollout_server_folder": tmp_path / "weights"}
    return policy | placed | {"save": tmp_path / "run", "metrics_file": tmp_path / "metrics"}


def saved_step(flags):
    return int((flags["save"] / "latest_checkpointed_iteration.txt").read_text())


def test_a_dry_run_shows_the_server_without_asking_it_and_idle_flags_are_refused(flags, server, capsys):
    assert main(["rl", *as_argv(flags), "--dry-run"]) == 0
    assert f"vLLM at {server.url} (weights through {flags['rollout_server_folder']})" in capsys.readouterr().out
    assert server.paths == []
    for change, message in [
        ({"rollout_ranks": 1}, "--rollout-ranks is for the generator"),
        ({"generator_tp": 2}, "--generator-tp is for the generator"),
        ({"generator_pp": 2}, "--generator-pp is for the generator"),
        ({"generator_copies": 2, "rollout_lag": 1}, "--generator-copies is for the generator"),
        ({"generator_cache_gib": 1}, "--generator-cache-gib is for the generator"),
        ({"replay_routing": True}, "--replay-routing needs anyshard's own generator"),
        ({"temperature": 0.7, "top_p": 0.9}, "drop --temperature, or those two"),
        ({"temperature": 0.001}, "0.01 or more"),
        ({"rollout_server": None}, "--rollout-server-folder has no meaning without --rollout-server"),
        ({"rollout_server": "127.0.0.1:8000"}, "give a URL such as"),
        ({"rollout_server": "http://127.0.0.1:port"}, "give a URL such as"),
        ({"rollout_server": "http://me:secret@127.0.0.1"}, "set VLLM_API_KEY"),
    ]:
        assert main(["rl", *as_argv(flags | change), "--dry-run"]) == 2
        assert message in (said := capsys.readouterr().err) and "secret" not in said


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"key": "open"}, {}, "set VLLM_API_KEY"),
        ({"max_model_len": 255}, {}, "room for 255 tokens, and a rollout may reach 256"),
        ({}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "processed_logprobs"}, {"top_k": 5}, "--logprobs-mode raw_logprobs"),
        ({"load_format": "dummy"}, {}, "--load-format dummy"),
        ({}, {"stop_strings": list("abcde")}, "VLLM_MAX_STOP_STRINGS=5"),
        ({}, {"add_tokens": ["<new>"]}, "serves another model, .*: its vocab_size is 267, and the policy's 268"),
        ({}, {"rollout_server_folder": None}, "needs a trainer on GPUs"),
        ({}, {"rollout_server_folder": __file__}, "cannot be written"),
    ],
)
def test_an_unfit_server_is_refused_and_left_as_it_was(flags, server, monkeypatch, settings, change, message):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    server.settings |= settings
    with pytest.raises(InputError, match=message):
        anyshard.RlTrainer(flags | change)
    assert "/pause" not in server.paths


def test_a_server_that_is_down_or_no_vllm_is_bad_input(flags, server, capsys):
    for answer, message in [(b"<html>", "not JSON"), ({}, "does not describe itself")]:
        server.after = lambda path, usual, answer=answer: answer
        with pytest.raises(InputError, match=message):
            anyshard.RlTrainer(flags)
    server.stop()
    capsys.readouterr()
    assert main(["rl", *as_argv(flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"anyshard: error: --rollout-server {server.url} cannot be reached")


def test_another_model_is_found_by_its_files_its_shapes_or_its_numbers(flags, tmp_path):
    save_chat_model(tmp_path / "other", num_hidden_layers=3, max_position_embeddings=256)
    for folder, more, message in [
        (tmp_path / "other", {}, "serves another model, .*: its num_hidden_layers is 3, and the policy's 2"),
        (tmp_path / "other", {"name": "elsewhere"}, "missing_keys.*It must serve the policy's model"),
        (flags["hf_model"], {"changes": {"hidden_act": "tanh"}}, "serves another model: with the policy's weights"),
    ]:
        with StandIn(folder, **more) as server, pytest.raises(AnyshardError, match=message):
            anyshard.RlTrainer(flags | {"rollout_server": server.url})
    assert not list(flags["rollout_server_folder"].iterdir())


def misbehave(server, at, action, syncs=3):
    """From the first request to the path `at` after that many syncs. The first sync is the trial's."""
    server.before = lambda path: path == at and server.paths.count("/pause") >= syncs and action()


def restart(server):
    server.version = "default"


@pytest.mark.parametrize(
    ("at", "action", "message"),
    [
        ("/v1/completions", StandIn.stop, "cannot be reached"),
        ("/v1/completions", restart, "drew from the weights ['default']"),
        ("/collective_rpc", StandIn.stop, "broke off POST /collective_rpc"),
        pytest.param("/v1/completions", None, "not answered POST /v1/completions within 2 s", marks=pytest.mark.slow),
        pytest.param("/collective_rpc", None, "not answered POST /collective_rpc within 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_in_a_run_is_told_once_after_a_save(flags, server, capsys, at, action, message):
    misbehave(server, at, lambda: action(server) if action else server.stopped.wait())
    capsys.readouterr()
    assert main(["rl", *as_argv(flags | {"rollout_server_timeout": None if action else 2})]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("anyshard:")]
    assert line.startswith(f"anyshard: error: --rollout-server {server.url} ") and message in line
    assert saved_step(flags) == 1
    assert not list(flags["rollout_server_folder"].iterdir())
    server.stop()
    wait_until(lambda: "anyshard-server" not in [thread.name for thread in threading.enumerate()], "threads to end")


def failure_of(config):
    with pytest.raises(AnyshardError) as caught, anyshard.RlTrainer(config) as trainer:
        trainer.train()
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("at", ["/v1/completions", "/collective_rpc"])
@pytest.mark.parametrize("scored_by_a_model", [False, True])
def test_all_ranks_hear_of_a_death_and_save_under_a_lag(flags, server, tmp_path, at, scored_by_a_model):
    if scored_by_a_model:
        save_chat_model(tmp_path / "scorer", head="SequenceClassification", num_labels=1, num_hidden_layers=2)
        flags |= {"reward_model": tmp_path / "scorer"}
    misbehave(server, at, server.stop, syncs=5)
    first, second = anyshard.spawn(failure_of, 2, flags | {"pp": 2, "rollout_lag": 1})
    assert first == second and first.startswith(f"--rollout-server {server.url}")
    assert (
        saved_step(flags) == [each for each in read_records(flags["metrics_file"]) if "loss" in each][-1]["iteration"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("at", ["/v1/completions", "/collective_rpc"])
def test_a_signal_ends_the_wait_for_a_frozen_server(flags, server, tmp_path, at):
    frozen = threading.Event()
    misbehave(server, at, lambda: (frozen.set(), server.stopped.wait()))
    with running([*ANYSHARD, "rl", *as_argv(flags | {"tp": 2})], tmp_path / "log") as job:
        wait_until(frozen.is_set, "the server to freeze", job)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(60) == 0
    assert saved_step(flags) == Metrics(flags["metrics_file"]).steps[-1]["iteration"] == 1
