"""A run that saves at every step to a real S3 server, SeaweedFS, while it is killed and the server fails or stalls.

No committed checkpoint may be lost, and the run must end at the undisturbed weights. All of it stays on loopback.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.folder import iteration_folder, iterations_in, tracked_iteration
from anyshard.checkpoint.native.read import verify_checkpoint
from anyshard.store.paths import path_of
from anyshard.store.url import Url
from drills.kills import RUN
from tests.support.jobs import ANYSHARD, await_end, free_port, running, wait_until, workers_of
from tests.support.runs import as_argv
from tests.support.stores import KEY, SECRET, Proxy, Request, client_settings, listens

# With this vocabulary, each rank's optimizer state is uploaded in two parts.
FLAGS = RUN | {"vocab_size": 70_000, "nproc_per_node": 2, "device": "cpu"}
PASSING_FAULTS = ("fail", "throttle", "lose", "cut")
OUTAGE_SECONDS = 25
"""Longer than a request's first time-out."""


class Server:
    """SeaweedFS with one user, who must sign each request."""

    def __init__(self, weed: str, folder: Path) -> None:
        folder.mkdir()
        user = {"name": "drill", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        parts = ("master", "volume", "filer", "s3")
        flags = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
        flags |= {
            "dir": folder,
            "s3.config": folder / "users.json",
            "volume.max": 1000,
            "master.volumeSizeLimitMB": 256,
        }
        flags |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("filer", "s3")}
        self._command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        self._folder, self.port = folder, flags["s3.port"]
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        self.process = self._running.enter_context(running(self._command, self._folder / "log", cwd=self._folder))
        wait_until(lambda: listens(self.port), "SeaweedFS to listen", self.process)

    def close(self) -> None:
        self._running.close()


