"""Driving jobs from outside, as an operator would. Every wait is for an event, so load only makes it slower."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ANYSHARD = [sys.executable, "-m", "anyshard"]
PATIENCE_SECONDS = 240
# Longer than any test, so that it ends only when it is told to.
ENDLESS = {
    "num_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 6,
    "init_method_std": 0.2,
    "tokenizer_type": "NullTokenizer",
    "vocab_size": 130,
    "mock_data": True,
    "seq_length": 17,
    "global_batch_size": 12,
    "train_iters": 100_000,
    "lr": 1e-3,
    "quiet": True,
    "threads": 1,
}


def wait_until(condition, what, process=None):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        if process is not None and process.poll() is not None and not condition():
            raise AssertionError(f"the job ended with status {process.returncode} before {what}")
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening_addresses(processes):
    return {c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"}


class Metrics:
    """A metrics file that a running job appends to."""

    def __init__(self, path, process=None):
        self.path, self.process = Path(path), process

    @property
    def records(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    def events(self, kind):
        return [record for record in self.records if record.get("event") == kind]

    def await_event(self, kind, count=1):
        return wait_until(lambda: self.events(kind)[count - 1 :], f"{kind} event {count}", self.process)[0]

    def await_steps(self, ranks=None, count=2):
        """Wait for that many further steps, on that many ranks."""
        before = len(self.steps)

        def enough():
            sizes = [step["tp"] * step.get("cp", 1) * step["pp"] * step["dp"] for step in self.steps[before:]]
            return len([size for size in sizes if ranks in (None, size)]) >= count

        wait_until(enough, f"{count} steps on {ranks or 'any'} ranks", self.process)

    def await_round(self, ranks, after):
        """Wait for steps in a round later than the first `after`."""
        wait_until(lambda: [r for r in self.events("round")[after:] if r["slots"] == ranks], "a round", self.process)
        self.await_steps(ranks)


def workers_of(pid):
    """Return a launcher's ranks, which are its fork server's children, in the order of their start."""
    servers = [child for child in psutil.Process(pid).children() if "forkserver" in " ".join(_command_line(child))]
    return sorted(
        (w for server in servers for w in server.children() if is_alive(w)), key=lambda w: (w.create_time(), w.pid)
    )


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def await_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), "all processes to end")


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def running(command, log, environment=None, cwd=None):
    """Start a command in a process group of its own, and leave none of its descendants behind."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
    with open(log, "ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, cwd=cwd, process_group=0
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_all([*psutil.Process(process.pid).children(recursive=True), process])
        process.wait()


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []
