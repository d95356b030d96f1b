"""The one owner of a model's memory on a rank, and of the traffic that keeps its copies equal."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.parallel import ParallelConfig
from anyshard.layout.boxes import Box
from anyshard.layout.specs import state_name
from anyshard.state.buckets import Bucket, group_into_buckets
from anyshard.state.gradients import GradientReducer
from anyshard.state.param import Held, Unit


class Parameters:
    """A step is `begin_step`, the passes, `finish_gradients` and `update`."""

    def __init__(
        self, units: Sequence[Unit], mesh: Mesh, dtype: torch.dtype, config: ParallelConfig, trainable: bool = True
    ) -> None:
        """units: in the order of the forward pass. `trainable=False` freezes them all."""
        self.params = list(dict.fromkeys(param for unit in units for param in unit.params))
        self.dtype, self._mesh, self._config = dtype, mesh, config
        self.buckets = [
            Bucket(members, kind, dtype, mesh, config.use_distributed_optimizer)
            for kind, members in group_into_buckets(self.params, config.ddp_bucket_size, trainable)
        ]
        self.trainable = [bucket for bucket in self.buckets if bucket.kind.trainable]
        self._reducer = GradientReducer(self.params, self.trainable, mesh, config)
        self._counted = [bucket.gradients[run] for bucket in self.trainable for run in bucket.counted_runs()]
        self._gathering: dict[Bucket, Wait] = {}
        bucket_of = {param: bucket for bucket in self.buckets for param in bucket.params}
        for unit in units:
            unit.gather = partial(self._await, list(dict.fromkeys(bucket_of[param] for param in unit.params)))

    def begin_step(self, micro_batches: int) -> None:
        self._reducer.begin(micro_batches)

    def finish_gradients(self) -> Tensor:
        """Add up the gradients of all holders. Returns this rank's part of their squared norm, as a float64 scalar."""
        self.settle()
        self._reducer.finish()
        return sum_of_squares(self._counted, self._mesh.device)

    def update(self, rule: Callable[[Sequence[Bucket]], None]) -> None:
        """Apply the rule, and start gathering what the other ranks have updated."""
        rule(self.trainable)
        for bucket in reversed(self.trainable):
            for param in bucket.params:
                param.quantized = None
            if self._config.use_distributed_optimizer:
                self._gathering[bucket] = self._mesh.copies.start_all_gather(bucket.weights)
        if not self._config.overlap_param_gather:
            self.settle()

    def settle(self) -> None:
        """Wait for all updated weights."""
        self._await(list(self._gathering))

    def close(self) -> None:
        """Give up the memory now. Hooks form cycles, which no reference count would free."""
        for param in self.params:
            param.parameter.data, param.gradient, param.quantized = param.parameter.new_empty(0), None, None
        for bucket in self.buckets:
            bucket.free()
        self._counted.clear()

    def weights(self) -> list[Held]:
        """Return the weights that the model computes with."""
        self.settle()
        return [held for bucket in self.buckets for held in bucket.cut(bucket.weights, range(len(bucket.weights)))]

    def resident(self, optimizer: bool = True) -> list[Held]:
        """Return all that a load must fill: weights, master weights and, if asked for, optimizer state."""
        masters = [held for b in self.buckets if b.has_master for held in b.cut(b.master, b.updated)]
        return self.weights() + masters + (self._state(counted_only=False) if optimizer else [])

    def fill(self, read: Callable[[str, Box, Tensor], None], optimizer: bool) -> None:
        """Have `read` fill `resident`. Weights whose masters this rank holds in full are rounded from those."""
        self.settle()
        for bucket in self.buckets:
            if bucket.has_master:
                for held in bucket.cut(bucket.master, bucket.updated):
                    read(*held)
            if bucket.has_master and len(bucket.updated) == len(bucket.weights):
                bucket.round_weights()
            else:
                for held in bucket.cut(bucket.weights, range(len(bucket.weights))):
                    read(*held)
        if optimizer:
            for held in self._state(counted_only=False):
                read(*held)
        for param in self.params:
            param.quantized = None

    def owned(self, optimizer: bool = True) -> list[Held]:
        """Return this rank's part of the state, at full precision. Over all ranks, each element comes once."""
        weights = [held for b in self.buckets for held in b.cut(b.master, b.updated, counted_only=True)]
        return weights + (self._state(counted_only=True) if optimizer else [])

    def _state(self, counted_only: bool) -> list[Held]:
        return [
            held._replace(name=state_name(kind, held.name))
            for bucket in self.trainable
            for kind, buffer in bucket.state.items()
            for held in bucket.cut(buffer, bucket.updated, counted_only)
        ]

    def _await(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            if wait := self._gathering.pop(bucket, None):
                wait()


def sum_of_squares(runs: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return the sum over flat tensors, as a float64 scalar."""
    norms = [torch.zeros(1, device=device)]
    for run in runs:
        # One float32 sum over millions of elements would round differently under each layout, by more than 1e-4.
        rows = len(run) // 1024
        norms.append(torch.linalg.vector_norm(run[: rows * 1024].view(rows, 1024), dim=1, dtype=torch.float32))
        if len(run) % 1024:
            norms.append(torch.linalg.vector_norm(run[rows * 1024 :], dim=0, keepdim=True, dtype=torch.float32))
    return torch.cat(norms).double().square().sum()
