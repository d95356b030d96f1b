"""anyshard, through its public API."""

from typing import Any

import anyshard
from benchmarks.gpu.contenders import Step
from benchmarks.gpu.shapes import Shape


def prepare(shape: Shape, device: str, **flags: Any) -> Step:
    trainer = anyshard.Trainer(shape.flags() | {"device": device} | flags)

    def step() -> tuple[int, float]:
        record = trainer.step()
        return record["tokens"], record["loss"]

    return step
