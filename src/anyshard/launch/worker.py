"""The life of one rank, in the process that a launcher forked for it."""

import contextlib
import gc
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.connection import Connection
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from anyshard.errors import AnyshardError, TrainingError
from anyshard.signals import STOP_SIGNALS

BEAT_SECONDS = 0.25
_TIMED_OUT = re.compile(r"[Tt]imed out|[Tt]imeout")
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Timed out|wait timeout|gloo/transport|NCCL|Socket closed"
)
_COMMUNICATION = re.compile(r"anyshard/comm/|torch/(distributed|cuda)/")


class FailureKind(IntEnum):
    """Of several ranks' failures, the lowest kind is the cause."""

    ERROR = 0
    INTERRUPTED = 1
    TIMED_OUT = 2
    LOST_PEER = 3


@dataclass(frozen=True)
class Failure:
    error: BaseException
    when: float
    kind: FailureKind = FailureKind.ERROR


@dataclass(frozen=True)
class RankCall:
    function: Callable[..., Any]
    """Called with the rank's `LauncherPipe`, then `args`."""
    args: tuple[Any, ...]
    environment: dict[str, str]


class Beat(NamedTuple):
    place: str | None
    """The line that the rank is running, or None while it waits for other ranks."""


class Facts(NamedTuple):
    values: dict[str, Any]


class Result(NamedTuple):
    value: Any


class LauncherPipe:
    """A rank's end of the pipe to its launcher. It sends signs of life, and the rank dies when the launcher does."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self.pause_requested = False
        self.has_work_to_save = False
        """Until this is set, a request to pause ends the process by SIGTERM."""
        threading.Thread(target=self._listen, name="anyshard-link", daemon=True).start()

    def send(self, message: Beat | Facts | Result | Failure) -> None:
        encoded = pickle.dumps(message)
        with self._lock:
            self._pipe.send_bytes(encoded)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.send(Beat(_place_of_main_thread()))
                if self._pipe.poll(BEAT_SECONDS):
                    self._pipe.recv_bytes()
                    self.pause_requested = True
                    if not self.has_work_to_save:
                        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(1)


class Stream:
    """Hands a worker the launcher's present stdout or stderr; the fork server has those of its own start."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (DupFd(self.descriptor), self.descriptor)


def _adopt(duplicate: Any, descriptor: int) -> None:
    os.dup2(received := duplicate.detach(), descriptor)
    os.close(received)


def run_worker(task: RankCall, seat: dict[str, str], pipe: Connection, *streams: object) -> None:
    # A collection would walk all that the fork server has imported, and so copy the pages that the ranks share.
    gc.freeze()
    _spare_a_semaphore()
    os.environ.clear()
    os.environ.update(task.environment | seat)
    try:
        pipe.send_bytes(pickle.dumps(Beat(None)))
    except OSError:
        # The launcher was stopped while this rank was being forked.
        return
    # Started while stop signals are blocked, its thread never takes one.
    link = LauncherPipe(pipe)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        _finish(link, Result(task.function(link, *task.args)))
    except BaseException as error:
        _finish(link, _describe_failure(error, seat["RANK"]))
    # Peers may still be reading what this rank sent, so its sockets stay open until the launcher ends it.
    threading.Event().wait()


def _spare_a_semaphore() -> None:
    """A progress bar would make one for its lock. Ranks are killed at their end, so Python would warn of a leak."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def _finish(link: LauncherPipe, outcome: Result | Failure) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    link.send(outcome)


def _describe_failure(error: BaseException, rank: str) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure(error, time.time(), FailureKind.INTERRUPTED)
    if isinstance(error, AnyshardError):
        return Failure(error, time.time())
    kind = FailureKind.ERROR
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        kind = FailureKind.TIMED_OUT if _TIMED_OUT.search(str(error)) else FailureKind.LOST_PEER
    return Failure(TrainingError(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"), time.time(), kind)


def _place_of_main_thread() -> str | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None or _COMMUNICATION.search(frame.f_code.co_filename):
        return None
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})"
