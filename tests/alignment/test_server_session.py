"""Single requests to a server: how many are open, what is tried again, and which answers are refused."""

import contextlib
import functools
import math
import socket
import threading
import time

import pytest

from anyshard.alignment.server.client import Client
from anyshard.alignment.server.completions import completion_of
from anyshard.alignment.server.served import differences
from anyshard.alignment.server.session import ServerSession
from anyshard.comm.group import Group
from anyshard.config.placement import PlacementConfig
from anyshard.errors import TrainingError
from anyshard.inference.requests import Request, Sampling
from anyshard.training.watchdog import Watchdog
from tests.support.alignment import save_chat_model
from tests.support.jobs import wait_until
from tests.support.tokenizers import VOCAB_SIZE
from tests.support.vllm_server import Refusal, StandIn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat_model(folder := tmp_path_factory.mktemp("served"), num_hidden_layers=1)
    return folder


@pytest.fixture
def server(folder):
    with StandIn(folder) as server:
        yield server


def session_at(url, most_open=8, timeout=60):
    client = Client(
        PlacementConfig(rollout_server=url, rollout_server_timeout=timeout), Watchdog(600, lambda: math.inf)
    )
    read = functools.partial(completion_of, label="default", vocab_size=VOCAB_SIZE)
    return contextlib.closing(ServerSession(client, Group(), Sampling(max_new_tokens=3), read, most_open))


def finish(session):
    finished = {}
    while session.pending:
        finished |= session.advance()
    return finished


def test_requests_wait_their_turn_and_go_on_without_being_asked_for(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open")
    server.settings["key"], go = "open", threading.Event()
    server.before = lambda path: go.wait()
    with session_at(server.url, most_open=2) as session:
        tickets = [session.submit(Request([5, 6], seed)) for seed in (1, 2, 3, 1, 4)]
        wait_until(lambda: len(server.paths) >= 2, "two requests")
        assert (session.advance(), len(server.paths)) == ({}, 2)
        session.cancel(tickets[2])
        go.set()
        wait_until(lambda: len(server.paths) >= 4, "the others")
        finished = finish(session)
    assert (sorted(finished), len(server.paths)) == ([0, 1, 3, 4], 4)
    assert finished[0] == finished[3] != finished[1]


def test_a_passing_failure_is_tried_again(server):
    def busy_once(path):
        if len(server.paths) == 1:
            raise Refusal(503, "busy")

    server.before = busy_once
    with session_at(server.url) as session:
        session.submit(Request([5]))
        assert len(finish(session)[0].tokens) == 3


def test_an_answer_in_drops_times_out_and_its_connection_is_closed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with session_at(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.2) as session:
            session.submit(Request([5]))
            connection, _ = listener.accept()
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n")
            with pytest.raises(TrainingError, match=r"within 0\.2 s.*--rollout-server-timeout"):
                for _ in range(400):
                    connection.sendall(b" ")
                    session.advance()
        with connection, pytest.raises(ConnectionError):
            for _ in range(400):
                connection.sendall(b" ")
                time.sleep(0.01)


def test_completions_that_could_not_be_trained_on_are_refused(server):
    for change, message in [
        ({"finish_reason": "abort"}, "the reason 'abort'"),
        ({"weight_versions": None}, "cannot be read"),
        ({"token_ids": [1, 2]}, "does not fit its request"),
        ({"prompt_token_ids": [0, 5]}, "does not fit its request"),
        ({"token_ids": [1, 2, VOCAB_SIZE]}, "an id outside"),
        ({"logprobs": {"token_logprobs": [-1, math.nan, -1]}}, "not finite"),
        ({"token_ids": [1], "logprobs": {"token_logprobs": [-1]}}, "at 1 of 3 tokens"),
    ]:
        server.after = lambda path, answer, change=change: {"choices": [answer["choices"][0] | change]}
        with session_at(server.url) as session, pytest.raises(TrainingError, match=message):
            session.submit(Request([5]))
            finish(session)


def test_configs_are_compared_whichever_way_they_are_spelled():
    own = {"hidden_size": 8, "head_dim": 4, "rope_theta": 1e4, "rope_scaling": None}
    same = {"text_config": {"hidden_size": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}}}
    assert differences(same, own) == []
    stretched = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5}}
    assert [line.split()[1] for line in differences(stretched, own)] == ["rope_theta", "rope_factor"]
