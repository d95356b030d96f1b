"""Keeping a second job out of a folder in a store, which has no locks.

The holder rewrites an object `.lease/N` every few seconds. A successor creates the next N, which only one can do, so a
holder that wakes from a long sleep overwrites nothing and finds that it has been replaced.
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
from anyshard.store.files import remove_files
from anyshard.store.url import Url
from anyshard.terminal import say

FOLDER = ".lease"
RENEW_SECONDS = 5.0
LOOK_SECONDS = 1.0
LOOKS_UNTIL_LAPSED = 45
"""A successor counts its own looks at an unchanged lease, so neither a wrong clock nor an outage can end one."""
_LONG_AGO_SECONDS = 3600.0


class Lease:
    """Makes sure that `folder` can be written, and holds it until it is closed or the process dies."""

    def __init__(self, folder: Url, what: str) -> None:
        """what: the folder as messages name it."""
        self._folder, self._what, self._number = folder / FOLDER, what, 0
        self._holder = {"token": secrets.token_hex(8), "host": os.uname().nodename, "pid": os.getpid()}
        self._holder |= {"process_table": _process_table(), "started": _start_of(os.getpid())}
        self._closed, self._writing = threading.Event(), threading.Lock()
        self._take()
        threading.Thread(target=self._keep, name="anyshard-lease", daemon=True).start()

    def renew(self) -> None:
        """Raise unless the folder is still this job's. If it has been emptied, take it again."""
        with self._writing:
            self._renew()

    def close(self) -> None:
        """A lease that cannot be given back at once is left to lapse."""
        self._closed.set()
        closing = threading.Thread(target=self._give_back, name="anyshard-lease", daemon=True)
        closing.start()
        closing.join(2 * RENEW_SECONDS)

    def _give_back(self) -> None:
        with self._writing, contextlib.suppress(AnyshardError):
            if self._is_ours(*self._newest()):
                (self._folder / str(self._number)).unlink(missing_ok=True)

    def _keep(self) -> None:
        while not self._closed.wait(RENEW_SECONDS):
            # A save checks for itself, and reports what is wrong.
            with self._writing, contextlib.suppress(AnyshardError):
                if not self._closed.is_set():
                    self._renew()

    def _renew(self) -> None:
        number, holder = self._newest()
        if holder is None:
            self._take()
        elif self._is_ours(number, holder):
            self._write()
        else:
            raise TrainingError(f"{self._what} has been taken over by {_named(holder)}, so this job must not write there.")

    def _take(self) -> None:
        seen, looks = None, 0
        while not self._is_ours(*(newest := self._newest())):
            number, holder = newest
            if holder is None or _has_ended(holder) or looks >= LOOKS_UNTIL_LAPSED:
                self._number, seen, looks = number + 1, None, 0
                with contextlib.suppress(FileExistsError):
                    self._write(mode="create")
                continue
            if seen not in (None, newest):
                raise InputError(f"{self._what} is in use by {_named(holder)}; stop it, or choose another folder.")
            seen, looks = newest, looks + 1
            if looks == LOOKS_UNTIL_LAPSED // 4:
                say(f"waiting for the lease of {_named(holder)} on {self._folder.parent} to lapse")
            time.sleep(LOOK_SECONDS)
        remove_files(file for number, file in self._leases().items() if number < self._number)

    def _write(self, **options: Any) -> None:
        own = self._folder / str(self._number)
        own.client.write(own.key, json.dumps(self._holder | {"renewed": time.time()}).encode(), **options)

    def _is_ours(self, number: int, holder: dict[str, Any] | None) -> bool:
        return holder is not None and (number, holder.get("token")) == (self._number, self._holder["token"])

    def _leases(self) -> dict[int, Url]:
        return {int(name): file for name, file in self._folder.files().items() if name.isdecimal()}

    def _newest(self) -> tuple[int, dict[str, Any] | None]:
        """Return the highest number, and its holder if there is one."""
        while leases := self._leases():
            number = max(leases)
            try:
                return number, dict(json.loads(leases[number].read_range(0, 4096)))
            except FileNotFoundError:
                time.sleep(LOOK_SECONDS / 10)
            except (ValueError, TypeError):
                return number, {}
        return 0, None


def _named(holder: dict[str, Any]) -> str:
    return f"another job (process {holder.get('pid')!s:.20} on {holder.get('host')!s:.80})"


def _has_ended(holder: dict[str, Any]) -> bool:
    renewed, pid = holder.get("renewed"), holder.get("pid")
    if isinstance(renewed, float) and time.time() - renewed > _LONG_AGO_SECONDS:
        return True
    here = holder.get("process_table") == _process_table()
    return here and isinstance(pid, int) and _start_of(pid) != holder.get("started")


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
