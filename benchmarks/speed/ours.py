"""anyshard's contenders, and the machine's own limit."""

from typing import Any

import torch

# Imported with this module, so that its code counts as idle memory.
from anyshard import Trainer
from anyshard.kernels.eager.products import CpuProducts
from benchmarks.speed.turns import Turn


def training(flags: dict[str, Any], examples: bool = False) -> Turn:
    """A step's work is its tokens, or with `examples` the prompt/answer pairs in it."""
    trainer = Trainer(flags)

    def turn() -> float:
        record = trainer.step()
        trainer._run.engine.parameters.settle()
        if not examples:
            return record["tokens"]
        numbers = range(record["consumed_samples"] - flags["global_batch_size"], record["consumed_samples"])
        return sum(int(trainer._run.plan.data.train[number].rows[0].segment_ids.max()) for number in numbers)

    return turn


def training_after(flags: dict[str, Any], steps: int) -> Turn:
    turn = training(flags)
    for _ in range(steps):
        turn()
    return turn


def multiplying(route: str) -> Turn:
    """Large square products that fit in the cache, for about half a second. The work is floating-point operations."""
    a, b = torch.randn(2, 1024, 1024)
    product = CpuProducts().multiply if route == "chosen" else lambda a, b: torch.mm(a, b.T)

    def turn() -> float:
        for _ in range(60):
            product(a, b)
        return 60 * 2 * 1024**3

    return turn
