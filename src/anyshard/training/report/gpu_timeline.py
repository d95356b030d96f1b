"""Where a GPU's time went, from a Chrome trace. The host only queues work, so its own ranges say little about that."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

TraceEvent = Mapping[str, Any]
STEP = "anyshard.other"
WORK_ON_A_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
"""A trace also draws annotations over a GPU's timeline. They span gaps, and are not work."""
# A moment goes to the first of these that is under way. So communication counts only where nothing hides it, and a
# moment in which the GPU idles goes to what the host is waiting for.
_PRECEDENCE = (
    *(("gpu", part) for part in ("compute", "optimizer", "communication", "bubble")),
    *(("host", part) for part in ("bubble", "communication", "data", "other")),
)


def gpu_seconds(events: Sequence[TraceEvent]) -> tuple[Mapping[str, float], Mapping[str, float]]:
    """Return the steps' seconds by part, and by kernel."""
    ranges = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith("anyshard.")]
    steps = _Ranges([e for e in ranges if e["name"] == STEP])
    spans = [(e, ("host", e["name"].split(".")[1])) for e in ranges if steps.holds(e["ts"])]
    by_kernel = defaultdict[str, float](float)
    for event, part in _work(events, steps, _Ranges([e for e in ranges if e["name"] == "anyshard.optimizer"])):
        spans.append((event, ("gpu", part)))
        by_kernel[event["name"]] += event["dur"] / 1e6
    edges = sorted(edge for e, key in spans for edge in ((e["ts"], 1, key), (e["ts"] + e["dur"], -1, key)))
    by_part, under_way = defaultdict[str, float](float), defaultdict[tuple[str, str], int](int)
    for (time, change, key), (until, *_) in itertools.pairwise(edges):
        under_way[key] += change
        if first := next((key for key in _PRECEDENCE if under_way[key] > 0), None):
            by_part[first[1]] += (until - time) / 1e6
    return by_part, by_kernel


class _Ranges:
    """Ranges of the host's time that do not overlap."""

    def __init__(self, events: Sequence[TraceEvent]) -> None:
        self._edges = sorted(time for event in events for time in (event["ts"], event["ts"] + event["dur"]))

    def holds(self, time: float) -> bool:
        return bisect.bisect_right(self._edges, time) % 2 == 1


def _work(events: Sequence[TraceEvent], steps: _Ranges, updates: _Ranges) -> Iterator[tuple[TraceEvent, str]]:
    """Yield what the steps launched, each with its part. Any thread may launch, so only the time tells."""
    calls = (e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched_at = {e["args"].get("correlation"): e["ts"] for e in calls}
    for event in events:
        if event.get("cat") in WORK_ON_A_GPU:
            time: float = launched_at.get(event["args"].get("correlation")) or event["ts"]
            if not steps.holds(time):
                continue
            if event["name"].startswith("nccl"):
                yield event, "bubble" if "SendRecv" in event["name"] else "communication"
            else:
                yield event, "optimizer" if updates.holds(time) else "compute"
