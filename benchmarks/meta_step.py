"""A training step on `meta` tensors, which have shapes and no values: what a GPU would be asked to do, with no GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import OptimizerConfig, PrecisionConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import MicroBatch, collate
from anyshard.data.sample import Row, Sample
from anyshard.engine.engine import Engine
from anyshard.kernels import choice
from anyshard.kernels.demands import Demands
from anyshard.layout.grid import Layout
from anyshard.layout.specs import tied_ranks
from anyshard.model.tensors import model_tensors
from anyshard.model.transformer import Transformer
from anyshard.objectives.causal import CrossEntropy
from anyshard.optim.update import Rates

META = torch.device("meta")
H100 = (9, 0)


def meta_engine(
    demands: Demands,
    config: ParallelConfig,
    card: tuple[int, int] = H100,
    layout: Layout | None = None,
    optimizer: OptimizerConfig | None = None,
) -> Engine:
    """Return an engine with the kernels that a card of this compute capability would get."""
    architecture = demands.architecture
    assert architecture is not None
    layout = layout or Layout(layer_split=(architecture.num_layers,))
    tied = tied_ranks(model_tensors(architecture).values(), layout)
    mesh = Mesh(layout, META, backend="fake", tied_ranks=tied, sharding=config)
    with mock.patch.object(choice, "card_capability", lambda device: card):
        kernels = choice.choose_kernels(demands, META, config)
    model = Transformer(architecture, demands.row_length or 1, str(demands.dtype).removeprefix("torch."))
    return Engine(model, mesh, config, optimizer or OptimizerConfig(), kernels)


def training(
    architecture: Architecture, dtype: torch.dtype, row_length: int, fp8: bool = False, **more: bool
) -> Demands:
    return Demands(architecture, dtype, row_length, adamw=True, precision=PrecisionConfig(fp8=fp8), **more)


def meta_batch(rows: int, lengths: Sequence[int], prefix: int = 0, **extras: np.ndarray) -> MicroBatch:
    """Return rows that each hold segments of these lengths."""
    segments, positions = np.repeat(np.arange(len(lengths)) + 1, lengths), np.concatenate([*map(np.arange, lengths)])
    ones = np.ones_like(segments)
    row = Row(ones, ones, ones, segments, positions, positions < prefix, extras)
    return collate([Sample((row,))] * rows, range(rows)).to(META)


def step(engine: Engine, batches: Sequence[MicroBatch]) -> None:
    engine.launch_step(batches, CrossEntropy(), Rates(1e-3, 1e-3, 0.1), 1, 1.0)


@contextmanager
def triton_launches(listener: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Hand each launch to `listener` in place of running it: the kernel's name, and its arguments by name."""
    from triton.runtime.jit import KernelInterface

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *arguments, **_: listener(kernel.fn.__name__, dict(zip(kernel.arg_names, arguments, strict=True)))

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield
