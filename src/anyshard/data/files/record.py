"""What readers yield, and the count of what they could not use."""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

SURROGATE = re.compile("[\ud800-\udfff]")
TURN = "turn."
"""Goes before the name of a key of a chat's turns."""
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class BadRecordError(InputError):
    """One record cannot be used. The message says why, and the caller adds where."""


def folded(key: str) -> str:
    """Return a key as it is compared: letter case and surrounding space do not count."""
    return key.strip().strip("\ufeff").casefold()


def unescaped(text: str) -> str:
    r"""Return a flag's text with \n and \t, which a shell leaves as typed, made real."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)


def checked_text(text: str) -> str:
    if not text.isascii() and (found := SURROGATE.search(text)):
        code = ord(found[0])
        if 0xDC80 <= code <= 0xDCFF:
            fix = "save the file as UTF-8, or give its encoding, such as --data-encoding cp1252"
            raise BadRecordError(f"byte 0x{code - 0xDC00:02x} is not valid UTF-8; {fix}")
        raise BadRecordError(f"it holds half of a surrogate pair (\\u{code:04x}), which is no character")
    return text


@dataclass(slots=True)
class Record:
    path: AnyPath
    line: int
    values: Mapping[str, Any]
    size: int
    """About how many characters it holds."""
    unit: str = "line"
    context: str | None = None
    """For a later piece of a long text: the characters just before it."""
    unfinished: bool = False
    """Whether a further piece of the same text follows."""
    raw_text: bool = False
    """Whether it comes from a text file, which has no keys."""
    ignored: Set[str] = frozenset()
    """The folded keys that count as absent."""
    used: set[str] = field(default_factory=set)
    unused_in_turns: set[str] = field(default_factory=set)
    remarks: set[str] = field(default_factory=set)
    """What the user should know about it. Each follows the words "3 records"."""

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"

    def get(self, key: str) -> Any:
        """Return the value under a key in any letter case, or None. A dot reaches into a nested object."""
        return self._find(key)[1]

    def take(self, key: str) -> Any:
        """As `get`, for a value that goes into the sample."""
        name, value = self._find(key)
        if value is not None:
            self.used.add(name)
        return value

    def unused_keys(self) -> Iterator[str]:
        yield from (key for key, value in self.values.items() if key not in self.used and value not in _EMPTY)
        yield from self.unused_in_turns

    def _find(self, key: str) -> tuple[str, Any]:
        if self.ignored and folded(key) in self.ignored:
            return key, None
        if key in self.values:
            return key, self.values[key]
        wanted = folded(key)
        for name, value in self.values.items():
            if folded(name) == wanted:
                return name, value
        nested: Any = self.values
        for part in key.split("."):
            nested = nested.get(part) if isinstance(nested, Mapping) else None
        return key.partition(".")[0], nested

    def require(self, key: str) -> Any:
        value = self.take(key)
        if value is None and key in self.values:
            raise BadRecordError(f"the key {key!r} holds null")
        if value is None:
            raise BadRecordError(f"it has no value for the key {key!r}; its keys are {self.keys_present()}")
        return value

    def text(self, key: str) -> str:
        value = self.require(key)
        if isinstance(value, str):
            return checked_text(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
            return str(value)
        raise BadRecordError(f"the key {key!r} holds {type(value).__name__} {value!r:.60}, not text")

    def keys_present(self) -> str:
        return ", ".join(f"{name!r:.60}" for name in list(self.values)[:30]) or "none"


@dataclass
class Rejects:
    """Stops at the first bad record, or counts them all under --skip-bad-records."""

    skip: bool
    count: int = 0
    first: str = ""

    def add(self, place: str, problem: object) -> None:
        if not self.skip:
            raise InputError(f"{place}: {problem}. (--skip-bad-records passes over bad records.)")
        self.count += 1
        self.first = self.first or f"{place}: {problem}"

    def notes(self) -> list[str]:
        if not self.count:
            return []
        return [f"skipped {self.count:,} bad record{'s' * (self.count > 1)}; the first is {self.first}."]
