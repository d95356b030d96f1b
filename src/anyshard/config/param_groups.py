"""--param-groups: tensors, picked by name or role, with a learning rate, decay or optimizer of their own."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from anyshard.errors import InputError

_NUMBERS = ("lr-mult", "wd-mult", "weight-decay")
_RANGE = re.compile(r"(?<![^.])(\d{1,9})-(\d{1,9})(?![^.])")
_FORM = "write PATTERN[,PATTERN]:SETTING=VALUE[,SETTING=VALUE], such as 'embedding.*:lr-mult=10,weight-decay=0'"


@dataclass(frozen=True)
class ParamGroup:
    text: str
    """As it was given."""
    patterns: tuple[str, ...]
    """Globs over logical names, or roles after an @."""
    lr_mult: float = 1.0
    wd_mult: float | None = None
    """A multiple of the schedule's decay. None leaves it to the tensor's role."""
    weight_decay: float | None = None
    """A fixed decay in place of the schedule's."""
    adam: bool = False
    """Keeps its matrices from Muon."""

    def matches(self, name: str, role: str) -> bool:
        return any(pattern_matches(pattern, name, role) for pattern in self.patterns)


def pattern_matches(pattern: str, name: str, role: str) -> bool:
    """A part of a pattern such as the 0-3 of "layers.0-3.*" stands for any of those numbers."""
    if pattern == f"@{role}" or fnmatchcase(name, pattern):
        return True
    if not (found := _RANGE.search(pattern)):
        return False
    numbers = (part for part in name.split(".") if part.isdecimal() and int(found[1]) <= int(part) <= int(found[2]))
    return any(pattern_matches(pattern[: found.start()] + n + pattern[found.end() :], name, role) for n in numbers)


def parse_group(text: str) -> ParamGroup:
    listed, _, settings = text.rpartition(":")
    patterns = tuple(pattern.strip() for pattern in listed.split(","))
    if not all(patterns):
        raise _error(text, _FORM)
    numbers: dict[str, float] = {}
    seen: set[str] = set()
    for setting in settings.split(","):
        key, equals, value = (part.strip() for part in setting.partition("="))
        key = key.replace("_", "-")
        if not equals:
            raise _error(text, _FORM)
        if key in seen:
            raise _error(text, f"give {key} once")
        seen.add(key)
        if key in _NUMBERS:
            numbers[key] = _number(text, key, value)
        elif key != "optimizer":
            raise _error(text, f"a group can set {', '.join(_NUMBERS)} and optimizer, but not {key!r:.40}")
        elif value not in ("adam", "adamw"):
            raise _error(text, "write optimizer=adam, which keeps the group's matrices from Muon")
    if {"wd-mult", "weight-decay"} <= seen:
        raise _error(text, "wd-mult and weight-decay exclude each other, so keep one")
    lr_mult, wd_mult, weight_decay = numbers.get("lr-mult", 1.0), numbers.get("wd-mult"), numbers.get("weight-decay")
    return ParamGroup(text, patterns, lr_mult, wd_mult, weight_decay, adam="optimizer" in seen)


def _number(text: str, key: str, value: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise _error(text, f"set {key} to a number of 0 or more")
    return number


def _error(text: str, fix: str) -> InputError:
    return InputError(f"--param-groups has {text!r:.200}; {fix}.")
