"""Running one contender in a fresh process, and what comes back from it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.kernels import Breakdown, break_down, read_trace
from benchmarks.gpu.shapes import SHAPES

# The files that a worker leaves in its job's folder.
MEASUREMENT, TRACE, FAILURE = "measurement.json", "trace.json", "failure.txt"


@dataclass(frozen=True)
class Job:
    shape: str
    contender: str
    device: str
    warmups: int
    steps: int
    folder: str
    started: float
    """The wall clock just before the process was made, so that its imports count towards its first step."""


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    step_seconds: float
    peak_bytes: int
    first_step_seconds: float
    loss: float


@dataclass(frozen=True)
class Result:
    shape: str
    contender: str
    measurement: Measurement | None = None
    breakdown: Breakdown | None = None
    failure: str | None = None

    def mfu(self, peak_tflops: float | None) -> float | None:
        if self.measurement is None or peak_tflops is None or not CONTENDERS[self.contender].trains:
            return None
        flops = SHAPES[self.shape].flops_per_token(lora=CONTENDERS[self.contender].lora)
        return self.measurement.tokens_per_second * flops / (peak_tflops * 1e12)


Results = dict[tuple[str, str], Result]
"""By shape and contender."""


def measurement_of(results: Results, shape: str, contender: str | None) -> Measurement | None:
    result = results.get((shape, contender))
    return result.measurement if result else None


def run(shape: str, contender: str, device: str, warmups: int, steps: int, timeout: float) -> Result:
    """Whatever goes wrong in the contender becomes the result's `failure`."""
    if missing := CONTENDERS[contender].missing():
        failure = f"needs {' and '.join(missing)}; install the extra with `pip install -e '.[bench-gpu]'`"
        return Result(shape, contender, failure=failure)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        failure = _work(Job(shape, contender, device, warmups, steps, name, time.time()), timeout)
        if not (folder / MEASUREMENT).exists():
            return Result(shape, contender, failure=failure or "it exited without a result")
        measurement = Measurement(**json.loads((folder / MEASUREMENT).read_text()))
        if failure:
            return Result(shape, contender, measurement, failure=f"while profiling: {failure}")
        return Result(shape, contender, measurement, break_down(read_trace(folder / TRACE, device)))


def _work(job: Job, timeout: float) -> str | None:
    """Wait for the job's process, and return why it failed, if it did."""
    environment = dict(os.environ)
    if job.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        if CONTENDERS[job.contender].triton_only:
            environment["TRITON_INTERPRET"] = "1"
    command = [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(asdict(job))]
    try:
        # All that it prints goes to stderr (2): its warnings stay in sight, and stdout stays Markdown.
        status = subprocess.run(command, env=environment, stdout=2, timeout=timeout).returncode
    except subprocess.TimeoutExpired:
        return f"not done after {timeout:g} s; raise --timeout"
    if status == 0:
        return None
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    written = Path(job.folder, FAILURE)
    return written.read_text() if written.exists() else f"exit status {status}"
