"""Locks on files, on file systems that may have none."""

import errno
import fcntl
from typing import IO, Any


def try_lock(file: IO[Any]) -> bool:
    """Lock the file until it is closed. Returns False if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks at all, which is no reason to refuse them.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
