"""Running a function on several local ranks. The launcher itself never imports torch."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from anyshard.config.environment import seat_from_environment
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import TrainingError
from anyshard.launch.pool import ProcessPool, start_fork_server, timeout_message
from anyshard.launch.worker import FailureKind, LauncherPipe, RankCall
from anyshard.signals import handling_stop_signals

T = TypeVar("T")
_LEAST_PATIENCE_SECONDS = 5.0


def spawn(function: Callable[..., T], processes: int, *args: Any) -> list[T]:
    """Call `function(*args)` on that many new local processes, which share a process group, and return the results.

    The function, arguments and results must pickle. If one rank fails, all are ended and its error is raised here.
    SIGTERM, SIGHUP and Ctrl-C are passed on, so that a trainer saves and stops.
    """
    return _spawn(function, processes, args, math.inf)


def on_all_ranks(function: Callable[..., T], config: ParallelConfig, *args: Any) -> T:
    """Call `function` once per rank of the job that the flags or the environment describe. Returns our first result."""
    processes = local_processes(config)
    patience = max(60 * config.distributed_timeout_minutes, _LEAST_PATIENCE_SECONDS)
    return function(*args) if processes == 1 else _spawn(function, processes, args, patience)[0]


def local_processes(config: ParallelConfig) -> int:
    """Return how many processes to start: 1, which is this one, if a launcher already made it a rank."""
    config.check_processes()
    return 1 if seat_from_environment(os.environ) else config.nproc_per_node or config.fewest_ranks


def _spawn(function: Callable[..., T], processes: int, args: tuple[Any, ...], patience: float) -> list[T]:
    pool, signals = ProcessPool(patience), list[int]()

    def pass_on(number: int) -> None:
        signals.append(number)
        # A terminal sends Ctrl-C to the workers too, and they would take a second one as the order to abort.
        pool.terminate()

    start_fork_server()
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"} | dict(os.environ)
    with (
        tempfile.TemporaryDirectory(prefix="anyshard-") as folder,
        handling_stop_signals(pass_on),
        contextlib.closing(pool),
    ):
        task = RankCall(_in_process_group, (str(Path(folder, "store")), function, args), environment)
        pool.start(task, range(processes), processes)
        # Raised any sooner, this would leave a rank that is being forked with nobody to end it.
        if signals:
            raise KeyboardInterrupt
        while not pool.succeeded:
            pool.watch()
            if failure := pool.failure():
                straggler = pool.straggler() if failure.kind == FailureKind.TIMED_OUT else None
                raise TrainingError(timeout_message(straggler, str(failure.error))) if straggler else failure.error
        return [pool.results[rank] for rank in range(processes)]


def _in_process_group(link: LauncherPipe, store: str, function: Callable[..., T], args: tuple[Any, ...]) -> T:
    import torch.distributed as dist

    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
    return function(*args)
