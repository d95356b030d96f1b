"""What anyshard should reach on one H100 or H200, at default flags."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.gpu.runs import Results, measurement_of


@dataclass(frozen=True)
class Target:
    shape: str
    contender: str
    quantity: Literal["mfu", "speed", "time", "memory", "start"]
    bound: float
    """The least MFU or speed, the most time or memory, or the seconds within which the first step must end."""
    against: str | None = None
    """Speed, time and memory are ratios to this contender's, in the same run."""

    def measured(self, results: Results, peak_tflops: float | None) -> float | None:
        """The figure to hold against the bound, or None if the run lacks what it takes."""
        own = measurement_of(results, self.shape, self.contender)
        if own is None:
            return None
        if self.quantity == "mfu":
            return results[self.shape, self.contender].mfu(peak_tflops)
        if self.quantity == "start":
            return own.first_step_seconds
        other = measurement_of(results, self.shape, self.against)
        if other is None:
            return None
        if self.quantity == "speed":
            return own.tokens_per_second / other.tokens_per_second
        if self.quantity == "time":
            return other.tokens_per_second / own.tokens_per_second
        return own.peak_bytes / other.peak_bytes

    def holds(self, figure: float) -> bool:
        if self.quantity == "start":
            return figure < self.bound
        if self.quantity in ("time", "memory"):
            return figure <= self.bound
        return figure >= self.bound


TARGETS = [
    Target("135m", "anyshard", "mfu", 0.38),
    Target("135m", "anyshard", "speed", 1.1, "torchtitan"),
    Target("135m", "anyshard-packed", "speed", 1.0, "anyshard"),
    Target("1b", "anyshard", "mfu", 0.56),
    Target("1b", "anyshard", "speed", 1.1, "torchtitan"),
    Target("1b", "anyshard", "memory", 1.0, "torchtitan"),
    Target("1b", "anyshard", "speed", 1.35, "transformers-liger"),
    Target("1b", "anyshard", "memory", 1.0, "transformers-liger"),
    Target("1b", "anyshard-packed", "speed", 1.0, "anyshard"),
    Target("1b", "generate-1", "time", 2.5, "read-1"),
    Target("1b", "generate-128", "time", 2.5, "read-128"),
    Target("8b8", "anyshard", "mfu", 0.60),
    Target("8b8", "anyshard", "speed", 1.1, "torchtitan"),
    Target("8b8", "anyshard", "memory", 1.0, "torchtitan"),
    Target("8b8", "anyshard", "speed", 1.35, "transformers-liger"),
    Target("8b8", "anyshard", "memory", 1.0, "transformers-liger"),
    Target("8b8", "anyshard-packed", "speed", 1.0, "anyshard"),
    Target("8b8", "anyshard-fp8", "speed", 1.3, "anyshard"),
    Target("8b", "anyshard-lora", "speed", 1.2, "peft-liger"),
    # Only LoRA fits all of 8B on one card. It still draws every weight from scratch.
    Target("8b", "anyshard-lora", "start", 60),
    Target("moe4", "anyshard", "speed", 1.1, "torchtitan"),
]
