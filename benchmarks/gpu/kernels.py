"""Where one step's time goes, by kernel."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from anyshard.training.report.gpu_timeline import WORK_ON_A_GPU

_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|c10::|std::")


@dataclass(frozen=True)
class Launch:
    name: str
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass(frozen=True)
class Breakdown:
    by_kernel: list[tuple[str, float, int]]
    """Each kernel's name, seconds and launches, the longest first."""
    seconds: float
    launches: int
    busy_seconds: float
    """How long at least one kernel was running. Less than `seconds` where streams overlap."""

    def idle_share(self, step_seconds: float) -> float:
        return max(0.0, 1 - self.busy_seconds / step_seconds)


def break_down(launches: Sequence[Launch]) -> Breakdown:
    seconds: dict[str, float] = {}
    busy, busy_until = 0.0, -math.inf
    for launch in sorted(launches, key=lambda launch: launch.start):
        seconds[launch.name] = seconds.get(launch.name, 0.0) + launch.seconds
        if launch.end > busy_until:
            busy += launch.end - max(launch.start, busy_until)
            busy_until = launch.end
    counts = Counter(launch.name for launch in launches)
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    by_kernel = [(name, seconds[name], counts[name]) for name in names]
    return Breakdown(by_kernel, sum(seconds.values()), len(launches), busy)


def read_trace(path: Path, device: str) -> list[Launch]:
    """The launches in a trace from torch.profiler. On a CPU, the outermost operators stand in for kernels."""
    events = json.loads(path.read_text())["traceEvents"]
    if device == "cuda":
        return [_launch(event) for event in events if event.get("cat") in WORK_ON_A_GPU]
    return _outermost(_launch(event) for event in events if event.get("name", "").startswith("aten::"))


def _launch(event: dict) -> Launch:
    return Launch(_NOISE.sub("", event["name"]), event["ts"] / 1e6, event["dur"] / 1e6)


def _outermost(launches: Iterable[Launch]) -> list[Launch]:
    kept: list[Launch] = []
    for launch in sorted(launches, key=lambda launch: launch.start):
        if not kept or launch.start >= kept[-1].end:
            kept.append(launch)
    return kept
