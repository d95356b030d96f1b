"""The leader's decisions, with made-up reports in place of hosts."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.launch import LaunchConfig
from anyshard.errors import InputError
from anyshard.launch.elastic.rounds import advance
from anyshard.launch.elastic.state import JobState, Report
from anyshard.launch.worker import FailureKind


class Cluster:
    def __init__(self, listed, **flags):
        self.job, self.config = JobState("id", listed=listed), LaunchConfig(**flags)
        self.reports = {host: Report(host, ready=True, devices=8, address=host) for host in listed}
        self.events = []
        self.tick()

    def tick(self, hold=False):
        self.events += advance(self.job, self.reports, self.config, hold)
        for host in set(self.job.seats) & set(self.reports):
            if self.reports[host].round != self.job.round:
                self.reports[host] = Report(host, ready=True, devices=8, address=host, round=self.job.round, busy=True)

    def fail(self, host, kind=FailureKind.ERROR, status=1):
        self.reports[host].failure = {"kind": kind, "when": 0, "message": f"{host}'s error", "status": status}

    def end_round(self):
        self.tick()
        assert self.job.order == "kill"
        for report in self.reports.values():
            report.busy = False
        self.tick()
        if self.job.exit_status is None:
            self.tick()


@given(st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 3))
def test_every_rank_gets_one_seat_and_no_host_more_than_it_offers(slots, unusable):
    offers = [8 if count is None else count for count in slots]
    cluster = Cluster({})
    cluster.job.listed = {f"h{index}": count for index, count in enumerate(slots)}
    cluster.job.usable = {str(size): size - 1 for size in range(max(1, sum(offers) - unusable + 1), sum(offers) + 1)}
    cluster.reports = {host: Report(host, ready=True, devices=8) for host in cluster.job.listed}
    cluster.tick()
    job = cluster.job
    assert [rank for host in job.seats for rank in job.ranks_of(host)] == list(range(max(0, sum(offers) - unusable)))
    assert all(0 < count <= offers[int(host[1:])] for host, count in job.seats.items())


def test_the_restart_limit_holds_across_hosts_and_a_new_checkpoint_renews_it():
    cluster = Cluster({"a": 1, "b": 1, "c": 1}, max_restarts=2)
    for host, saved in [("a", "1/5"), ("b", "1/5"), ("c", "1/10"), ("a", None)]:
        cluster.reports["a"].facts = {"saved": saved} if saved else {}
        cluster.fail(host)
        cluster.end_round()
        assert cluster.job.exit_status is None
    cluster.fail("a", FailureKind.LOST_PEER)
    cluster.fail("b")
    cluster.end_round()
    assert (cluster.job.exit_status, cluster.job.message) == (1, "b's error")


def test_a_lost_host_is_no_failure_and_the_next_round_waits_until_the_old_workers_are_gone():
    cluster = Cluster({"a": 2, "b": 1}, max_restarts=0)
    cluster.fail("b", FailureKind.LOST_PEER)
    del cluster.reports["a"]
    for _ in range(3):
        cluster.tick()
    assert cluster.job.round == 1
    cluster.end_round()
    assert (cluster.job.seats, cluster.job.address, cluster.job.failures) == ({"b": 1}, "b", 0)
    assert [event["event"] for event in cluster.events] == ["round", "host_lost", "round"]


def test_an_agent_that_was_started_again_does_not_pass_for_the_one_before():
    cluster = Cluster({"a": 1, "b": 1})
    cluster.reports["b"].life = "another"
    cluster.tick()
    assert (cluster.job.order, cluster.job.lost) == ("kill", ["b"])


def test_a_timeout_names_the_straggler_on_another_host():
    cluster = Cluster({"a": 1, "b": 1}, max_restarts=0)
    cluster.fail("a", FailureKind.TIMED_OUT)
    cluster.reports["b"].straggler = "rank 1 is frozen."
    cluster.end_round()
    assert cluster.job.message.startswith("rank 1 is frozen.")


def test_growing_waits_for_hosts_on_their_way_but_shrinking_does_not():
    cluster = Cluster({"a": 2})
    for slots, order in [(3, "run"), (1, "pause")]:
        cluster.job.listed = {"a": slots}
        cluster.tick(hold=True)
        assert cluster.job.order == order


def test_too_few_slots_are_announced_once():
    cluster = Cluster({"a": 2}, min_slots=3)
    cluster.tick()
    assert [event["event"] for event in cluster.events] == ["waiting"] and not cluster.job.seats


@pytest.mark.parametrize(
    ("kind", "status"), [(FailureKind.INTERRUPTED, 0), (FailureKind.ERROR, 1), (FailureKind.TIMED_OUT, 1)]
)
def test_a_stop_succeeds_only_if_the_save_did_not_fail(kind, status):
    cluster = Cluster({"a": 1})
    cluster.reports["a"].wish = "stop"
    cluster.tick()
    cluster.fail("a", kind)
    cluster.end_round()
    assert cluster.job.exit_status == status


def test_version_1_of_the_shared_state_is_read_and_any_other_refused():
    job, report = (Path(__file__).parent / "state-1.jsonl").read_bytes().splitlines()
    assert JobState.decode(job).ranks_of("b") == range(2, 3) and Report.decode(report).busy
    for content in (job.replace(b'"version": 1', b'"version": 2'), b"[]", b"\x80\x04", b'{"version": 1, "x": 1}'):
        with pytest.raises(InputError, match="another version"):
            JobState.decode(content)
