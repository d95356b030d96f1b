"""One section of a transformer on made-up weights and tokens, for the profiler."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import MicroBatch, collate
from anyshard.data.sample import Row, Sample
from anyshard.model.builder import StageBuilder
from anyshard.model.costs import block_names
from anyshard.model.heads import Output
from anyshard.model.protocol import Subject
from anyshard.model.stages import TransformerStage
from anyshard.model.terms import Terms
from anyshard.state.parameters import Parameters


def made_up_section(builder: StageBuilder, name: str, seq_length: int, dtype: torch.dtype) -> Subject:
    a, layers = builder.architecture, range(0)
    if name in (names := block_names(a, seq_length)):
        layers = range(names.index(name), names.index(name) + 1)
    stage = TransformerStage(builder, layers, name == "embedding", name == "head", dtype, Terms())
    return made_up_subject(builder, stage, name == "embedding", seq_length, dtype)


def made_up_subject(builder: StageBuilder, stage: Any, first: bool, seq_length: int, dtype: torch.dtype) -> Subject:
    """stage: the only one that `builder` has built."""
    a = builder.architecture
    for bucket in Parameters(builder.units, builder.mesh, dtype, builder.config).buckets:
        _fill(bucket.weights, 0.02)

    def inputs(size: int) -> tuple[Tensor | None, MicroBatch]:
        batch = _made_up_batch(a.vocab_size, seq_length, size).to(builder.mesh.device)
        return None if first else _fill(stage.empty_input(batch), 1.0), batch

    def run(hidden: Tensor | None, batch: MicroBatch) -> Tensor:
        output = stage(hidden, batch)
        if not isinstance(output, Output):
            return output
        if not a.lm_head:
            return output.hidden.float().mean()
        if output.ahead:
            return output.cross_entropy_by_depth(batch.weights.expand(1 + len(output.ahead), -1))[0]
        return output.cross_entropy(batch.weights)

    return Subject(run, inputs, builder.weight_gradients)


def _fill(tensor: Tensor, deviation: float) -> Tensor:
    """Repeat one run of random values: drawing all of them would take longer than the measurement."""
    values, flat = torch.randn(65521, generator=torch.Generator().manual_seed(0)) * deviation, tensor.detach().view(-1)
    whole = len(flat) - len(flat) % len(values)
    flat[:whole].view(-1, len(values)).copy_(values)
    flat[whole:].copy_(values[: len(flat) - whole])
    return tensor


def _made_up_batch(vocab_size: int, length: int, size: int) -> MicroBatch:
    random = np.random.default_rng(0)
    weights, ones = np.full(length, 1 / (size * length), np.float32), np.ones(length, np.int64)
    ids = random.integers(vocab_size, size=(size, length + 1))
    rows = [Row(row[:-1], row[1:], weights, ones, np.arange(length), 0 * ones) for row in ids]
    return collate([Sample((row,)) for row in rows], range(size))
