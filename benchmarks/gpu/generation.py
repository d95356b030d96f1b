"""anyshard's generator, and the least that its work could take: reading the weights and the cache for each token."""

import random
import statistics

import torch

import anyshard
from benchmarks.gpu.contenders import Step
from benchmarks.gpu.shapes import PROMPT_TOKENS, Shape


def prepare(shape: Shape, device: str, rows: int, only_reads: bool = False) -> Step:
    return _reading(shape, device, rows) if only_reads else _generating(shape, device, rows)


def _generating(shape: Shape, device: str, rows: int) -> Step:
    """A step is a whole call, so the prompts and the capture of its graphs count against it."""
    trainer = anyshard.Trainer(shape.flags() | {"device": device})
    generator = anyshard.Generator.like(trainer.live_model)
    anyshard.WeightSync(trainer.live_model, generator).run()
    chance = random.Random(0)
    requests = [anyshard.Request(chance.choices(range(shape.vocab), k=PROMPT_TOKENS), seed) for seed in range(rows)]

    # The generator works in the trainer's process groups, so the step keeps that alive.
    def step(trainer: anyshard.Trainer = trainer) -> tuple[int, float]:
        completions = generator.generate(requests, anyshard.Sampling(shape.new_tokens))
        return sum(len(each.tokens) for each in completions), -statistics.fmean(completions[0].log_probs)

    return step


def _reading(shape: Shape, device: str, rows: int) -> Step:
    memory = torch.zeros(shape.bytes_read_per_pass(rows) // 4, dtype=torch.float32, device=device)

    def step() -> tuple[int, torch.Tensor]:
        for _ in range(shape.new_tokens):
            total = memory.sum()
        return rows * shape.new_tokens, total

    return step
