"""Who takes part, and on which shapes."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from benchmarks.gpu.shapes import LORA_RANK, SHAPES, TOYS, Shape

Step = Callable[[], tuple[int, SupportsFloat]]
"""Trains on one global batch, or generates one, and returns its tokens and its loss. Kernels may still be running."""


@dataclass(frozen=True)
class Contender:
    module: str
    """The file here whose `prepare(shape, device, **options)` returns a `Step`."""
    options: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """The packages it imports beyond anyshard's own dependencies."""
    counterpart: str | None = None
    """For a peer, anyshard's contender that does the same work."""
    lora: bool = False
    triton_only: bool = False
    """It has no plain kernels, so on a CPU it needs Triton's interpreter."""
    dense: bool = True
    mixtures: bool = True
    """These two say which kinds of shape it takes."""
    trains: bool = True

    def missing(self) -> list[str]:
        return [package for package in self.needs if importlib.util.find_spec(package) is None]

    def prepare(self, shape: Shape, device: str) -> Step:
        # Imported late: a peer may be absent, and its imports must not count towards another's start.
        return importlib.import_module(f"benchmarks.gpu.{self.module}").prepare(shape, device, **self.options)


# anyshard comes first, so that a peer's row can show the ratio as soon as it is measured.
CONTENDERS = {
    "anyshard": Contender("ours"),
    "anyshard-packed": Contender("ours", {"reset_attention_mask": True, "reset_position_ids": True}),
    "anyshard-triton": Contender("ours", {"kernels": "triton"}, triton_only=True),
    "anyshard-fp8": Contender("ours", {"fp8": True}),
    "anyshard-lora": Contender("ours", {"lora_rank": LORA_RANK}, lora=True, mixtures=False),
    "torchtitan": Contender("titan", {}, ("torchtitan",), "anyshard"),
    "torchtitan-lean": Contender("titan", {"lean": True}, ("torchtitan",), "anyshard"),
    "torchtitan-fp8": Contender("titan", {"fp8": True}, ("torchtitan", "torchao"), "anyshard-fp8", mixtures=False),
    "transformers-liger": Contender("liger", {}, ("liger_kernel",), "anyshard", triton_only=True),
    "transformers-grouped": Contender(
        "liger", {"own_experts": True}, ("liger_kernel",), "anyshard", triton_only=True, dense=False
    ),
    "peft-liger": Contender(
        "liger", {"lora": True}, ("liger_kernel", "peft"), "anyshard-lora", lora=True, triton_only=True, mixtures=False
    ),
    "generate-1": Contender("generation", {"rows": 1}, mixtures=False, trains=False),
    "read-1": Contender("generation", {"rows": 1, "only_reads": True}, mixtures=False, trains=False),
    "generate-128": Contender("generation", {"rows": 128}, mixtures=False, trains=False),
    "read-128": Contender("generation", {"rows": 128, "only_reads": True}, mixtures=False, trains=False),
}


def line_up(shapes: Sequence[str] | None, contenders: Sequence[str] | None) -> list[tuple[str, str]]:
    """The (shape, contender) pairs to run, in order.

    Unless both are named, 8b is for LoRA, LoRA is for 8b, and generation is for 1b.
    """
    both_named = bool(shapes and contenders)
    pairs = []
    for shape in dict.fromkeys(shapes or ["135m", "1b", "8b8", "8b", "moe4"]):
        for name, contender in CONTENDERS.items():
            if contenders and name not in contenders:
                continue
            if not (contender.mixtures if SHAPES[shape].experts else contender.dense):
                continue
            usual = contender.lora == (shape == "8b") if contender.trains else shape == "1b"
            if both_named or shape in TOYS or usual:
                pairs.append((shape, name))
    return pairs


def check_size(what: str, built: int, expected: int) -> None:
    """Refuse to time a peer that took the shape to mean another model."""
    if built != expected:
        raise RuntimeError(f"it built {built:,} {what}, but the shape has {expected:,}")
