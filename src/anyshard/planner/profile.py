"""A profile: what was measured, of which model and on which machine, and its file."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyshard.config.records import check_version, read_record
from anyshard.cost.layers import NEVER_MEASURED, LayerCost, PassCost
from anyshard.cost.machine import Machine
from anyshard.errors import AnyshardError, InputError

FORMAT, VERSION = "anyshard-profile", 5
_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Measurement:
    """Every kind of section, measured on some ranks of one host at once. Times include tensor-parallel sums."""

    ranks: int
    threads: int
    tp: int
    sections: tuple[LayerCost, ...]
    out_of_memory: Mapping[str, int]
    """By section, the micro-batch size that did not fit."""
    update_seconds: float
    norm_seconds: float
    """Both per element."""
    seq_length: int | None = None
    """Set if the model's own length would have taken too long."""


@dataclass(frozen=True)
class Profile:
    name: str
    """What the user calls the model."""
    model: Mapping[str, Any]
    """All that the measurements depend on."""
    global_batch_size: int
    machine: Machine
    measurements: tuple[Measurement, ...]
    layout_flags: tuple[str, ...] = ()
    """Those that the profiled line had, which a plan's flags must overrule."""
    version: int = 1
    """The earliest that can hold `model`."""
    path: str = dataclasses.field(default="the profile", compare=False)
    """Where it was read from."""

    @property
    def needs_script(self) -> bool:
        """Whether the model is a user's own, which no flags describe."""
        return "task" in self.model

    def check_model(self, name: str, model: Mapping[str, Any], ignored: tuple[str, ...] = ()) -> None:
        """Raise InputError unless this is a profile of that model."""
        stored, wanted = _encode(self.model), _encode(model)
        keys = [key for key in wanted | stored if key not in ignored and stored.get(key) != wanted.get(key)]
        if keys:
            differences = "; ".join(f"{key} {stored.get(key)!s:.60}, not {wanted.get(key)!s:.60}" for key in keys[:4])
            raise InputError(
                f"{self.path} is a profile of another model: {self.name!s:.200}, not {name} ({differences}). "
                "Run `anyshard profile` with this run's flags."
            )

    def nearest(self, tp: int, ranks: int) -> list[Measurement]:
        """Return the measurements, the most like that TP on that many ranks of a host first."""
        return sorted(self.measurements, key=lambda m: (abs(math.log(m.tp / tp)), abs(math.log(m.ranks / ranks))))


def check_writable(path: Path) -> None:
    """Raise InputError unless a file can be written there. Nothing is left behind."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written; name a file in a folder that you may write to.")


def write_profile(profile: Profile, path: Path) -> None:
    stored = {"format": FORMAT, "version": profile.version} | _encode(profile)
    del stored["path"]
    text = json.dumps(stored, indent=1) + "\n"
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.partial-{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            target.write_text(text)
        else:
            partial.write_text(text)
            partial.replace(target)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise AnyshardError(f"{path} was not written: {error.strerror}.") from None


def read_profile(path: str | Path) -> Profile:
    fix = "write one with `anyshard profile FLAGS --output FILE`"
    try:
        with Path(path).open("rb") as file:
            stored = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"--profile-file {path} cannot be read ({error.strerror}); {fix}.") from None
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"--profile-file {path} is not a profile, or is cut short; {fix}.")
    check_version(stored.get("version"), VERSION, f"the profile {path}")
    try:
        profile = read_record(Profile, {key: stored[key] for key in stored.keys() - {"format"}})
        _check_positive(profile)
    except ValueError as error:
        raise InputError(f"--profile-file {path} is damaged: {error}; {fix}.") from None
    return dataclasses.replace(profile, path=str(path))


def _check_positive(profile: Profile) -> None:
    machine = profile.machine
    divisors = [profile.global_batch_size, machine.cores, machine.speeds.flops, machine.speeds.memory_bandwidth]
    divisors += [rate for link in (machine.within, machine.between) for rate in dataclasses.astuple(link)[1:]]
    for measured in profile.measurements:
        divisors += [measured.tp, measured.ranks, measured.threads, *(n for s in measured.sections for n in s.passes)]
    if not (profile.measurements and min(divisors) > 0):
        raise ValueError("a count or a rate in it is zero")


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or isinstance(value, PassCost):
        fields = value._asdict() if isinstance(value, PassCost) else vars(value)
        value = {name: item for name, item in fields.items() if name not in NEVER_MEASURED}
    if isinstance(value, Mapping):
        return {str(key): _encode(item) for key, item in value.items()}
    return [_encode(item) for item in value] if isinstance(value, list | tuple) else value
