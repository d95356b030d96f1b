"""--profile: a Chrome trace per rank, and a table of where a step's time went."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from anyshard.comm.world import World
from anyshard.config.environment import silence_tracer
from anyshard.config.run import LogConfig
from anyshard.terminal import say, warn
from anyshard.training.report.gpu_timeline import STEP, gpu_seconds

PARTS = ("compute", "communication", "bubble", "optimizer", "data", "other")
_KERNELS_SHOWN = 15


class StepProfiler:
    def __init__(self, config: LogConfig, world: World) -> None:
        self._config, self._world, self._steps = config, world, 0
        self._profile: profile | None = None

    @contextmanager
    def step(self, iteration: int) -> Iterator[None]:
        config = self._config
        if not (config.profile and config.profile_step_start < iteration <= config.profile_step_end):
            yield
            return
        if self._profile is None:
            silence_tracer()
            on_gpu = [ProfilerActivity.CUDA] if self._world.device.type == "cuda" else []
            self._profile = profile(activities=[ProfilerActivity.CPU, *on_gpu], acc_events=True)
            self._profile.start()
        with record_function(STEP):
            yield
        self._steps += 1
        if iteration == config.profile_step_end:
            self.finish()

    def finish(self) -> None:
        """Write what was recorded. All ranks call this together."""
        recorded, self._profile = self._profile, None
        if recorded is None:
            return
        on_gpu = self._world.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self._world.device)
        recorded.stop()
        folder = Path(self._config.profile_dir)
        by_part = seconds_by_part([] if on_gpu else recorded.events())
        by_kernel: Mapping[str, float] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            recorded.export_chrome_trace(str(trace := folder / f"rank-{self._world.rank:05d}.json"))
            if on_gpu:
                by_part, by_kernel = gpu_seconds(json.loads(trace.read_text(errors="replace"))["traceEvents"])
        except (OSError, RuntimeError, ValueError) as error:
            warn(f"--profile-dir {folder} cannot be written ({error}). Training goes on without the trace.")
        by_rank = self._world.host.gather_json({part: by_part[part] for part in PARTS}, to=0)
        if self._world.rank == 0:
            lines = [f"Milliseconds per step, over {self._steps} steps; traces are in {folder}"]
            lines.append("rank" + "".join(f"{part:>15}" for part in PARTS))
            for rank, seconds in enumerate(by_rank):
                lines.append(f"{rank:>4}" + "".join(f"{1e3 * seconds[part] / self._steps:>15.1f}" for part in PARTS))
            if by_kernel:
                lines.append("The longest kernels of rank 0:")
            for name, total in sorted(by_kernel.items(), key=lambda item: -item[1])[:_KERNELS_SHOWN]:
                lines.append(f"{1e3 * total / self._steps:>9.1f}  {name.removeprefix('void '):.110}")
            say("\n".join(lines))

    def close(self) -> None:
        if self._profile:
            self._profile.stop()


def seconds_by_part(events: Any) -> Mapping[str, float]:
    """Charge each moment to the innermost marked range around it. Waiting for a pipeline's neighbour is the bubble."""
    marked = [event for event in events if event.name.startswith("anyshard.")]
    ranges = [(e.time_range.start, -e.time_range.end, e.name.split(".")[1]) for e in marked]
    seconds = dict.fromkeys(PARTS, 0.0)
    enclosing: list[tuple[float, str]] = []
    for start, negated_end, part in sorted(ranges):
        while enclosing and enclosing[-1][0] <= start:
            enclosing.pop()
        length = (-negated_end - start) / 1e6
        if enclosing:
            part = "bubble" if enclosing[-1][1] == "bubble" else part
            seconds[enclosing[-1][1]] -= length
        seconds[part] += length
        enclosing.append((-negated_end, part))
    return seconds
