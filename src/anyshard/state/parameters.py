"""The one owner of a model's memory on a rank, and of the traffic that keeps its copies equal."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.parallel import ParallelConfig
from anyshard.state.buckets import Bucket, group_into_buckets
from anyshard.state.gradients import GradientReducer, reduce_over_copies
from anyshard.state.optimizer_state import OptimizerState
from anyshard.state.param import Held, Unit, WeightGradients
from anyshard.state.streaming import Streamer, streamed_buckets
from anyshard.state.sums import GRADIENT_STEPS, ExactSums, PlainSums, Sums, finish_exactly


class Parameters:
    """A step is `begin_step`, the passes, `finish_gradients` and `update`."""

    def __init__(
        self,
        units: Sequence[Unit],
        mesh: Mesh,
        dtype: torch.dtype,
        config: ParallelConfig,
        trainable: bool = True,
        weight_gradients: WeightGradients | None = None,
    ) -> None:
        """units: in the order of the forward pass. `trainable=False` freezes them all."""
        self.params = list(dict.fromkeys(param for unit in units for param in unit.params))
        self.dtype, self._mesh, self._config = dtype, mesh, config
        streamed = streamed_buckets(units, dtype, mesh, trainable)
        taken = {param for bucket in streamed for param in bucket.params}
        others = [param for param in self.params if param not in taken]
        grouped = group_into_buckets(others, config.ddp_bucket_size, trainable, mesh.layout)
        lasting = [Bucket(members, kind, dtype, mesh) for kind, members in grouped]
        self.buckets = [*reversed(streamed), *lasting]
        self.trainable = [bucket for bucket in self.buckets if bucket.kind.trainable]
        self.optimizer_state = OptimizerState(self.trainable, mesh.device, config.optimizer_cpu_offload)
        self.sums: Sums = ExactSums() if mesh.bitwise else PlainSums()
        self._steps: float | None = None
        self._streamer = Streamer(units, streamed, weight_gradients or WeightGradients(), config)
        overlap = config.overlap_grad_reduce and not streamed
        self._reducer = GradientReducer(others, [b for b in lasting if b.kind.trainable], mesh, overlap)
        self._counted = [run for bucket in self.trainable for run in bucket.counted_gradients()]
        self._gathering: dict[Bucket, Wait] = {}
        bucket_of = {param: bucket for bucket in self.buckets for param in bucket.params}
        for index, unit in enumerate(units):
            own = list(dict.fromkeys(bucket_of[param] for param in unit.params))
            unit.gather = partial(self._use, index, own) if streamed else partial(self._await, own)
            unit.begin_backward = partial(self._streamer.begin_backward, index) if streamed else None

    def begin_step(self, micro_batches: int, loss_scale: float = 1.0) -> None:
        if self._mesh.bitwise:
            self._steps = GRADIENT_STEPS / loss_scale
            for param in self.params:
                param.steps = self._steps
        self._reducer.begin(micro_batches)
        self._streamer.begin_step(micro_batches)

    def end_backward(self) -> None:
        """Call it after each backward pass through a stage."""
        self._streamer.end_backward()

    def end_passes(self) -> None:
        """Call it after a schedule has run, with or without gradients."""
        self._streamer.release()

    def finish_gradients(self) -> Tensor:
        """Add up the gradients of all holders. Returns this rank's terms of their squared norm; see `Sums`."""
        self.settle()
        self._streamer.finish_step()
        self._reducer.finish()
        reduce_over_copies(self.trainable, self._mesh)
        if self._steps:
            for bucket in self.trainable:
                finish_exactly(bucket.own_sums, bucket.own_gradients, self._steps)
        return self.sums.squares(self._counted, self._mesh.device)

    def update(self, rule: Callable[[OptimizerState], None]) -> None:
        """Apply the rule, and start gathering what the other ranks have updated."""
        rule(self.optimizer_state)
        for bucket in reversed(self.trainable):
            for param in bucket.params:
                param.quantized = None
            if bucket.held != bucket.updated:
                self._gathering[bucket] = bucket.sharing.shards.start_all_gather(bucket.weights)
        if not self._config.overlap_param_gather:
            self.settle()

    def settle(self) -> None:
        """Wait for all updated weights."""
        self._await(list(self._gathering))

    def close(self) -> None:
        """Give up the memory now. Hooks form cycles, which no reference count would free."""
        self.optimizer_state.settle()
        for param in self.params:
            param.parameter.data, param.buffer, param.quantized = param.parameter.new_empty(0), None, None
        for bucket in self.buckets:
            bucket.free()
        self._counted.clear()
        self.optimizer_state.runs.clear()
        self.optimizer_state.averages.clear()

    def weights(self) -> list[Held]:
        """Return the weights that the model computes with: at ZeRO stage 3, this rank's shard of them."""
        self.settle()
        return [held for bucket in self.buckets for held in bucket.cut(bucket.held_weights, bucket.held)]

    def resident(self, optimizer: bool = True) -> list[Held]:
        """Return all that a load must fill: weights, master weights and, if asked for, optimizer state."""
        self.optimizer_state.settle()
        masters = [held for b in self.buckets if b.has_master for held in b.cut(b.master, b.updated)]
        return self.weights() + masters + (self._state(True, counted_only=False) if optimizer else [])

    def fill(self, read: Callable[[list[Held]], None], optimizer: bool) -> None:
        """Have `read` fill `resident`. Weights whose masters this rank holds in full are rounded from those.

        A moving average is always read, since it cannot start from zero as the optimizer's state does.
        """
        self.settle()
        self.optimizer_state.settle()
        wanted, rounded = list[Held](), []
        for bucket in self.buckets:
            if bucket.has_master:
                wanted += bucket.cut(bucket.master, bucket.updated)
            if bucket.has_master and bucket.updated == bucket.held:
                rounded.append(bucket)
            else:
                wanted += bucket.cut(bucket.held_weights, bucket.held)
        read(wanted + self._state(optimizer, counted_only=False))
        for bucket in rounded:
            bucket.round_weights()
        for param in self.params:
            param.quantized = None

    def owned(self, optimizer: bool = True) -> list[Held]:
        """Return this rank's part of the state, at full precision. Over all ranks, each element comes once."""
        self.optimizer_state.settle()
        weights = [held for b in self.buckets for held in b.cut(b.master, b.updated, counted_only=True)]
        return weights + (self._state(True, counted_only=True) if optimizer else [])

    def owned_averages(self) -> list[Held]:
        """Return this rank's part of the weights' moving average, named as state."""
        self.optimizer_state.settle()
        return self.optimizer_state.average_boxes(counted_only=True)

    def _state(self, optimizer: bool, counted_only: bool) -> list[Held]:
        state = self.optimizer_state
        return (state.boxes(counted_only) if optimizer else []) + state.average_boxes(counted_only)

    def _use(self, unit: int, buckets: Sequence[Bucket]) -> None:
        self._await(buckets)
        self._streamer.use(unit)

    def _await(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            if wait := self._gathering.pop(bucket, None):
                wait()
