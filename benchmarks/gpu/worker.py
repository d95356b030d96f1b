"""The process that measures one contender on one shape: python -m benchmarks.gpu.worker JOB, with JOB in JSON."""

import json
import math
import os
import resource
import statistics
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.contenders import CONTENDERS, Step
from benchmarks.gpu.runs import FAILURE, MEASUREMENT, TRACE, Job, Measurement
from benchmarks.gpu.shapes import SHAPES


def measure(job: Job, step: Step) -> Measurement:
    seconds, rates, first_step_seconds, loss = [], [], 0.0, math.nan
    for number in range(1, job.warmups + job.steps + 1):
        _synchronize(job.device)
        started = time.perf_counter()
        tokens, step_loss = step()
        _synchronize(job.device)
        elapsed = time.perf_counter() - started
        if number == 1:
            first_step_seconds = time.time() - job.started
        if number > job.warmups:
            seconds.append(elapsed)
            rates.append(tokens / elapsed)
        loss = float(step_loss)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss of step {number} is {loss}")
    return Measurement(
        tokens_per_second=statistics.median(rates),
        step_seconds=statistics.median(seconds),
        peak_bytes=_peak_bytes(job.device),
        first_step_seconds=first_step_seconds,
        loss=loss,
    )


def trace(step: Step, device: str, path: Path) -> None:
    with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as profiler:
        step()
        _synchronize(device)
    profiler.export_chrome_trace(str(path))


def cause(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        # Since the start: a CUDA graph's activations count as allocated only while it is being captured.
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> int:
    job = Job(**json.loads(sys.argv[1]))
    folder = Path(job.folder)
    try:
        step = CONTENDERS[job.contender].prepare(SHAPES[job.shape], job.device)
        # Written before the profiler starts, so that its failure does not cost the figures.
        (folder / MEASUREMENT).write_text(json.dumps(asdict(measure(job, step))))
        trace(step, job.device, folder / TRACE)
    except Exception as error:
        traceback.print_exc()
        (folder / FAILURE).write_text(cause(error))
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down NCCL under live CUDA graphs can hang, and nothing is left to save.
    os._exit(status)
