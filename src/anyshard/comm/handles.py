"""Making and destroying the process groups of torch.distributed."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from anyshard import errors


def can_destroy_handles(backend: str) -> bool:
    """Destroying an NCCL group waits for its other ranks, so a rank that is failing alone would never tell why."""
    # All ranks learn of a damaged checkpoint together, and then go on with an earlier one.
    failing = not isinstance(sys.exception(), errors.DamagedCheckpointError | None)
    return dist.is_initialized() and not (failing and backend == "nccl")


def new_handle(ranks: Sequence[int] | None, timeout: timedelta, backend: str) -> dist.ProcessGroup:
    """Make a process group, as every rank of the default group must together."""
    if backend != "gloo":
        return dist.new_group(ranks, timeout, backend)
    with unbound_default_group():
        return _new_gloo_handle(ranks, timeout)


@contextlib.contextmanager
def unbound_default_group() -> Iterator[None]:
    """With a default group that is bound to a GPU, a new group splits its NCCL communicator, which takes all ranks."""
    default = dist.group.WORLD
    assert default is not None
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound


def _new_gloo_handle(ranks: Sequence[int] | None, timeout: timedelta) -> dist.ProcessGroup:
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return dist.new_group(ranks, timeout, "gloo")
    # gloo's socket thread spins on a lock that the caller holds. If waking lets it take the caller's core, each
    # message costs a scheduler tick. It inherits this policy, under which it waits its turn.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        return dist.new_group(ranks, timeout, "gloo")
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
