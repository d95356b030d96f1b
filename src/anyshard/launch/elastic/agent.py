"""One host's workers, under the loop of torch's elastic agent."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event

from anyshard.comm.network import LOOPBACK, interface_with
from anyshard.config.launch import LaunchConfig
from anyshard.errors import TrainingError
from anyshard.launch.elastic.rendezvous import TICK_SECONDS, Rendezvous
from anyshard.launch.elastic.supervisor import Briefing, run_supervised
from anyshard.launch.pool import ProcessPool
from anyshard.launch.worker import Failure, FailureKind, RankCall


class Agent(SimpleElasticAgent):
    """Forks the workers of each round that seats this host, and carries out the leader's orders.

    Torch counts restarts per host. Here the leader counts them for the whole job, so torch's limit is out of reach.
    """

    def __init__(self, config: LaunchConfig, rendezvous: Rendezvous, entry: Callable[[], object]) -> None:
        spec = WorkerSpec("trainer", 1, rendezvous, None, "anyshard", (), sys.maxsize, monitor_interval=TICK_SECONDS)
        super().__init__(spec)
        self._config, self._meeting, self._entry = config, rendezvous, entry
        self._started_at = time.monotonic()
        self._pool = ProcessPool()
        self._pausing = self._killed = False

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        job = self._meeting.job
        ranks = job.ranks_of(self._meeting.host)
        return [Worker(local_rank, rank, rank, job.size, job.size) for local_rank, rank in enumerate(ranks)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        job, report = self._meeting.job, self._meeting.report
        interface = interface_with(report.address if len(job.seats) > 1 else LOOPBACK)
        environment = ({"GLOO_SOCKET_IFNAME": interface} if interface else {}) | dict(os.environ)
        environment |= {
            "MASTER_ADDR": job.address,
            "MASTER_PORT": str(job.port),
            "GROUP_RANK": str(worker_group.group_rank),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str(job.round - 1),
        }
        minutes = (time.monotonic() - self._started_at) / 60
        briefing = Briefing(self._config, job.facts, job.reason == "host lost", minutes)
        self._pool, self._pausing, self._killed = ProcessPool(self._config.worker_timeout), False, False
        report.busy = True
        task = RankCall(run_supervised, (briefing, self._entry), environment)
        self._pool.start(task, job.ranks_of(self._meeting.host), job.size)
        return dict(enumerate(self._pool.pids))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        meeting, pool, report = self._meeting, self._pool, self._meeting.report
        self._observe()
        meeting.sync()
        job = meeting.job
        if not self._killed and (job.order == "kill" or job.round != report.round or not meeting.seated):
            self._kill(None)
        elif not self._killed and meeting.out_of_touch:
            error = TrainingError(f"{meeting.host} lost touch with the rendezvous store.")
            self._kill(Failure(error, time.time(), FailureKind.INTERRUPTED))
        elif job.order == "pause" and not self._pausing:
            self._pausing = True
            pool.ask_to_pause()
        # A process can take long to give up its device, and this host must not fall silent meanwhile.
        report.busy = not self._killed or pool.alive
        return RunResult(WorkerState.HEALTHY if report.busy else WorkerState.UNHEALTHY)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._pool.close()

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._pool.close()

    def _construct_event(self, state: str, source: Any, *args: Any, **kwargs: Any) -> Event:
        # Torch's asks a name server for this host's name each time, which can take longer than --host-timeout.
        return Event(state, source)

    def _observe(self, final: bool = False) -> None:
        pool, report = self._pool, self._meeting.report
        pool.watch(0)
        report.facts = dict(pool.facts)
        if failure := pool.failure(final):
            self._blame(failure)
        elif pool.succeeded:
            report.outcome = "finished" if all(pool.results.values()) else "paused"

    def _kill(self, cause: Failure | None) -> None:
        self._observe(final=True)
        self._meeting.report.straggler = self._pool.straggler()
        if cause:
            self._blame(cause)
        self._pool.kill()
        self._killed = True

    def _blame(self, failure: Failure) -> None:
        where = f"on {self._meeting.host}, " if len(self._meeting.job.seats) > 1 else ""
        status = getattr(failure.error, "exit_status", 1)
        message = (where if status == 1 else "") + (str(failure.error) or "a worker was interrupted.")
        report = self._meeting.report
        if not self._killed:
            report.failure = {"kind": failure.kind, "when": failure.when, "message": message, "status": status}
