"""What becomes of an agent that ssh started when that connection ends."""

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO

from anyshard.config.launch import LaunchConfig
from anyshard.terminal import say


@contextlib.contextmanager
def tied_to_ssh(config: LaunchConfig) -> Iterator[None]:
    """With the built-in store the agent dies with the connection. With etcd it lives on, and its output must too."""
    if config.started_for and config.uses_etcd:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with _through_log_file(f"anyshard-{config.started_for}-"):
            yield
        return
    if config.started_for:
        threading.Thread(target=_exit_at_end_of_input, daemon=True).start()
    yield


def _exit_at_end_of_input() -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    os._exit(1)


@contextlib.contextmanager
def _through_log_file(prefix: str) -> Iterator[None]:
    """Send all output to a file, and copy it from there: a write to a dead connection would fail or block for ever."""
    descriptor, path = tempfile.mkstemp(".log", prefix)
    connection, done = os.fdopen(os.dup(2), "wb"), threading.Event()
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)
    say(f"anyshard: this agent's output is also in {os.uname().nodename}:{path}")
    copier = threading.Thread(target=_copy, args=(path, connection, done), daemon=True)
    copier.start()
    try:
        yield
    finally:
        done.set()
        copier.join(1)


def _copy(path: str, connection: BinaryIO, done: threading.Event) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as log:
        last = False
        while not last:
            last = done.wait(0.1)
            connection.write(log.read())
            connection.flush()
