"""The ranks of one host, as their launcher sees them: forked at once, watched, and blamed when the job breaks."""

import contextlib
import math
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import pickle
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from anyshard.errors import TrainingError
from anyshard.launch.clock import WatchClock
from anyshard.launch.worker import BEAT_SECONDS, Beat, Facts, Failure, FailureKind, RankCall, Stream, run_worker
from anyshard.signals import STOP_SIGNALS

# The backward pass imports the second, and with it SymPy, on its first use.
_PRELOAD = ["anyshard.training.trainer", "torch.fx.experimental.symbolic_shapes"]
_GRACE_SECONDS = 1.0
_SUSPICIOUS_SILENCE = 5 * BEAT_SECONDS


@dataclass
class _Worker:
    rank: int
    process: BaseProcess
    pipe: Connection
    heard_at: float | None = None
    place: str | None = None
    ended: bool = False


class ProcessPool:
    """patience: the seconds without a sign of life after which a rank counts as frozen."""

    def __init__(self, patience: float = math.inf) -> None:
        self._patience, self._clock = patience, WatchClock()
        self._workers: list[_Worker] = []
        self._failures: list[Failure] = []
        self._first_failure_at = math.inf
        self.results: dict[int, Any] = {}
        self.facts: dict[str, Any] = {}
        """The latest of what the ranks have told."""

    def start(self, task: RankCall, ranks: range, world_size: int) -> None:
        context = multiprocessing.get_context("forkserver")
        for local_rank, rank in enumerate(ranks):
            seat = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(ranks)}
            ours, theirs = context.Pipe()
            args = (task, {name: str(value) for name, value in seat.items()}, theirs, Stream(1), Stream(2))
            process = context.Process(target=run_worker, args=args)
            try:
                process.start()
            except BaseException:
                ours.close()
                raise
            finally:
                theirs.close()
            self._workers.append(_Worker(rank, process, ours))

    @property
    def pids(self) -> list[int | None]:
        return [worker.process.pid for worker in self._workers]

    @property
    def succeeded(self) -> bool:
        return len(self.results) == len(self._workers)

    @property
    def alive(self) -> bool:
        return any(worker.process.is_alive() for worker in self._workers)

    def watch(self, seconds: float = BEAT_SECONDS) -> None:
        """Take in what the ranks have sent, waiting at most that long for the first word."""
        while (running := self._running()) and (ready := wait([worker.pipe for worker in running], seconds)):
            for worker in running:
                if worker.pipe in ready:
                    self._receive(worker)
            seconds = 0
        for worker in self._running():
            if self._silence(worker) > self._patience:
                self._fail(worker, Failure(TrainingError(self._frozen(worker)), 0.0))

    def failure(self, final: bool = False) -> Failure | None:
        """Return the cause among the failures. One makes its peers fail too, so theirs wait a moment for it."""
        cause = min(self._failures, key=lambda failure: (failure.kind, failure.when), default=None)
        settled = final or not self._running() or self._clock.now() - self._first_failure_at > _GRACE_SECONDS
        return cause if cause and (settled or cause.kind <= FailureKind.INTERRUPTED) else None

    def straggler(self) -> str | None:
        """Name the rank that others most likely waited for, if one of ours looks it."""
        if not (running := self._running()):
            return None
        if self._silence(quietest := max(running, key=self._silence)) > _SUSPICIOUS_SILENCE:
            return self._frozen(quietest)
        stuck = (f"rank {w.rank} is stuck in {w.place} while the others wait for it." for w in running if w.place)
        return next(stuck, None)

    def ask_to_pause(self) -> None:
        for worker in self._running():
            with contextlib.suppress(OSError):
                worker.pipe.send_bytes(b"pause")

    def terminate(self) -> None:
        for worker in self._workers:
            worker.process.terminate()

    def kill(self) -> None:
        for worker in self._workers:
            worker.ended = True
            worker.process.kill()

    def close(self) -> None:
        self.kill()
        for worker in self._workers:
            worker.process.join()
            worker.pipe.close()

    def _running(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.ended]

    def _receive(self, worker: _Worker) -> None:
        try:
            message = pickle.loads(worker.pipe.recv_bytes())
        except (EOFError, OSError):
            message = _death(worker)
        worker.heard_at = self._clock.now()
        if isinstance(message, Beat):
            worker.place = message.place
        elif isinstance(message, Facts):
            self.facts |= message.values
        elif isinstance(message, Failure):
            self._fail(worker, message)
        else:
            worker.ended, self.results[worker.rank] = True, message.value

    def _fail(self, worker: _Worker, failure: Failure) -> None:
        worker.ended = True
        self._failures.append(failure)
        self._first_failure_at = min(self._first_failure_at, self._clock.now())

    def _silence(self, worker: _Worker) -> float:
        # Before its first word, a rank is importing the caller's modules, which may take any time.
        return 0.0 if worker.heard_at is None else self._clock.now() - worker.heard_at

    def _frozen(self, worker: _Worker) -> str:
        seconds = self._silence(worker)
        return f"rank {worker.rank} is frozen: process {worker.process.pid} gave no sign of life for {seconds:.0f} s."


def timeout_message(straggler: str, cause: str) -> str:
    """cause: what the rank that gave up reported."""
    aborted = f" Then {cause} NCCL does that to a rank that has waited too long." if "by SIGABRT" in cause else ""
    return f"{straggler}{aborted} The job timed out; if that rank is only slow, raise --distributed-timeout-minutes."


def start_fork_server(more_modules: Sequence[str] = ()) -> None:
    """Start the process that imports torch once for all workers.

    It inherits blocked stop signals and keeps them so. A signal to the whole process group would otherwise end it,
    and its workers would look dead while they are still saving.
    """
    multiprocessing.forkserver.set_forkserver_preload([*_PRELOAD, *more_modules])
    # Starting the resource tracker unblocks these signals, so that comes first.
    multiprocessing.resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def await_fork_server() -> None:
    """Return once its imports are done, so that no later fork blocks."""
    process = multiprocessing.get_context("forkserver").Process()
    process.start()
    process.join()


def _death(worker: _Worker) -> Failure:
    worker.process.join(10 * _GRACE_SECONDS)
    code = worker.process.exitcode or 0
    if -code in STOP_SIGNALS:
        error = TrainingError("stopped by a signal outside the training loop; nothing is lost.")
        return Failure(error, 0.0, FailureKind.INTERRUPTED)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    # NCCL's watchdog aborts the ranks that waited too long, which are the healthy ones.
    kind = FailureKind.TIMED_OUT if code == -signal.SIGABRT else FailureKind.ERROR
    return Failure(TrainingError(f"rank {worker.rank} {how}.{hint}"), 0.0, kind)
