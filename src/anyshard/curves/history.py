"""A metrics file as the course of a run. The file may hold several starts, and steps that a crash undid."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anyshard.errors import InputError
from anyshard.layout.grid import AXES

_LONGEST_LINE = 1 << 26
"""A line may hold many long rollouts."""
_SOURCES = ("loss/", "lm_loss/")
_REWARD_PARTS = "reward/"
_HELD_OUT = ("ema_loss", "reward")
Numbers = dict[str, float]


@dataclass
class History:
    steps: list[Numbers] = field(default_factory=list)
    """Those that the final weights went through, in order."""
    undone: list[list[Numbers]] = field(default_factory=list)
    """Runs of steps that were taken again after going back to a checkpoint."""
    validations: dict[str, dict[float, float]] = field(default_factory=dict)
    """By the set's name and the iteration."""
    more_validations: dict[str, dict[float, float]] = field(default_factory=dict)
    """Of the first set, by the key without "valid_" and the iteration: sources' losses, the average's, and rewards."""
    resumes: list[float] = field(default_factory=list)
    unreadable_lines: int = 0

    @property
    def layouts(self) -> list[tuple[float, str]]:
        """Each layout, with the iteration after which it took over."""
        changes: list[tuple[float, str]] = []
        for step in self.steps:
            if all(math.isfinite(step.get(axis, math.nan)) for axis in AXES if axis != "cp"):
                sizes = (f"{axis.upper()} {step[axis]:.0f}" for axis in (*AXES, "ep") if step.get(axis, 1) > 1)
                name = " ".join(sizes) or "1 process"
                changes += [(step["iteration"] - 1, name)] if not changes or changes[-1][1] != name else []
        return changes

    @property
    def keys(self) -> set[str]:
        """All that any step reports. A resumed run may have turned a loss on."""
        return set().union(*self.steps)

    @property
    def expert_layers(self) -> list[int]:
        numbers = (key.removeprefix("expert_load_max/") for key in self.keys if key.startswith("expert_load_max/"))
        return sorted({int(number) for number in numbers if number.isdecimal() and len(number) < 10})

    @property
    def sources(self) -> list[str]:
        """The keys of the losses of a blend's sources."""
        return sorted(key for key in {*self.keys, *self.more_validations} if key.startswith(_SOURCES))

    @property
    def reward_parts(self) -> list[str]:
        return sorted(key for key in {*self.keys, *self.more_validations} if key.startswith(_REWARD_PARTS))

    def add(self, record: dict[str, Any]) -> None:
        # A mixture's step has two keys for each layer, which every line would otherwise keep its own copies of.
        numbers = {sys.intern(key): _number(v) for key, v in record.items() if type(v) in (int, float, type(None))}
        if not math.isfinite(iteration := numbers.get("iteration", math.nan)):
            return
        if record.get("event") == "resume":
            self.resumes.append(iteration)
            self._go_back_to(iteration)
        elif "event" not in record and "valid_loss" in numbers:
            self.validations.setdefault(str(record.get("set", "")), {})[iteration] = numbers["valid_loss"]
            if str(record.get("set", "")) == next(iter(self.validations)):
                for key, value in numbers.items():
                    name = key.removeprefix("valid_")
                    if name != key and (name.startswith((*_SOURCES, _REWARD_PARTS)) or name in _HELD_OUT):
                        self.more_validations.setdefault(name, {})[iteration] = value
        elif "event" not in record and "loss" in numbers:
            self._go_back_to(iteration - 1)
            self.steps.append(numbers)

    def _go_back_to(self, iteration: float) -> None:
        undone = []
        while self.steps and self.steps[-1]["iteration"] > iteration:
            undone.append(self.steps.pop())
        if undone:
            self.undone.append(undone[::-1])
            for table in (self.validations, self.more_validations):
                for name, losses in table.items():
                    table[name] = {at: loss for at, loss in losses.items() if at <= iteration}


def read_history(path: Path) -> History:
    history = History()
    for record in read_records(path):
        if record is None:
            history.unreadable_lines += 1
        else:
            history.add(record)
    if not history.steps and not history.undone:
        raise InputError(f"{path} holds no training step; name a run's --metrics-file.")
    return history


def read_records(path: Path) -> Iterator[dict[str, Any] | None]:
    """Yield the object on each line, or None for a line that is broken."""
    try:
        for line in _lines(path):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if line.strip():
                yield record if isinstance(record, dict) else None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); name a run's --metrics-file.") from None


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"{path} has a line of over {_LONGEST_LINE} bytes; name a run's --metrics-file.")
            yield line


def _number(value: float | None) -> float:
    """The file has null for what was not finite."""
    return float(value) if value is not None and abs(value) < 1e100 else math.nan
