"""Keeping a second job out of a folder in a store, which has no locks.

The holder rewrites an object N in the lease's folder every few seconds. A successor creates the next N, which only one
can do, so a holder that wakes from a long sleep overwrites nothing and finds that it has been replaced.
"""

import contextlib
import json
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from anyshard.errors import AnyshardError, InputError, TrainingError
from anyshard.store.url import Url
from anyshard.terminal import say

RENEW_SECONDS = 5.0
LOOK_SECONDS = 1.0
LOOKS_UNTIL_LAPSED = 30
"""A successor counts its own looks at an unchanged lease, so neither a wrong clock nor an outage can end one."""
_CLOSING_SECONDS = 10.0
_MOST_BYTES = 4096


class Lease:
    """Held from its making until it is closed or the process dies."""

    def __init__(self, folder: Url, what: str) -> None:
        """folder: for the lease's own objects. what: the place that it guards, as messages name it."""
        self._folder, self._what = folder, what
        self._holder = {"token": secrets.token_hex(8), "host": os.uname().nodename, "pid": os.getpid()}
        self._holder |= {"process_table": _process_table(), "started": _start_of(os.getpid())}
        self._closed = threading.Event()
        self._take()
        self._keeper = threading.Thread(target=self._keep, name="anyshard-lease", daemon=True)
        self._keeper.start()

    def renew(self) -> None:
        """Raise unless the place is still this job's. If it has been emptied, take it again."""
        number, holder = self._newest()
        if holder is None:
            self._take()
        elif self._is_ours(holder):
            self._write(number)
        else:
            raise TrainingError(
                f"{self._what} has been taken over by {_named(holder)}, so this job stops writing there."
            )

    def close(self) -> None:
        """A lease that cannot be given back at once is left to lapse."""
        self._closed.set()
        self._keeper.join(_CLOSING_SECONDS)

    def _keep(self) -> None:
        # A save checks for itself, and reports what is wrong.
        while not self._closed.wait(RENEW_SECONDS):
            with contextlib.suppress(AnyshardError):
                self.renew()
        with contextlib.suppress(AnyshardError):
            number, holder = self._newest()
            # Deleted, it could not tell a sleeping predecessor that the place has changed hands.
            if self._is_ours(holder):
                self._write(number, released=True)

    def _take(self) -> None:
        seen, looks = None, 0
        while not self._is_ours((newest := self._newest())[1]):
            number, holder = newest
            if holder is None or _has_ended(holder) or (newest == seen and looks >= LOOKS_UNTIL_LAPSED):
                seen, looks = None, 0
                with contextlib.suppress(FileExistsError):
                    self._write(number + 1, mode="create")
                continue
            if seen not in (None, newest):
                raise InputError(f"{self._what} is in use by {_named(holder)}; stop it, or choose another folder.")
            seen, looks = newest, looks + 1
            if looks == LOOKS_UNTIL_LAPSED // 3:
                say(f"{self._what}: waiting for the lease of {_named(holder)} to lapse")
            time.sleep(LOOK_SECONDS)
        with contextlib.suppress(AnyshardError):
            self._folder.client.delete([file.key for n, file in leases_in(self._folder).items() if n < newest[0]])

    def _write(self, number: int, released: bool = False, **options: str) -> None:
        content = json.dumps(self._holder | {"renewed": time.time(), "released": released}).encode()
        self._folder.client.write((self._folder / str(number)).key, content, **options)

    def _is_ours(self, holder: dict[str, Any] | None) -> bool:
        return holder is not None and holder.get("token") == self._holder["token"]

    def _newest(self) -> tuple[int, dict[str, Any] | None]:
        """Return the highest number, and its holder if there is one."""
        if not (leases := leases_in(self._folder)):
            return 0, None
        number = max(leases)
        try:
            return number, dict(json.loads(leases[number].read_range(0, _MOST_BYTES)))
        except (FileNotFoundError, ValueError, TypeError):
            return number, {}


def leases_in(folder: Url) -> dict[int, Url]:
    return {int(name): file for name, file in folder.files().items() if name.isdecimal()}


def _named(holder: dict[str, Any]) -> str:
    return f"another job (process {holder.get('pid')!s:.20} on {holder.get('host')!s:.80})"


def _has_ended(holder: dict[str, Any]) -> bool:
    pid, here = holder.get("pid"), holder.get("process_table") == _process_table()
    return bool(holder.get("released")) or (here and isinstance(pid, int) and _start_of(pid) != holder.get("started"))


def _process_table() -> str:
    """Containers of one host can share its name, and each number their processes anew."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


def _start_of(pid: int) -> str | None:
    """Return when a living process began, which tells it from a later one of the same number."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state in "ZX" else fields[18]
