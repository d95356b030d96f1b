"""Replaying a pass as one CUDA graph, which spares the host its hundreds of launches."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.choice import TRITON
from anyshard.kernels.interface import Kernels

T = TypeVar("T")
_WITHOUT_THE_HOST = ("paged_attention", "grouped", "shuffling", "convolve", "delta_rule")
"""The operations whose other kernels may ask the host for the lengths of rows or groups."""
_BUCKET_STEP = 16


class Graph(Protocol):
    def replay(self) -> None: ...


class Recorder(Protocol):
    def warm_up(self, run: Callable[[], T]) -> T:
        """Run it for real, so that whatever it sets up at its first call is not captured."""

    def capture(self, run: Callable[[], T], beside: Any) -> tuple[Graph, T]:
        """Return its graph, and the result that each replay fills. beside: a graph to share memory with, or None."""


class CudaRecorder:
    """Capturing needs a stream other than the default one. cuBLAS keeps a workspace for each, so there is just one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm_up(self, run: Callable[[], T]) -> T:
        with self._aside():
            return run()

    def capture(self, run: Callable[[], T], beside: Any) -> tuple[Graph, T]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with self._aside():
            # Other threads, such as NCCL's watchdog or a reward function, may go on using the device.
            graph.capture_begin(pool=beside.pool() if beside else None, capture_error_mode="thread_local")
            try:
                return graph, run()
            finally:
                graph.capture_end()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


def recorder_for(mesh: Mesh, kernels: Kernels, config: ParallelConfig) -> Recorder | None:
    """Return None where a pass cannot be captured: it must never wait for the host."""
    on_device = all(TRITON in kernels.names.get(operation, TRITON) for operation in _WITHOUT_THE_HOST)
    reduces_on_device = mesh.tp.size == 1 or (mesh.backend == "nccl" and not config.bitwise)
    if mesh.device.type == "cuda" and on_device and reduces_on_device and mesh.layout.ep == 1:
        return CudaRecorder(mesh.device)
    return None


def bucket_for(rows: int, most: int) -> int:
    """Return the rows that a graph for this many has: a power of two, or a multiple of 16."""
    size = 1 << (rows - 1).bit_length() if rows <= _BUCKET_STEP else -(-rows // _BUCKET_STEP) * _BUCKET_STEP
    return max(rows, min(size, most))


class Graphs:
    """One batch's graphs. They share their memory, so a result must be used before the next call."""

    def __init__(self, recorder: Recorder | None, mesh: Mesh) -> None:
        """recorder: None to capture nothing."""
        self._recorder, self._mesh = recorder, mesh
        self._captured: dict[Hashable, tuple[Graph, Any, tuple[torch.Tensor, ...]]] = {}
        self.problem: str | None = None
        """Why it has given up capturing."""

    def clear(self) -> None:
        self._captured.clear()

    def run(self, key: Hashable, function: Callable[..., T], *given: torch.Tensor) -> T:
        """Return `function(*given)`. Whatever else it reads must stay where it was at the first call with this key."""
        if key in self._captured:
            graph, result, arguments = self._captured[key]
            for argument, value in zip(arguments, given):
                argument.copy_(value)
            graph.replay()
            return result
        if self._recorder is None or self.problem:
            return function(*given)
        result = self._recorder.warm_up(functools.partial(function, *given))
        self._capture(self._recorder, key, function, tuple(value.clone() for value in given))
        return result

    def _capture(
        self, recorder: Recorder, key: Hashable, function: Callable[..., Any], arguments: tuple[torch.Tensor, ...]
    ) -> None:
        beside = next((graph for graph, _, _ in self._captured.values()), None)
        try:
            self._captured[key] = *recorder.capture(functools.partial(function, *arguments), beside), arguments
        except RuntimeError as error:
            first_line = str(error).strip().partition("\n")[0]
            self.problem = f"cannot be captured ({type(error).__name__}: {first_line:.200})"
        # A collective is replayed by all of its ranks, or by none.
        if self._mesh.tp.all_reduce(torch.tensor([float(bool(self.problem))], device=self._mesh.device)).item():
            self._captured.pop(key, None)
            self.problem = self.problem or "cannot be captured on another rank"


def warn_of_graphs(problem: str) -> None:
    warnings.warn(f"the CUDA graph of decoding {problem}; slower passes take its place.", RuntimeWarning, stacklevel=2)
