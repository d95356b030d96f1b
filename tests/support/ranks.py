"""Ranks that each take themselves for the only one on their host, so that several can run real NCCL on one card."""

import os
import socket
import subprocess
import sys
import time

from tests.support.runs import as_argv, read_steps


def train_as_hosts(flags, ranks, folder, seconds=240):
    """Return the steps of `anyshard train`. NCCL refuses two ranks on one GPU unless their host ids differ."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    command = [sys.executable, "-m", "anyshard", "train", *as_argv(flags | {"metrics_file": folder / "steps.jsonl"})]
    jobs, deadline = [], time.monotonic() + seconds
    try:
        for rank in range(ranks):
            own = shared | {"RANK": rank, "NCCL_HOSTID": f"host-{rank}"}
            jobs.append(subprocess.Popen(command, env=os.environ | {name: str(value) for name, value in own.items()}))
        assert [job.wait(max(deadline - time.monotonic(), 0)) for job in jobs] == [0] * ranks
    finally:
        for job in jobs:
            job.kill()
            job.wait()
    return read_steps(folder / "steps.jsonl")
