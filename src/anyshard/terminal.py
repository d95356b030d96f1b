"""Messages for the person who runs the program."""

import contextlib
import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return text from a file, a file's name or a model with its escape sequences spelled out."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def scored_marks() -> tuple[str, str]:
    """Return what opens and closes scored tokens: green on a terminal, and ⟦brackets⟧ elsewhere."""
    return ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")


def for_stdout(text: str) -> str:
    """Return text with the letters that standard output cannot encode spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    """Print to stderr. A closed pipe, a lost terminal or a full disk loses the message and nothing else."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"anyshard: warning: {message}")


def release_dead_streams() -> None:
    """Drop output that cannot be written. Python's own last flush would fail on it, and exit with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def abbreviated(number: int) -> str:
    unit, letter = next(((u, letter) for u, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= u), (1, ""))
    return f"{number / unit:.1f}{letter}"
