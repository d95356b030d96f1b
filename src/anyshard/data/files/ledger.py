"""The account of a source: each file and key that was used or left out, and each guess that was made."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from anyshard.data.files.record import Record

_MOST_KEYS, _MOST_SHOWN = 500, 8


@dataclass
class Ledger:
    files: int = 0
    records: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    """The files that are not read, each with the reason."""
    used: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    """The records that have a value under each key. A key of a chat's turns is written turn.KEY."""
    doubtful: dict[str, str] = field(default_factory=dict)
    """The unused keys that look as if they mattered, each with what it looks like and what to do."""
    guesses: list[str] = field(default_factory=list)
    remarks: Counter[str] = field(default_factory=Counter)
    """How many records each of these is true of."""
    warnings: list[str] = field(default_factory=list)

    def count(self, record: Record) -> None:
        """Enter a record once it has been made into tokens."""
        if record.context is not None:
            return
        self.records += 1
        self.remarks.update(record.remarks)
        if record.raw_text:
            return
        for keys, counts in ((record.used, self.used), (record.unused_keys(), self.unused)):
            for key in keys:
                if key in counts or len(counts) < _MOST_KEYS:
                    counts[key] += 1

    def guess(self, text: str) -> None:
        if text not in self.guesses:
            self.guesses.append(text)

    def skip(self, name: object, reason: str) -> None:
        self.skipped[str(name)] = reason

    def notes(self) -> list[str]:
        """Return what the user must be warned of."""
        notes = [f"{count:,} record{'s' * (count > 1)} {remark}." for remark, count in sorted(self.remarks.items())]
        notes += [f"the key {key!r:.60} is not used, though {doubt}." for key, doubt in self.doubtful.items()]
        warnings = self.warnings[:_MOST_SHOWN]
        if len(self.warnings) > _MOST_SHOWN:
            warnings.append(
                f"{len(self.warnings) - _MOST_SHOWN:,} more warnings; `anyshard data stats --json` has all."
            )
        return notes + warnings

    def lines(self, whole: bool = False, other_keys: str = "unused") -> list[str]:
        """Describe the reading; unless `whole`, with only a few names in a list."""
        most = None if whole else _MOST_SHOWN
        facts = [f"{self.records:,} record{'s' * (self.records != 1)} in {self.files:,} file{'s' * (self.files != 1)}"]
        for title, counts in (("keys used", self.used), (other_keys, self.unused)):
            names = [key if n == self.records else f"{key} (in {n:,})" for key, n in sorted(counts.items())]
            if names:
                facts.append(f"{title}: {listed(names, most and 3 * most)}")
        lines = ["; ".join(facts), *self.guesses[:most]]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"skipped, as {reason}: {listed(names, most)}")
        return lines

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def add_stored(self, stored: dict[str, Any]) -> None:
        """Add what `to_json` gave for the reading of these same files."""
        self.records, self.doubtful = stored["records"], stored["doubtful"]
        self.used, self.unused, self.remarks = (Counter(stored[name]) for name in ("used", "unused", "remarks"))
        self.guesses += stored["guesses"]
        self.warnings += stored["warnings"]


def listed(names: Iterable[str], most: int | None = _MOST_SHOWN) -> str:
    every = list(names)
    shown = ", ".join(name[:200] for name in every[:most])
    return shown + (f" and {len(every) - most:,} more" if most and len(every) > most else "")
