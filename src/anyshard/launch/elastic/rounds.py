"""The leader's decisions: when a round of workers ends, why, and who sits in the next. No input or output."""

from collections.abc import Mapping
from typing import Any

from anyshard.config.launch import LaunchConfig
from anyshard.launch.elastic.state import JobState, Order, Report
from anyshard.launch.pool import timeout_message
from anyshard.launch.worker import FailureKind

Event = dict[str, Any]


def advance(job: JobState, reports: Mapping[str, Report], config: LaunchConfig, hold: bool = False) -> list[Event]:
    """Move `job` on, given the reports of the living hosts, and return what happened.

    hold: more hosts are about to arrive, so neither start nor grow yet.
    """
    job.stopping |= any(report.wish == "stop" for report in reports.values())
    offer = _offer(job, reports, config)
    if job.seats:
        members = {host: reports[host] for host in job.seats if _is_member(job, host, reports)}
        job.lost = [host for host in job.seats if host not in members]
        current = [report for report in members.values() if report.round == job.round]
        _learn(job, current)
        job.order = _order(job, current, offer, config, hold)
        job.announced |= job.order == "pause"
        over = job.order == "kill" and len(current) == len(members) and not any(report.busy for report in current)
        return _conclude(job, current, config) if over else []
    if job.stopping:
        job.exit_status = 0
        return [{"event": "stopped", "message": "the job is stopped by a signal; the same command goes on from here."}]
    return [] if hold else _begin(job, reports, offer, config)


def _offer(job: JobState, reports: Mapping[str, Report], config: LaunchConfig) -> dict[str, int]:
    return {
        host: config.gpus_per_node or report.devices if slots is None else slots
        for host, slots in job.listed.items()
        if (report := reports.get(host)) and report.ready and report.wish == "stay"
    }


def _is_member(job: JobState, host: str, reports: Mapping[str, Report]) -> bool:
    return host not in job.lost and host in reports and reports[host].life == job.lives[host]


def _learn(job: JobState, reports: list[Report]) -> None:
    for report in reports:
        if report.facts.get("saved") not in (None, job.facts.get("saved")):
            job.failures = 0
        job.facts |= report.facts


def _usable(job: JobState, slots: int, config: LaunchConfig) -> int:
    if slots < config.min_slots:
        return 0
    if fixed := job.facts.get("fixed_size"):
        return fixed if slots >= fixed else 0
    while job.usable.get(str(slots), slots) < slots:
        slots = job.usable[str(slots)]
    return slots


def _order(job: JobState, reports: list[Report], offer: dict[str, int], config: LaunchConfig, hold: bool) -> Order:
    ended = len(reports) == len(job.seats) and all(report.outcome for report in reports)
    if job.order == "kill" or ended or job.lost or any(report.failure for report in reports):
        return "kill"
    size = _usable(job, sum(offer.values()), config)
    shrinks = not size or any(offer.get(host, 0) < seats for host, seats in job.seats.items())
    return "pause" if job.stopping or shrinks or (size > job.size and not hold) else job.order


def _conclude(job: JobState, reports: list[Report], config: LaunchConfig) -> list[Event]:
    failures = [report.failure for report in reports if report.failure]
    failure = min(failures, key=lambda failure: (failure["kind"], failure["when"]), default=None)
    size, job.seats, job.lives = job.size, {}, {}
    job.reason = "machines changed" if job.announced else "paused by a signal"
    if (usable := job.facts.pop("usable", None)) is not None:
        job.usable[str(size)], job.reason = usable, f"no layout for {size} slots"
    elif job.lost:
        job.reason, message = "host lost", f"lost {', '.join(job.lost)}: no word for {config.host_timeout:g} s."
        if job.stopping:
            job.exit_status, job.message = 1, f"{message} The steps since the last checkpoint may be lost."
        return [{"event": "host_lost", "hosts": job.lost, "message": message}]
    elif failure and not (
        failure["kind"] in (FailureKind.INTERRUPTED, FailureKind.LOST_PEER) and (job.announced or job.stopping)
    ):
        straggler = next((report.straggler for report in reports if report.straggler), None)
        named = (
            straggler and failure["kind"] == FailureKind.TIMED_OUT and timeout_message(straggler, failure["message"])
        )
        return _count_failure(job, named or failure["message"], failure["status"], config)
    elif all(report.outcome == "finished" for report in reports):
        job.exit_status = 0
    return []


def _count_failure(job: JobState, message: str, status: int, config: LaunchConfig) -> list[Event]:
    job.failures, job.reason = job.failures + 1, "failure"
    # Input that has never worked will not work the next time either.
    if job.stopping or job.failures > config.max_restarts or (status == 2 and not job.facts.get("trained")):
        job.exit_status, job.message = status, message
    return [{"event": "failure", "failures": job.failures, "message": message}]


def _begin(job: JobState, reports: Mapping[str, Report], offer: dict[str, int], config: LaunchConfig) -> list[Event]:
    slots = sum(offer.values())
    if not (size := _usable(job, slots, config)):
        needed = max(config.min_slots, job.facts.get("fixed_size") or 1)
        why = f"the job needs {needed}." if slots < needed else job.facts.get("unusable", "no layout fits.")
        before, job.waiting = job.waiting, f"waiting for machines: {slots} slots are up; {why}"
        return [{"event": "waiting", "slots": slots, "message": job.waiting}] if job.waiting != before else []
    seats: dict[str, int] = {}
    for host, count in offer.items():
        if taken := min(count, size - sum(seats.values())):
            seats[host] = taken
    if any(reports[host].busy for host in seats):
        return []
    first = reports[next(iter(seats))]
    job.round, job.seats, job.lives = job.round + 1, seats, {host: reports[host].life for host in seats}
    job.address, job.port = first.address, first.port
    job.order, job.lost, job.announced, job.waiting = "run", [], False, None
    hosts = ", ".join(f"{host} {count}" for host, count in seats.items())
    message = f"round {job.round} ({job.reason}): {size} of {slots} slots, on {hosts}"
    return [
        {"event": "round", "round": job.round, "reason": job.reason, "slots": size, "hosts": seats, "message": message}
    ]
