"""Timing one section of any model, and weighing its memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anyshard.comm.group import Group
from anyshard.comm.mesh import Mesh
from anyshard.config.environment import silence_tracer
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.cost.layers import PassCost
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec, place
from anyshard.model.protocol import Subject
from anyshard.optim.rules import make_rule
from anyshard.optim.update import Rates, Update
from anyshard.state.param import Param, Unit
from anyshard.state.parameters import Parameters

T = TypeVar("T")
_MOST_REPEATS = 7
_LARGEST_CACHE_BYTES = 64 << 20
_OPTIMIZER_ELEMENTS = 16_000_000


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class Bench:
    """All the ranks of `team` measure at once, as they would train, and get the same results."""

    def __init__(self, device: torch.device, team: Group, seconds: float, model_bytes: int) -> None:
        """team: a gloo group. seconds: about how long to repeat each timing for."""
        self._device, self._team, self._seconds = device, team, seconds
        # In training, the rest of the model passes through the caches between two uses of a section.
        self._evictor = torch.zeros(min(model_bytes, _LARGEST_CACHE_BYTES) // 4, device=device)

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Return None if any rank ran out of memory."""
        result = None
        try:
            result = action()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        failures = self._team.all_reduce(torch.tensor([int(result is None)]))
        if failures.any() and self._device.type == "cuda":
            torch.cuda.empty_cache()
        return None if failures.any() else result

    def section(self, subject: Subject, sizes: Sequence[int], room: float) -> tuple[dict[int, PassCost], int | None]:
        """Return the cost at each size, and the size that ran out of memory, if one did.

        room: the bytes left for activations. A size that would need more is not tried, since on a CPU the kernel
        would end the process. Larger sizes are also left out once a pass is long enough to gain nothing from them.
        """
        passes: dict[int, PassCost] = {}
        for size in sizes:
            known = max(passes, default=0)
            if known and (passes[known].kept + passes[known].working) * size / known > room:
                return passes, size
            if (cost := self.attempt(lambda size=size: self._pass(subject, size))) is None:  # type: ignore[misc]
                return passes, size
            passes[size] = cost
            # The second size tells how much of the time is fixed, which is worth a longer wait.
            if cost.forward + cost.backward > max(self._seconds, 0.1) * (1 if known else 4):
                break
        return passes, None

    def optimizer(
        self, config: OptimizerConfig, dtype: torch.dtype, elements: int, kernels: Kernels
    ) -> tuple[float, float]:
        """Return the seconds per element of the update and of the gradient norm, for a model of that many."""
        spec = TensorSpec("weight", (Dim(max(1, min(elements, _OPTIMIZER_ELEMENTS) // 64)), Dim(64)), "table")
        mesh = Mesh(Layout(), self._device)
        param = Param(nn.Parameter(torch.empty(0, device=self._device)), (place(spec, mesh.layout, mesh.at),))
        flat = Parameters([Unit([param])], mesh, dtype, ParallelConfig())
        gradients = flat.trainable[0].own_gradients.fill_(1e-3)
        rule = make_rule(config, mesh, flat, kernels, [spec])
        update = Update(1, Rates(1e-4, 1e-4, 0.01), *torch.tensor([1.0, 0.0], device=self._device))

        def step() -> list[float]:
            norm = self._timed(lambda: flat.sums.squares([(0, gradients)], self._device))[1]
            return [self._timed(lambda: rule(flat.optimizer_state, update))[1], norm]

        with torch.no_grad():
            step()
            update_seconds, norm_seconds = self.repeated(step)
        return update_seconds / len(gradients), norm_seconds / len(gradients)

    def repeated(self, timings: Callable[[], list[float]]) -> list[float]:
        """Return the mean over the ranks of each timing's median."""
        rounds = [self._mean(timings())]
        # A median needs three rounds to shed an outlier, which is worth several times as long.
        while len(rounds) < _MOST_REPEATS and sum(map(sum, rounds)) < self._seconds * (4 if len(rounds) < 3 else 1):
            rounds.append(self._mean(timings()))
        return [statistics.median(column) for column in zip(*rounds)]

    def _pass(self, subject: Subject, size: int) -> PassCost:
        hidden, batch = subject.inputs(size)
        queue = subject.weight_gradients

        def forward() -> Tensor:
            return subject.run(
                None if hidden is None else hidden.detach().requires_grad_(hidden.is_floating_point()), batch
            )

        def backward(output: Tensor, deferring: bool = False) -> None:
            queue.deferring = deferring
            try:
                if output.requires_grad:
                    output.backward(torch.full_like(output, 1e-3))
            finally:
                queue.deferring = False
            if not deferring:
                queue.run()

        def timings() -> list[float]:
            output, forward_seconds = self._timed(forward)
            seconds = [forward_seconds, self._timed(lambda: backward(output))[1]]
            # The last section is never computed again.
            return [*seconds, self._timed(torch.no_grad()(forward))[1] if output.ndim else 0.0]

        # Weighing also warms up, so that the timings meet no first use of anything.
        with _Scale(self._device) as scale:
            output = forward()
            kept, output_bytes = scale.mark(), output.nbytes * bool(output.ndim)
            backward(output)
            del output
        deferred = weights = 0.0
        if output_bytes:
            with _Scale(self._device) as held:
                backward(forward(), deferring=True)
                owed = held.mark()
            deferred, weights = held.at(owed), self._timed(queue.run)[1]
        forward_seconds, backward_seconds, recompute_seconds = self.repeated(timings)
        weights, *sizes = self._mean([weights]) + self._most([scale.at(kept), scale.peak - scale.at(kept), deferred])
        return PassCost(
            forward=forward_seconds,
            backward=backward_seconds,
            recompute=recompute_seconds or forward_seconds,
            weights=min(weights, 0.6 * backward_seconds),
            kept=sizes[0],
            working=sizes[1],
            deferred=sizes[2],
            output=output_bytes,
        )

    def _timed(self, action: Callable[[], T]) -> tuple[T, float]:
        self._evictor.add_(1)
        self._team.all_reduce(torch.zeros(1))
        started = clock(self._device)
        return action(), clock(self._device) - started

    def _mean(self, values: list[float]) -> list[float]:
        return self._team.stack(torch.tensor(values, dtype=torch.float64)).mean(dim=0).tolist()

    def _most(self, values: list[float]) -> list[float]:
        return self._team.stack(torch.tensor(values, dtype=torch.float64)).amax(dim=0).clamp(min=0).tolist()


def clock(device: torch.device) -> float:
    """Return the time at which the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class _Scale:
    """Follows the bytes that tensors take, from its start. A CPU has no counter, so there it reads a trace."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._marks = device, list[float]()
        self._trace = torch.autograd.profiler.profile(profile_memory=True) if device.type == "cpu" else None
        self.peak = 0.0
        silence_tracer()

    def __enter__(self) -> "_Scale":
        if self._trace is not None:
            self._trace.__enter__()
        else:
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start = torch.cuda.memory_allocated(self._device)
        return self

    def mark(self) -> int:
        """Note the present amount, which `at` tells after the end."""
        with torch.profiler.record_function("anyshard.mark"):
            self._marks.append(
                0 if self._trace is not None else torch.cuda.memory_allocated(self._device) - self._start
            )
        return len(self._marks) - 1

    def at(self, mark: int) -> float:
        return self._marks[mark]

    def __exit__(self, *error: Any) -> None:
        if self._trace is None:
            self.peak = torch.cuda.max_memory_allocated(self._device) - self._start
            return
        self._trace.__exit__(*error)
        assert self._trace.kineto_results is not None
        held, self._marks = 0, []
        events: list[Any] = self._trace.kineto_results.events()
        for event in sorted(events, key=lambda event: event.start_ns()):
            held += event.nbytes() if event.name() == "[memory]" else 0
            self.peak = max(self.peak, held)
            if event.name() == "anyshard.mark":
                self._marks.append(held)
