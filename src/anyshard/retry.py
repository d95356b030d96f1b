"""Reading from file systems that fail for a moment, as NFS and Lustre do."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from anyshard.errors import UnreadableFileError

T = TypeVar("T")
_PAUSES = (0.05, 0.2, 1.0, 3.0)


def retried(path: object, read: Callable[[], T]) -> T:
    """Return `read()`, trying again after an error. One that `is_lasting` is raised as it is."""
    pauses = list(_PAUSES)
    while True:
        try:
            return read()
        except OSError as error:
            if is_lasting(error):
                raise
            if not pauses or isinstance(error, PermissionError):
                raise unreadable(path, error) from None
        time.sleep(pauses.pop(0))


def is_lasting(error: OSError) -> bool:
    """Whether the error is about what the file is or holds, such as its being absent, and not about its disk."""
    return error.errno in (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


def unreadable(path: object, error: OSError) -> UnreadableFileError:
    return UnreadableFileError(
        f"{path} cannot be read ({error.strerror or error}); check its disk and its permissions, and start again."
    )
