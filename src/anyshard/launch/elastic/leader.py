"""What the leading agent does besides its own host's work: it watches the list and the hosts, and keeps the record."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Collection, Mapping, Sequence

from anyshard.comm.network import address_towards, is_loopback, names_this_machine, own_address
from anyshard.config.launch import LaunchConfig
from anyshard.errors import InputError
from anyshard.launch.elastic.machine_list import MachineList, Machines, add_slots
from anyshard.launch.elastic.rounds import Event, advance
from anyshard.launch.elastic.ssh import RemoteAgents, ssh_command
from anyshard.launch.elastic.state import JobState, Report
from anyshard.launch.elastic.stores import HostedStore, RendezvousStore
from anyshard.terminal import say, warn
from anyshard.training.report.sinks import MetricsFile

_ARRIVAL_TIMEOUTS = 6
"""A newly listed host is waited for this many times --host-timeout, so that hosts added together join together."""


class Leader:
    def __init__(
        self, config: LaunchConfig, command: Sequence[str], store: RendezvousStore, machines: MachineList
    ) -> None:
        self._config, self._command, self._store, self._machines = config, command, store, machines
        self._remote = RemoteAgents(config.host_timeout, warn)
        self._heard: dict[str, tuple[tuple[str, int], float]] = {}
        self._awaited: dict[str, float] = {}
        self._resume_at = self._ssh_from = -math.inf
        self._unwritten: list[Event] = []
        self._listed: Machines = {}
        """Kept here too, as an edit of the list must not be lost with a failed write to the store."""
        self._unproven: Machines | None = None
        self._looked_up: set[str] = set()

    def take_over(self, job: JobState, reports: Mapping[str, Report], now: float) -> None:
        """Begin to lead. The seated hosts are presumed alive, unless one is the leader that fell silent."""
        self._heard = {
            host: ((report.life, report.beat), now if host in job.seats and report.life != job.leader else -math.inf)
            for host, report in reports.items()
        }
        self._listed = job.listed
        if job.beat:
            self._machines.forget()
        self._resume_at = self._ssh_from = now + (self._config.host_timeout / 2 if job.round else 0)

    def adopt(self, job: JobState, machines: Machines, now: float, living: Collection[str] = ()) -> None:
        """Make that the job's list, with this machine under the one name that its agent has."""
        listed: Machines = {}
        for host, slots in machines.items():
            own = isinstance(self._store, HostedStore) and names_this_machine(host)
            add_slots(listed, str(self._config.host) if own else host, slots)
        wanted = [host for host, slots in listed.items() if slots != 0]
        deadline = now + _ARRIVAL_TIMEOUTS * self._config.host_timeout
        self._awaited |= {host: deadline for host in wanted if not job.wants(host)}
        # Any stray word is a host's name, and must not be enough to stop the job.
        self._unproven = listed if job.seats and wanted and not set(wanted) & set(living) else None
        if self._unproven:
            warn("no host of the new machine list is up yet, so the job keeps its machines until one is.")
            listed = listed | {host: job.listed[host] for host in job.seats if host in job.listed}
        job.listed = self._listed = listed
        if not job.seats and (absent := [host for host in wanted if host not in (*living, self._config.host)]):
            names = ", ".join(absent) if len(absent) <= 8 else f"{len(absent)} hosts"
            say(f"anyshard: waiting up to {deadline - now:.0f} s for {names}")

    def step(self, job: JobState, reports: Mapping[str, Report], now: float) -> list[Event]:
        living = self.living(reports, now)
        if (machines := self._machines.poll(now)) is not None:
            self.adopt(job, machines, now, living)
        if self._unproven and any(slots != 0 and host in living for host, slots in self._unproven.items()):
            self._listed, self._unproven = self._unproven, None
        job.listed = self._listed
        if not (self._config.no_ssh or job.stopping) and now >= self._ssh_from:
            self._start_agents(job, living, now)
        self._awaited = {
            host: deadline
            for host, deadline in self._awaited.items()
            if now < deadline and job.wants(host) and not (host in living and living[host].ready)
            if not self._remote.has_failed(host)
        }
        events = advance(job, living, self._config, hold=bool(self._awaited) or now < self._resume_at)
        if any(event["event"] == "failure" for event in events):
            # The first restart is at once; a passing fault of a disk or network gets a little longer each time.
            self._resume_at = now + min(2 ** (job.failures - 1) - 1, 60)
        return events

    def living(self, reports: Mapping[str, Report], now: float) -> dict[str, Report]:
        for host, report in reports.items():
            if host not in self._heard:
                # A report that was there at first sight may be an earlier job's, so only a change counts.
                self._heard[host] = ((report.life, report.beat), -math.inf)
            elif self._heard[host][0] != (report.life, report.beat):
                self._heard[host] = ((report.life, report.beat), now)
        return {
            host: report
            for host, report in reports.items()
            if not report.gone and (now - self._heard[host][1] < self._config.host_timeout or host == self._config.host)
        }

    def publish(self, job: JobState, events: list[Event]) -> None:
        """Tell the user. A script's metrics file is known only once it runs, so its first events wait for that."""
        for event in events:
            if event["event"] != "failure":
                say(f"anyshard: {event['message']}")
            elif job.exit_status is None:
                count = f"{job.failures} of --max-restarts {self._config.max_restarts}"
                warn(f"{event['message']}\nStarting again ({count}).")
            self._unwritten.append(event | {"time": time.time()})
        if self._unwritten and (path := job.facts.get("metrics_file")):
            events, self._unwritten = self._unwritten, []
            # If it cannot be written, rank 0 will end the job with that message.
            with contextlib.suppress(InputError, OSError), contextlib.closing(MetricsFile(path)) as file:
                for event in events:
                    file.report(event)

    def close(self) -> None:
        self._remote.close()

    def _start_agents(self, job: JobState, living: Mapping[str, Report], now: float) -> None:
        wanted = [host for host in job.listed if job.wants(host)]
        silent = [host for host in wanted if host not in living and not names_this_machine(host)]
        endpoints, store = self._config.rdzv_endpoint, self._store
        if silent and isinstance(store, HostedStore):
            for host in [host for host in silent if host not in self._looked_up]:
                if not store.endpoint or (is_loopback(store.endpoint.host) and not endpoints):
                    self._looked_up.add(host)
                    self._listen_towards(store, host)
            endpoints = (str(store.endpoint),)
        config = dataclasses.replace(self._config, rdzv_endpoint=endpoints, join=bool(endpoints), started_for=job.id)
        self._remote.tend(
            wanted, silent, lambda host: ssh_command(dataclasses.replace(config, host=host), self._command), now
        )

    def _listen_towards(self, store: HostedStore, host: str) -> None:
        try:
            address = address_towards(host)
        except InputError:
            # Ssh may know the name as an alias.
            address = own_address()
        if not store.endpoint or not is_loopback(address):
            store.listen(address)
