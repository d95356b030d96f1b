"""Where the ranks of a job are: which share a host, its cores or a GPU, and how they reach each other."""

import hashlib
import os
import resource
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyshard.comm.group import Group
from anyshard.comm.network import LOOPBACK, address_towards, interface_with, is_loopback
from anyshard.errors import InputError


class Sharing(NamedTuple):
    index: int  # type: ignore[assignment]
    """This rank's number among those that have the same."""
    count: int  # type: ignore[assignment]
    most: int
    """The largest count that any rank has."""


def sharing(ranks: Group, *identity: object) -> Sharing:
    """Compare something that identifies a part of this host with every rank's. All ranks call this together."""
    digest = hashlib.blake2b(repr((socket.gethostname(), *identity)).encode(), digest_size=7).digest()
    # A sum of rows that are zero but for one's own takes a ring, where a gather would connect every pair of ranks.
    everyone = torch.zeros(ranks.size, dtype=torch.int64)
    everyone[ranks.rank] = int.from_bytes(digest)
    same = ranks.all_reduce(everyone) == int.from_bytes(digest)
    return Sharing(int(same[: ranks.rank].sum()), int(same.sum()), int(everyone.unique(return_counts=True)[1].max()))


def choose_interface(store: dist.Store, master: str, size: int, timeout: timedelta) -> None:
    """Have gloo listen where the master is reached. By itself it takes the host's name, which may mean loopback."""
    address = None
    with suppress(InputError):
        address = address_towards(master)
        if not is_loopback(address):
            store.set("master", socket.gethostbyname(master))
    store.add("routed", 1)
    if address and is_loopback(address):
        # This is the master's own host. Any other knows the address that its name stands for out there.
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add("routed", 0) < size and not store.check(["master"]) and time.monotonic() < deadline:
            time.sleep(0.01)
        address = store.get("master").decode() if store.check(["master"]) else LOOPBACK
    if address and (interface := interface_with(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def allow_many_sockets() -> None:
    """gloo takes a socket for each other rank in each group, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
