"""What the trainer and the planner ask of a model, be it the built-in transformer or a user's own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Speeds
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.model.terms import Terms
from anyshard.state.param import Unit, WeightGradients


class StagedModel:
    """A rank's part of a model. Its parameters have no memory until `Parameters` is made from its units."""

    stages: Mapping[int, Any]
    """By their global number. Each is an nn.Module and an `executor.Stage`."""
    units: Sequence[Unit]
    weight_gradients: WeightGradients
    terms: Terms
    weight_dtype: torch.dtype

    def after_allocation(self) -> None:
        pass

    def after_step(self, batches: Sequence[Any], updated: bool) -> None:
        """Move what no optimizer moves, such as a batch norm's statistics. All ranks call it together."""

    def survey(self, batches: Sequence[Any], granule: int, run: Callable[[], None]) -> None:
        """Begin a step. A model whose losses need to know all of it calls `run`, a forward pass without gradients.

        granule: no micro-batch cuts a run of this many consecutive samples.
        """

    def tallies(self, device: torch.device) -> Tensor:
        """-> [n]: whole numbers that this rank has counted in the step, to be summed over all ranks."""
        return torch.zeros(0, device=device)

    def follow(self, tallies: Sequence[float], updated: bool) -> dict[str, float]:
        """Act on those sums, and return what to report of them."""
        return {}

    def without_adapters(self) -> AbstractContextManager[None]:
        """Within it, a LoRA model is its frozen base."""
        return nullcontext()


@dataclass(frozen=True)
class Subject:
    """One section of a model, ready to be timed."""

    run: Callable[[Tensor | None, Any], Tensor]
    """From the section's input and the batch to its output, which for the last section is the scalar loss."""
    inputs: Callable[[int], tuple[Tensor | None, Any]]
    """From a micro-batch size to the input, None for the first section, and the batch."""
    weight_gradients: WeightGradients


class PricedModel(Protocol):
    """Enough to plan with."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def largest_tp(self) -> int: ...
    @property
    def largest_cp(self) -> int | None:
        """None if any will do."""

    @property
    def largest_ep(self) -> int: ...

    @property
    def survey_free_size(self) -> int | None:
        """A micro-batch size whose multiples spare a step the survey of `StagedModel`. None if none does."""

    @property
    def largest_zero(self) -> int: ...
    @property
    def seq_length(self) -> int | None:
        """None if its samples are no rows of tokens."""

    def identity(self) -> dict[str, Any]:
        """Return all that its costs depend on, as a profile stores it."""

    def tensors(self) -> Mapping[str, TensorSpec]: ...
    def with_length(self, seq_length: int | None) -> "PricedModel": ...
    def micro_batch_sizes(self, global_batch_size: int, on_cpu: bool) -> list[int]:
        """Return the sizes that are worth trying."""

    def costs(
        self,
        speeds: Speeds,
        on_cpu: bool,
        tp: int,
        sequence_parallel: bool,
        sizes: Sequence[int],
        cp: int = 1,
        ep: int = 1,
    ) -> ModelCost:
        """Return the costs on the fullest of `tp` x `cp` ranks, at the given micro-batch sizes."""


class Model(PricedModel, Protocol):
    """A description, which needs no process group."""

    @property
    def architecture(self) -> Architecture | None:
        """What a checkpoint keeps to build it again. A user's own model is built by its script."""

    @property
    def mixes(self) -> str | None:
        """Why the result depends on which samples share a micro-batch, if it does."""

    @property
    def flops_per_token(self) -> float:
        """Of a forward and a backward pass, recomputation not counted."""

    def describe(self) -> str: ...
    def with_length(self, seq_length: int | None) -> "Model": ...
    def demands(self) -> Demands: ...
    def check(self, config: TrainConfig) -> None:
        """Refuse by name the flags that it cannot follow."""

    def layout(self, config: ParallelConfig, ranks: int) -> Layout: ...
    def preferred_micro_batch_size(self, samples_per_replica: int, pp: int, on_cpu: bool) -> int: ...
    def build(self, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> StagedModel: ...
    def subject(self, section: str, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> Subject:
        """Return the section of that name in `costs`, alone on the device."""
