"""How gated-delta layers mix tokens. A pass hands them a `Recur`, as it hands attention its `Attend`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.data.microbatch import VISIBLE_UNTIL, MicroBatch
from anyshard.errors import TrainingError
from anyshard.kernels.interface import Kernels
from anyshard.kernels.sequences import Sequences
from anyshard.model.recompute import freed_until_backward


class DeltaInputs(NamedTuple):
    """One layer's, for all tokens and the heads that this rank mixes. `Kernels` gives the tensors' shapes."""

    layer: int
    shape: Delta
    kernels: Kernels
    x: Tensor
    """Queries, keys and values before their convolution."""
    filters: Tensor
    log_decays: Tensor
    writes: Tensor


Recur = Callable[[DeltaInputs], Tensor]
"""-> [tokens, value heads, value_dim]."""


class WithinSegments:
    """The `Recur` of training: each segment starts with no state and no earlier tokens."""

    def __init__(self, batch: MicroBatch, selective: bool) -> None:
        self._batch, self._selective = batch, selective

    def __call__(self, inputs: DeltaInputs) -> Tensor:
        def convolved(x: Tensor, filters: Tensor) -> list[Tensor]:
            return [kernels.convolve(x, filters, sequences, shape)]

        # The closure outlives the forward pass, and must not keep the tensors of `inputs` alive.
        kernels, shape, sequences = inputs.kernels, inputs.shape, self._sequences
        (qkv,) = convolved(inputs.x, inputs.filters)
        mixed = kernels.delta_rule(qkv, inputs.log_decays, inputs.writes, sequences, shape, None)
        return freed_until_backward(mixed, [qkv], convolved, inputs.x, inputs.filters) if self._selective else mixed

    @cached_property
    def _sequences(self) -> Sequences:
        batch = self._batch
        if VISIBLE_UNTIL in batch.extras or any(run.prefix > 1 for run in batch.segments):
            raise TrainingError("gated-delta layers read a row in order, but this one has a prefix or branches.")
        return Sequences([run.length for run in batch.segments for _ in range(run.number)], batch.tokens.device)
