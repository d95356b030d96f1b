import itertools
import sys

import pytest

from anyshard.store import client, lease
from anyshard.store.paths import path_of
from tests.support.jobs import free_port, running, wait_until
from tests.support.stores import Proxy, client_settings, listens


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("moto") / "log"
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], log) as moto:
        wait_until(lambda: listens(port), "moto to listen", moto)
        with Proxy(port) as proxy:
            proxy.buckets = (path_of(f"s3://bucket-{number}") for number in itertools.count())
            yield proxy


@pytest.fixture
def proxy(server, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in client_settings(server.server_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(lease, "LOOK_SECONDS", 0.001)
    # A lease is then renewed only by a save, so every request is one that the test has caused.
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)
    server.fault = lambda request: None
    server.log.clear()
    return server


@pytest.fixture
def bucket(proxy):
    url = next(proxy.buckets)
    url.client.call("", "create_bucket")
    return url


@pytest.fixture
def impatient(monkeypatch):
    for name in ("PATIENCE_SECONDS", "FIRST_PATIENCE_SECONDS"):
        monkeypatch.setattr(client, name, 0)