class Drill:
    def __init__(self, server: Server, proxy: Proxy, scratch: Path, seed: int) -> None:
        self._server, self._proxy, self._scratch, self._draw = server, proxy, scratch, random.Random(seed)
        self._run = path_of("s3://drill/run")
        self._flags = FLAGS | {"save": self._run, "save_interval": 1, "keep_last": 2}
        self._newest, self.counts = 0, Counter[str]()

    def refusals(self) -> None:
        for flags, settings, cause in (
            ({}, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "access is denied"),
            ({}, {"AWS_ACCESS_KEY_ID": "wrong"}, "access is denied"),
            ({"save": "s3://no-such-bucket/run"}, {}, "the bucket no-such-bucket does not exist"),
        ):
            self._refused(flags, settings, cause)

    def kill(self) -> None:
        """kill -9 the launcher, a rank or all of them, as one of the next writes reaches the server."""
        left, victim = self._draw.randrange(3, 45), self._draw.choice(["launcher", "rank", "all"])
        with self._job({"async_save": self._draw.random() < 0.5}) as job:
            ranks = []

            def fault(request: Request) -> str | None:
                nonlocal left
                left -= request.changes
                if left == 0 and not ranks:
                    ranks.extend(workers_of(job.pid))
                    pid = {"launcher": job.pid, "rank": self._draw.choice(ranks).pid, "all": -job.pid}[victim]
                    os.kill(pid, signal.SIGKILL)
                return self._now_and_then(0.03)

            self._proxy.fault = fault
            wait_until(lambda: job.poll() is not None, "the job to be killed")
            assert ranks, f"the job ended by itself:\n{self._log()}"
            await_end(ranks)
        self.counts["kills"] += 1
        self.counts["kills inside a save"] += any(self._run.glob("*.unfinished"))
        self._check()

    def outages(self) -> None:
        """One job lives through them all, and keeps a second one out."""
        with self._job({}) as job:
            for outage in (self._failing, self._stalling, self._frozen, self._restarted):
                self._await_save(job)
                time.sleep(self._draw.uniform(0, 0.5))
                with outage():
                    time.sleep(OUTAGE_SECONDS)
                self.counts["outages"] += 1
            self._await_save(job)
            self._refused({}, {}, "is in use by another job")
            job.terminate()
            assert job.wait(120) == 0, self._log()
        self._check()

    def finish(self) -> None:
        end = {"exit_interval": self._newest + 2}
        self._proxy.fault = lambda request: self._now_and_then(0.2)
        for flags in (end, end | {"save": self._scratch / "undisturbed", "save_interval": None}):
            with self._job(flags) as job:
                assert job.wait(600) == 0, self._log()
        self._check()
        got, expected = open_checkpoint(self._run), open_checkpoint(self._scratch / "undisturbed")
        differing = [name for name in expected.pieces if not torch.equal(got.read(name), expected.read(name))]
        assert not differing, f"{differing[0]} differs from the undisturbed run's"
        assert not self._run.client.call("", "list_multipart_uploads").get("Uploads"), "an upload was left open"
        assert not list(self._run.glob("*.unfinished")), "an unfinished save was left"
        assert len(iterations_in(self._run)) == 2, "--keep-last has not kept two"
        self.counts.update({"steps": self._newest, "identical tensors": len(got.pieces)})

    @contextlib.contextmanager
    def _job(self, flags: dict[str, Any]) -> Iterator[subprocess.Popen]:
        """Only the job goes through the proxy."""
        (log := self._scratch / "log").write_text("")
        command = [*ANYSHARD, "train", *as_argv(self._flags | flags)]
        with running(command, log, client_settings(self._proxy.server_port)) as job:
            yield job
        assert "earlier checkpoint;" not in self._log(), f"a start found damage:\n{self._log()}"

    def _log(self) -> str:
        return (self._scratch / "log").read_text()

    def _refused(self, flags: dict[str, Any], settings: dict[str, str], cause: str) -> None:
        command = [*ANYSHARD, "train", *as_argv(self._flags | flags)]
        ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
        assert ended.returncode == 2 and len(ended.stderr.splitlines()) == 1 and cause in ended.stderr, ended.stderr
        self.counts["refusals"] += 1

    def _now_and_then(self, share: float) -> str | None:
        if random.random() >= share:
            return None
        self.counts["failed requests"] += 1
        return random.choice(PASSING_FAULTS)

    def _await_save(self, job: subprocess.Popen) -> None:
        before = tracked_iteration(self._run)
        wait_until(lambda: tracked_iteration(self._run) != before or job.poll() is not None, "a save")
        assert job.poll() is None, f"the job has ended:\n{self._log()}"

    def _check(self) -> None:
        """Whatever the job has announced as the newest checkpoint must be there, and every checkpoint whole."""
        self._proxy.fault = lambda request: None
        for iteration in (found := iterations_in(self._run)):
            verify_checkpoint(open_checkpoint(iteration_folder(self._run, iteration)))
        reached = tracked_iteration(self._run) or 0
        assert reached >= self._newest, f"the newest checkpoint went back from {self._newest} to {reached}"
        assert reached in found or not reached, f"checkpoint {reached} is lost"
        self._newest = reached

    @contextlib.contextmanager
    def _proxy_does(self, fault: str) -> Iterator[None]:
        self._proxy.fault = lambda request: fault
        yield
        self._proxy.fault = lambda request: None

    def _failing(self) -> contextlib.AbstractContextManager[None]:
        return self._proxy_does("fail")

    def _stalling(self) -> contextlib.AbstractContextManager[None]:
        return self._proxy_does("stall")

    @contextlib.contextmanager
    def _frozen(self) -> Iterator[None]:
        """The server then carries out, late, requests that the job has given up."""
        self._server.process.send_signal(signal.SIGSTOP)
        yield
        self._server.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _restarted(self) -> Iterator[None]:
        self._server.close()
        yield
        self._server.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weed", help="SeaweedFS's program")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(contextlib.closing(Server(os.path.abspath(options.weed), scratch / "server")))
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        os.environ.update(client_settings(server.port))
        server.start()
        Url("s3://drill").client.call("", "create_bucket")
        drill = Drill(server, stack.enter_context(Proxy(server.port)), scratch, options.seed)
        for stage in (drill.refusals, *[drill.kill] * options.kills, drill.outages, drill.finish):
            stage()
            print(dict(drill.counts), flush=True)


if __name__ == "__main__":
    main()
