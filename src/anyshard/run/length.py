"""How many samples each step takes, and how many steps the run has."""

import math
from dataclasses import dataclass

from anyshard.config.run import RunConfig
from anyshard.errors import InputError


@dataclass(frozen=True)
class BatchSizes:
    final: int
    ramp: tuple[int, ...] = ()
    """Megatron's START INCREMENT SAMPLES."""
    stairs: tuple[tuple[int, int], ...] = ()
    """Each size, after the consumed samples from which it holds."""

    @classmethod
    def of(cls, config: RunConfig, final: int, seq_length: int | None) -> "BatchSizes":
        stairs = tuple((tokens // (seq_length or 1), size) for tokens, size in config.batch_size_stairs)
        return cls(final, config.rampup_batch_size, stairs)

    def __post_init__(self) -> None:
        if self.ramp and (self.ramp[0] > self.final or (self.final - self.ramp[0]) % self.ramp[1]):
            raise InputError(
                f"--rampup-batch-size cannot get from {self.ramp[0]} to --global-batch-size {self.final} "
                f"in steps of {self.ramp[1]}; change one of them."
            )

    def at(self, consumed: int) -> int:
        return self._stretch(consumed)[0]

    def samples_after(self, consumed: int, steps: int) -> int:
        while steps > 0:
            size, count = self._stretch(consumed)
            count = min(count or steps, steps)
            consumed, steps = consumed + count * size, steps - count
        return consumed

    def steps_until(self, consumed: int, total: float, finish: bool) -> int:
        """Return the steps that fit in `total` samples, or with `finish` the steps that cover them."""
        steps = 0
        while consumed < total:
            size, count = self._stretch(consumed)
            if count is None:
                return steps + (math.ceil if finish else math.floor)((total - consumed) / size)
            count = min(count, math.ceil((total - consumed) / size))
            consumed, steps = consumed + count * size, steps + count
        return steps

    def _stretch(self, consumed: int) -> tuple[int, int | None]:
        """Return the next step's size, and for how many steps that holds; None if for all."""
        size, change = self.final, None
        if self.stairs:
            size = next(size for start, size in reversed(self.stairs) if start <= consumed)
            change = next((start for start, _ in self.stairs if start > consumed), None)
        elif self.ramp and self.ramp[0] < self.final and consumed < self.ramp[2]:
            start, increment, samples = self.ramp
            rises = (self.final - start) // increment
            done = consumed * rises // samples
            size, change = start + increment * done, -(-(done + 1) * samples // rises)
        return size, change and -(-(change - consumed) // size)
