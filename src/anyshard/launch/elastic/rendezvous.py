"""Rounds of workers, as torch's elastic agent expects to be handed them.

Torch's own dynamic rendezvous unpickles what it finds in the store, sleeps a second at each turn, compares the hosts'
wall clocks and cannot know whom to wait for. This one keeps its interface and its store, and has a leader instead.
"""

import copy
import dataclasses
import math
import secrets
import time

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from anyshard.comm.network import outward_address
from anyshard.config.launch import LaunchConfig
from anyshard.errors import TrainingError
from anyshard.launch.clock import WatchClock
from anyshard.launch.elastic.leader import Leader, warn
from anyshard.launch.elastic.machine_list import Machines
from anyshard.launch.elastic.state import JobState, Report
from anyshard.launch.elastic.stores import HostedStore, RendezvousStore, serve_store
from anyshard.terminal import say

TICK_SECONDS = 0.05
_BEATS_PER_TIMEOUT = 20
_FENCE_SHARE = 0.75
"""Out of touch for this share of --host-timeout, a host ends its workers, before others can start without it."""
_ABANDON_TIMEOUTS = 30


class Rendezvous(RendezvousHandler):
    """One host's dealings with the store. `sync` must be called every tick, whatever the workers do."""

    def __init__(
        self, config: LaunchConfig, store: RendezvousStore, leader: Leader, new_job: JobState, machines: Machines
    ) -> None:
        self._config, self._store, self._leader, self._new_job, self._machines = (
            config,
            store,
            leader,
            new_job,
            machines,
        )
        self.host, self.report = str(config.host), Report(secrets.token_hex(8))
        self.job = JobState("")
        self._clock = WatchClock()
        self._synced_at = self._job_changed_at = self._job_written_at = self._reported_at = 0.0
        self._ended_at = math.inf
        self._stored_job = self._stored_report = b""
        self._warned = False
        self._next_store: dist.TCPStore | None = None
        self._round_store: dist.TCPStore | None = None

    @property
    def leads(self) -> bool:
        return self.job.leader == self.report.life

    @property
    def seated(self) -> bool:
        return self.job.lives.get(self.host) == self.report.life

    @property
    def out_of_touch(self) -> bool:
        return self._clock.now() - self._synced_at > _FENCE_SHARE * self._config.host_timeout

    def sync(self) -> None:
        try:
            stored_job, stored_report = self._store.read([self._key("job"), self._key("host", self.host)])
            self._follow(stored_job)
            self._prepare_store()
            self._write_report(stored_report)
            self._lead()
            self._synced_at, self._warned = self._clock.now(), False
        except RendezvousConnectionError as error:
            silence = self._clock.now() - self._synced_at
            if silence > _ABANDON_TIMEOUTS * self._config.host_timeout and not (self._config.uses_etcd and self.job.id):
                raise TrainingError(f"{self.host} gives up on the rendezvous store ({error}).") from None
            if self.out_of_touch and not self._warned:
                warn(f"{self.host} cannot reach the rendezvous store ({error}); it keeps trying.")
                self._warned = True

    def next_rendezvous(self) -> RendezvousInfo:
        """Wait for a round that seats this host."""
        while True:
            self.sync()
            job, report = self.job, self.report
            if self.is_closed():
                raise RendezvousGracefulExitError
            if self.seated and report.round != job.round and not self.out_of_touch:
                report.round, report.outcome, report.failure, report.straggler = job.round, None, None, None
                report.facts = {}
                # Each round gets a store of its own, so that no worker can find an earlier round's addresses.
                self._round_store, self._next_store = self._next_store, None
                if job.order != "kill":
                    rank, meeting = list(job.seats).index(self.host), RendezvousStoreInfo(job.address, job.port)
                    return RendezvousInfo(dist.HashStore(), rank, len(job.seats), meeting)
            time.sleep(TICK_SECONDS)

    def is_closed(self) -> bool:
        """Whether this host's part in the job is over."""
        job, wish = self.job, self.report.wish
        if job.exit_status is not None:
            return not self.leads or self._all_have_heard()
        if wish != "stay" and self.out_of_touch:
            return True
        dismissed = bool(self._config.started_for and job.id) and not job.wants(self.host)
        return (wish == "leave" or dismissed) and not self.seated

    def set_closed(self) -> None:
        self.report.wish = "stop"

    def num_nodes_waiting(self) -> int:
        # Newcomers do not restart the workers at once, as in torch: the leader has them save first.
        return 0

    def get_backend(self) -> str:
        return self._config.rdzv_backend

    def get_run_id(self) -> str:
        return str(self._config.rdzv_id)

    def shutdown(self) -> bool:
        """Say goodbye, so that nobody waits out a timeout."""
        self.report.gone = True
        try:
            if self._stored_report:
                self._write_report(self._stored_report)
            if self.leads and self.job.exit_status is None:
                self._write_job(dataclasses.replace(self.job, leader=""))
        except RendezvousConnectionError:
            return False
        finally:
            self._leader.close()
        return True

    def _key(self, *names: str) -> str:
        return "/".join(["/anyshard", self.get_run_id(), *names])

    def _follow(self, stored: bytes) -> None:
        if stored != self._stored_job:
            self._stored_job, self._job_changed_at = stored, self._clock.now()
        job, own_id = JobState.decode(stored), self._config.started_for or self.job.id
        if own_id and (job is None or job.id != own_id):
            if job is None or not self._config.started_for:
                raise TrainingError("the rendezvous store no longer holds this job; start it again.")
            self.job = JobState(own_id, exit_status=0)
        elif job and (own_id or job.exit_status is None):
            self.job = job
        elif self._config.uses_etcd or not self._config.join:
            # The store is new, or holds the remains of a job that ended before this host came.
            self._claim(self._new_job)

    def _claim(self, job: JobState) -> None:
        now = self._clock.now()
        self._leader.take_over(job, self._reports(job), now)
        if not job.beat:
            self._leader.adopt(job, self._machines, now)
        # Whoever still wants the job stopped says so in each report.
        job = dataclasses.replace(job, leader=self.report.life, stopping=False)
        if self._write_job(job) and job.round:
            say(f"anyshard: {self.host} now leads the job.")

    def _lead(self) -> None:
        job, now = self.job, self._clock.now()
        if not job.id or job.exit_status is not None:
            return
        if self.leads:
            job = copy.deepcopy(job)
            events = self._leader.step(job, self._reports(job), now)
            if (job == self.job and not self._beat_is_due(self._job_written_at)) or self._write_job(job):
                self._leader.publish(job, events)
        elif self._config.uses_etcd and (not job.leader or now - self._job_changed_at > self._config.host_timeout):
            self._claim(job)

    def _reports(self, job: JobState) -> dict[str, Report]:
        hosts = list({*job.listed, *job.seats} - {self.host})
        stored = self._store.read([self._key("host", host) for host in hosts]) if hosts else []
        reports = {host: report for host, content in zip(hosts, stored) if (report := Report.decode(content))}
        return reports | {self.host: self.report}

    def _write_job(self, job: JobState) -> bool:
        job.beat += 1
        if written := self._store.swap(self._key("job"), self._stored_job, job.encode()):
            self.job, self._stored_job, self._job_written_at = job, job.encode(), self._clock.now()
        return written

    def _write_report(self, stored: bytes) -> None:
        earlier = Report.decode(stored)
        if self._stored_report and earlier and earlier.life != self.report.life:
            self._stored_report = b""
            raise TrainingError(f"another agent has taken the place of {self.host} in this job.")
        if self.report.encode() != stored or self._beat_is_due(self._reported_at):
            self.report.beat += 1
            if self._store.swap(self._key("host", self.host), stored, content := self.report.encode()):
                self._stored_report, self._reported_at = content, self._clock.now()

    def _beat_is_due(self, last: float) -> bool:
        return self._clock.now() - last > self._config.host_timeout / _BEATS_PER_TIMEOUT

    def _prepare_store(self) -> None:
        """Have a store ready for the next round's workers, on the address by which this host reaches the others."""
        hosted = self._store.endpoint if isinstance(self._store, HostedStore) else None
        if hosted:
            address = hosted.host
        else:
            address = self.report.address or outward_address(endpoint.host for endpoint in self._config.endpoints)
        promised = self.seated and self.report.round != self.job.round
        if self._next_store is None or (address != self.report.address and not promised):
            self._next_store = serve_store(address)
            self.report.address, self.report.port = address, self._next_store.port

    def _all_have_heard(self) -> bool:
        now = self._clock.now()
        self._ended_at = min(self._ended_at, now)
        try:
            others = set(self._leader.living(self._reports(self.job), now)) - {self.host}
        except RendezvousConnectionError:
            return True
        # Spares that are not in the list have no report to go by, and need a moment to read a store that ends here.
        listens = isinstance(self._store, HostedStore) and self._store.endpoint
        return now - self._ended_at >= (self._config.host_timeout if others else 10 * TICK_SECONDS if listens else 0)
